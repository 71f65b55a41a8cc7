"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Under an overlapped launch, no tensor may be read or written before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def dynamic_scale(amax, QUANT: tl.constexpr):
    if QUANT.amax_min > 0:
        amax = tl.maximum(amax, QUANT.amax_min)
    if QUANT.amax_max is not None:
        amax = tl.minimum(amax, QUANT.amax_max)
    scale = rounded(amax / QUANT.limit, QUANT.scale_rounding)
    if QUANT.scale_min > 0:
        scale = tl.maximum(scale, QUANT.scale_min)
    return tl.where(scale == 0, QUANT.zero_scale, scale)


@triton.jit
def to_codes(scaled, QUANT: tl.constexpr):
    """A NaN stays a NaN, so that a broken model is not disguised as a saturated one."""
    return tl.clamp(scaled, -QUANT.limit, QUANT.limit, propagate_nan=tl.PropagateNan.ALL)
