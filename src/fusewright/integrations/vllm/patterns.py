"""What vLLM's ops mean, in plain torch that the recognizers know.

Each function takes its op's arguments in order. It returns the op's results or, for an op that mutates,
the new value of each mutated argument.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.ir.op import IrOp
from vllm.model_executor.layers.quantization.utils.quant_utils import get_fp8_min_max
from vllm.platforms import current_platform

from fusewright.compat.distributed import summed_over
from fusewright.graph.alignment import aligned

_TINY = 1e-10  # the floor of a scale, where a kernel's own is not known


class Unsupported(Exception):
    """This call has no form among our regions. The text completes a sentence about the op."""


def _native(name: str) -> Callable[..., Any]:
    """vLLM's IR ops carry their own definitions."""
    definition: Callable[..., Any] = IrOp.registry[name].impls["native"].impl_fn
    return definition


def _aiter_add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, gemma: bool = False) -> Any:
    return _native("fused_add_rms_norm")(x, residual, weight.float() + 1 if gemma else weight, eps)


def _all_reduce(x: Tensor, group_name: str) -> Tensor:
    group = parallel_state._groups[group_name]()
    if not isinstance(group, parallel_state.GroupCoordinator) or group is not parallel_state.get_tp_group():
        raise Unsupported(f"sums over {group_name!r}, which is not the tensor-parallel group")
    return summed_over(group.device_group.group_name, x)


def _gated(activation: Callable[[Tensor], Tensor], out: Tensor, x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return activation(x[..., :half]) * x[..., half:]


def _codes(x: Tensor, scale: Tensor, dtype: torch.dtype, limit: float) -> Tensor:
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def _largest(x: Tensor) -> Tensor:
    return x.float().abs().amax(-1, keepdim=True)


def _with_one_scale(x: Tensor, scale: Tensor, dtype: torch.dtype, limit: float) -> Tensor:
    if scale.numel() != 1:
        raise Unsupported("has more than one static scale")
    return _codes(x, scale, dtype, limit)


def _in_groups(
    x: Tensor, size: int, floor: float, dtype: torch.dtype, limit: float, powers_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    groups = x.reshape(-1, x.shape[-1] // size, size)
    scales = _largest(groups).clamp_min(floor) / limit
    if powers_of_two:
        scales = scales.log2().ceil().exp2().clamp_min(2.0 ** math.ceil(math.log2(_TINY)))
    return _codes(groups, scales, dtype, limit).reshape(-1, x.shape[-1]), scales.squeeze(-1)


def _static(out: Tensor, x: Tensor, scale: Tensor, group_shape: Any = None) -> Tensor:
    return _with_one_scale(x, scale, out.dtype, get_fp8_min_max()[1])


def _per_tensor(*_: Any) -> Any:
    raise Unsupported("takes one dynamic scale from all rows")


def _per_token(out: Tensor, x: Tensor, scales: Tensor, bound: Tensor | None) -> tuple[Tensor, Tensor]:
    if bound is not None:
        raise Unsupported("bounds its scales by a tensor")
    limit = get_fp8_min_max()[1]
    scales = (_largest(x) / limit).clamp_min(1 / (limit * 512))
    return _codes(x, scales, out.dtype, limit), scales


def _per_group(x: Tensor, out: Tensor, scales: Tensor, size: int, *options: Any) -> tuple[Tensor, Tensor]:
    floor, _, limit, powers_of_two, by_columns, for_tma = options
    codes, scales = _in_groups(x, size, floor, out.dtype, limit, powers_of_two)
    if by_columns and for_tma:
        rows = scales.shape[0]
        return codes, F.pad(scales.t(), (0, aligned(rows) - rows))[:, :rows].t()
    return codes, scales.t().contiguous().t() if by_columns else scales


def _aiter_per_tensor(out: Tensor, x: Tensor, scale: Tensor, dynamic: bool) -> tuple[Tensor, Tensor]:
    if dynamic:
        _per_tensor()
    return _with_one_scale(x, scale, out.dtype, torch.finfo(out.dtype).max), scale


def _aiter_per_token(x: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if scales is not None or not dtype.is_floating_point:
        raise Unsupported("writes int8, or into the scales that it is given")
    limit = torch.finfo(dtype).max
    scales = (_largest(x) / limit).clamp_min(_TINY)
    return _codes(x, scales, dtype, limit), scales


def _aiter_per_group(x: Tensor, size: int, transposed: bool = False) -> tuple[Tensor, Tensor]:
    if transposed:
        raise Unsupported("stores its scales in another order than their strides say")
    dtype = current_platform.fp8_dtype()
    return _in_groups(x, size, _TINY, dtype, torch.finfo(dtype).max)


_NORM, _ADD_NORM, _QUANT = ("rms_norm",), ("add", "rms_norm"), ("quant",)
# By name, since each build of vLLM registers only some of them. With the parts that each op holds.
PATTERNS: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "vllm_ir.rms_norm": (_NORM, _native("rms_norm")),
    "vllm_ir.fused_add_rms_norm": (_ADD_NORM, _native("fused_add_rms_norm")),
    "vllm.all_reduce": (("all_reduce",), _all_reduce),
    "_C.silu_and_mul": (("swiglu",), partial(_gated, F.silu)),
    "_C.gelu_and_mul": (("geglu",), partial(_gated, F.gelu)),
    "_C.gelu_tanh_and_mul": (("geglu",), partial(_gated, partial(F.gelu, approximate="tanh"))),
    "_C.static_scaled_fp8_quant": (_QUANT, _static),
    "_C.dynamic_scaled_fp8_quant": (_QUANT, _per_tensor),
    "_C.dynamic_per_token_scaled_fp8_quant": (_QUANT, _per_token),
    "_C.per_token_group_fp8_quant": (_QUANT, _per_group),
    "vllm_aiter.rms_norm": (_NORM, _native("rms_norm")),
    "vllm_aiter.fused_add_rms_norm": (_ADD_NORM, _aiter_add_norm),
    "vllm.rocm_aiter_rms_norm": (_NORM, _native("rms_norm")),
    "vllm.rocm_aiter_rmsnorm2d_fwd_with_add": (_ADD_NORM, _aiter_add_norm),
    "vllm.rocm_aiter_per_tensor_quant": (_QUANT, _aiter_per_tensor),
    "vllm.rocm_aiter_per_token_quant": (_QUANT, _aiter_per_token),
    "vllm.rocm_aiter_group_fp8_quant": (_QUANT, _aiter_per_group),
}
