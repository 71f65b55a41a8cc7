"""The fused ops as plain functions, for CPU and GPU, eager or compiled. For inference."""

from fusewright.definitions.quant import Quant
from fusewright.ops.row import RowOutputs, geglu, quantize, rms_norm, swiglu

__all__ = ["Quant", "RowOutputs", "geglu", "quantize", "rms_norm", "swiglu"]
