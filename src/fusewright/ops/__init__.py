"""The fused ops as plain functions, for CPU and GPU, eager or compiled. For inference."""

from fusewright.definitions.quant import Quant
from fusewright.ops.collective import all_reduce_rms_norm, connect
from fusewright.ops.experts import moe, route
from fusewright.ops.layers import attention, linear, paged_attention, rope
from fusewright.ops.row import RowOutputs, geglu, quantize, rms_norm, swiglu

__all__ = [
    "Quant",
    "RowOutputs",
    "all_reduce_rms_norm",
    "attention",
    "connect",
    "geglu",
    "linear",
    "moe",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "swiglu",
]
