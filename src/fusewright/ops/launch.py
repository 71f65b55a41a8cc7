"""What every launcher needs."""

import contextlib
import functools
from collections import namedtuple
from typing import Any

import torch
import triton
import triton.language as tl

from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm
from fusewright.target import Target

TRITON_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
# Launch options that keep a kernel's assertions, for those that torch's own op has.
ASSERTING: dict[str, Any] = {"debug": True, "sanitize_overflow": False}


@functools.cache
def _tuple_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Options", fields)


def constants(**values: Any) -> Any:
    """One `tl.constexpr` argument, whose fields a kernel reads by name."""
    return _tuple_type(tuple(values))(*(TRITON_DTYPES.get(value, value) for value in values.values()))


@functools.cache
def quant_options(quant: Quant | None) -> Any:
    if quant is None:
        return None
    changed = {"dtype": None, "limit": float(quant.max_code), "integer": quant.dtype == torch.int8}
    return constants(**vars(quant) | changed)


@functools.cache
def norm_options(norm: Norm | None, has_weight: bool) -> Any:
    return norm and constants(**vars(norm), has_weight=has_weight)


@functools.cache
def act_and_mul_options(gate: ActAndMul | None) -> Any:
    return gate and constants(**vars(gate) | {"limit": None if gate.limit is None else float(gate.limit)})


def launch_options(
    target: Target, warps: int, stages: int | None = None, *, needs_l1: bool = False
) -> dict[str, Any]:
    """Kernels launched with these must call `await_inputs(target.overlaps_launches)`.

    L1 is what shared memory leaves, and a core divides them anew only when it is idle. So an overlapped
    launch inherits the small L1 of attention or a GEMM, and one that `needs_l1` is not overlapped.
    """
    options = {"num_warps": warps, "enable_fp_fusion": True} | ({"num_stages": stages} if stages else {})
    return options | {"launch_pdl": True} if target.overlaps_launches and not needs_l1 else options


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU, which need not be the tensor's."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return contextlib.nullcontext()


def dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def takes_ptx(target: Target) -> bool:
    return target.vendor == "nvidia" and not triton.knobs.runtime.interpret


def waits_for_wgmma(target: Target) -> bool:
    """Triton leaves wgmma in flight across steps, while ptxas reuses the registers that hold its operand."""
    return target.arch == "sm_90" and takes_ptx(target)


def rows_start_at(multiple: int, tensor: torch.Tensor) -> bool:
    """Whether every row is contiguous, and starts at a multiple of so many bytes."""
    starts = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1]))
    return tensor.stride(-1) == 1 and not any(start % multiple for start in starts)
