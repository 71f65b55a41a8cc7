"""A KV cache in FP8, with one fp32 scale for each head of its keys and of its values."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.dtypes import FP8_DTYPES
from fusewright.graph.nodes import CAST, is_op, operand, shape, value
from fusewright.graph.pattern import Num, Var, at_least, at_most

_X, _SCALE = Var("x"), Var("scale")
_QUANTIZED, _DEQUANTIZED = at_most(at_least(_X / _SCALE, Num("low")), Num("high")), _X * _SCALE


def quantized(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What a cache of `dtype` stores for `x`."""
    if scale is None:
        return x
    return (x.to(scale.dtype) / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def dequantized(cache: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return cache if scale is None else (cache.to(scale.dtype) * scale).to(dtype)


def validate_scales(dtype: torch.dtype, k: Tensor, v: Tensor, *scales: Tensor | None) -> None:
    """For caches that stand for tensors of `dtype`."""
    if k.dtype != v.dtype or k.dtype not in (dtype, *FP8_DTYPES):
        raise ValueError(f"keys and values must both be {dtype} or FP8, but are {k.dtype} and {v.dtype}")
    wanted = (k.device, (*k.shape[1:2], 1, 1)) if k.dtype in FP8_DTYPES else None
    if any((None if scale is None else (scale.device, scale.shape)) != wanted for scale in scales):
        raise ValueError("keys and values in FP8, and no others, need scales of [heads, 1, 1]")


class Scaled(NamedTuple):
    x: Node
    scale: Node | None = None


def recognize_quantized(node: Node) -> Scaled:
    """What `node` quantizes, or else itself."""
    found = _QUANTIZED.match(operand(node)) if is_op(node, CAST) and _is_fp8(node) else None
    return Scaled(found["x"], found["scale"]) if found else Scaled(node)


def recognize_dequantized(node: Node) -> Scaled:
    """The cache that `node` dequantizes, or else itself."""
    for found in _DEQUANTIZED.matches(node, {}):
        if is_op(found["x"], CAST) and _is_fp8(cache := operand(found["x"])) and len(shape(cache)) == 4:
            return Scaled(cache, found["scale"])
    return Scaled(node)


def _is_fp8(node: Node) -> bool:
    return value(node).dtype in FP8_DTYPES
