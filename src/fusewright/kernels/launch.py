"""What every launcher needs."""

import contextlib
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fusewright.definitions.quant import Quant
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


def quant_options(quant: Quant) -> QuantOptions:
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
    )


def launch_options(target: Target, warps: int) -> dict[str, Any]:
    """Kernels launched with these must call `await_inputs(target.overlaps_launches)`."""
    return {"num_warps": warps, "launch_pdl": True} if target.overlaps_launches else {"num_warps": warps}


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current card, which need not be the tensor's."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()
