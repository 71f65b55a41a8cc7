"""An FP8 layer's quantizer and GEMM.

Dynamo, which traces every layer, gets them as one node. That is decomposed before the pass, and only in the
subgraphs that differ.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fusewright import ops
from fusewright.compat.dynamo import is_propagating_shapes
from fusewright.ops.dispatch import without_providers
from fusewright.ops.row.quant import Quant

_NAME = "fusewright::quantized_product"


def quantized_product(
    x: Tensor, static: Tensor | None, weight: Tensor, scale: Tensor, bias: Tensor | None, scheme: Any
) -> Tensor:
    """`static` is the scale of `x`, under that scheme."""
    if torch.compiler.is_compiling():
        traced: Tensor = torch.ops.fusewright.quantized_product(x, static, weight, scale, bias, scheme)
        return traced
    quantized = ops.quantize(x, _quant(weight.dtype, scheme), scale=static)
    return _product(x, [out for out in quantized if out is not None], static, weight, scale, bias, scheme)


@functools.cache
def _quant(dtype: torch.dtype, scheme: Any) -> Quant:
    return Quant(scheme, dtype=dtype, column_major_scales=scheme == "group")


def _product(x: Tensor, quantized: list[Tensor], *others: Any) -> Tensor:
    static, weight, scale, bias, scheme = others
    scales: dict[str, Any] = {"x_scale": quantized[1] if static is None else static, "weight_scale": scale}
    return ops.linear(quantized[0], weight, bias, blocks=scheme == "group", out_dtype=x.dtype, **scales)


def _decomposed(x: Tensor, static: Tensor | None, weight: Tensor, *others: Any) -> Tensor:
    if is_propagating_shapes(torch.ops.fusewright.quantized_product):
        return x.new_empty([*x.shape[:-1], weight.shape[0]])
    with without_providers():
        return _product(x, _quant(weight.dtype, others[-1]).reference(x, static), static, weight, *others)


torch.library.define(
    _NAME, "(Tensor x, Tensor? static, Tensor weight, Tensor scale, Tensor? bias, str scheme) -> Tensor"
)
torch.library.impl(_NAME, "CompositeImplicitAutograd", _decomposed)
