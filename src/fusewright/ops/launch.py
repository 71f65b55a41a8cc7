"""What every launcher needs."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm
from fusewright.target import Target

TRITON_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class QuantOptions(NamedTuple):
    scheme: str
    group_size: int
    limit: float
    column_major_scales: bool
    amax_min: float
    amax_max: float | None
    scale_rounding: tl.dtype
    scale_min: float
    zero_scale: float
    integer: bool


class NormOptions(NamedTuple):
    eps: float
    has_weight: bool
    weight_offset: float
    rounding: tl.dtype
    sum_rounding: tl.dtype | None


class ActAndMulOptions(NamedTuple):
    activation: str
    rounding: tl.dtype
    alpha: float
    limit: float | None
    up_offset: float


@functools.cache
def quant_options(quant: Quant | None) -> QuantOptions | None:
    if quant is None:
        return None
    return QuantOptions(
        quant.scheme,
        quant.group_size,
        float(quant.max_code),
        quant.column_major_scales,
        quant.amax_min,
        quant.amax_max,
        TRITON_DTYPES[quant.scale_rounding],
        quant.scale_min,
        quant.zero_scale,
        quant.dtype == torch.int8,
    )


@functools.cache
def norm_options(norm: Norm | None, has_weight: bool) -> NormOptions | None:
    if norm is None:
        return None
    sum_rounding = TRITON_DTYPES[norm.sum_rounding] if norm.sum_rounding else None
    return NormOptions(norm.eps, has_weight, norm.weight_offset, TRITON_DTYPES[norm.rounding], sum_rounding)


@functools.cache
def act_and_mul_options(gate: ActAndMul | None) -> ActAndMulOptions | None:
    if gate is None:
        return None
    limit = None if gate.limit is None else float(gate.limit)
    return ActAndMulOptions(gate.activation, TRITON_DTYPES[gate.rounding], gate.alpha, limit, gate.up_offset)


def launch_options(target: Target, warps: int) -> dict[str, Any]:
    """Kernels launched with these must call `await_inputs(target.overlaps_launches)`."""
    options = {"num_warps": warps, "enable_fp_fusion": True}
    return options | {"launch_pdl": True} if target.overlaps_launches else options


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU, which need not be the tensor's."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
