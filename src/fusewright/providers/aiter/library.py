"""Finds the installed AITER, and the entry points that the provider calls."""

import functools
import importlib
import importlib.metadata
from typing import Any

from packaging.version import Version

from fusewright.errors import first_line

NAME = "aiter"
DISTRIBUTION = "amd-aiter"  # PyPI's `aiter` is an unrelated package
# Before this, arguments stood in other places, and the fused all-reduce's results in the other order.
OLDEST = "0.1.17"
_MODULES = {
    "rms_norm": "aiter",
    "rmsnorm2d_fwd_with_add": "aiter",
    "rmsnorm2d_fwd_with_dynamicquant": "aiter",
    "rmsnorm2d_fwd_with_add_dynamicquant": "aiter",
    "ActivationType": "aiter",
    "QuantType": "aiter",
    "fused_moe": "aiter.fused_moe",
    "fused_rms_fp8_per_tensor_static_quant": "aiter.ops.triton.quant.fused_fp8_quant",
    "fused_rms_fp8_group_quant": "aiter.ops.triton.quant.fused_fp8_quant",
    "fused_silu_mul_fp8_per_tensor_static_quant": "aiter.ops.triton.quant.fused_fp8_quant",
    "act_mul_and_fp8_group_quant": "aiter.ops.triton.activation",
    "fused_add_rmsnorm_pad": "aiter.ops.triton.normalization.fused_add_rmsnorm_pad",
    "CustomAllreduce": "aiter.dist.device_communicators.custom_all_reduce",
}


@functools.cache
def version() -> str | None:
    """Read without importing AITER, whose import asks the driver for a GPU and may build code."""
    try:
        return importlib.metadata.version(DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_before(release: str) -> bool:
    """False without an installation, so that a plan is for a current AITER."""
    return (found := version()) is not None and Version(found) < Version(release)


@functools.cache
def unsupported() -> str | None:
    """Why the installed AITER cannot be used. This imports it."""
    if (found := version()) is None:
        return f"AITER ({DISTRIBUTION}) is not installed; build {OLDEST} or later from ROCm/aiter"
    try:
        if is_before(OLDEST):
            return f"AITER {found} is too old; install {OLDEST} or later"
        for name in _MODULES.keys() - {"CustomAllreduce"}:  # a link asks for that itself
            entry(name)
    except Exception as error:  # a broken build may fail in any way
        return f"AITER {found} cannot be loaded: {first_line(error)}"
    return None


def entry(name: str) -> Any:
    return getattr(importlib.import_module(_MODULES[name]), name)
