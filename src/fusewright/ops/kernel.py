"""Device functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr, IS_BRIEF: tl.constexpr = False):
    """Under an overlapped launch, nothing may be written before this, and only weights may be read.

    A brief kernel lets its successor start fetching weights before its own inputs are ready.
    """
    if OVERLAP:  # not imported above, since a ROCm build of Triton need not have them
        if IS_BRIEF:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        if not IS_BRIEF:
            tl.extra.cuda.gdc_launch_dependents()


@triton.constexpr_function
def unrolled(steps, stages):
    """A short loop without a pipeline is unrolled, so that all its loads start at once."""
    return steps if stages == 1 and steps <= 4 else 1


@triton.jit
def rounded(x, DTYPE: tl.constexpr):
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def run_sums(tile, RUN: tl.constexpr):
    """Sums of neighbors that one thread holds, along the last dimension."""
    return tl.sum(tl.reshape(tile, tile.shape[:-1] + [tile.shape[-1] // RUN, RUN]), len(tile.shape))


@triton.jit
def dynamic_scale(amax, QUANT: tl.constexpr):
    if QUANT.amax_min > 0:
        amax = tl.maximum(amax, QUANT.amax_min)
    if QUANT.amax_max is not None:
        amax = tl.minimum(amax, QUANT.amax_max)
    if QUANT.power_of_two_scales:  # an approximate quotient could pass a power that it only meets
        scale = rounded(tl.div_rn(amax, QUANT.limit), QUANT.scale_rounding)
        bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = tl.where(scale == scale, bits.to(tl.float32, bitcast=True), scale)
    else:
        scale = rounded(amax / QUANT.limit, QUANT.scale_rounding)
    if QUANT.scale_min > 0:
        scale = tl.maximum(scale, QUANT.scale_min)
    return tl.where(scale == 0, QUANT.zero_scale, scale)


@triton.jit
def to_codes(scaled, QUANT: tl.constexpr):
    """A NaN stays a NaN, so that a broken model is not disguised as a saturated one."""
    if QUANT.integer:  # adding 1.5 * 2^23 rounds to even
        scaled = (tl.clamp(scaled, -QUANT.limit, QUANT.limit) + 12582912.0) - 12582912.0
    return tl.clamp(scaled, -QUANT.limit, QUANT.limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def prefetch(pointers, COUNT: tl.constexpr):
    """Start moving `COUNT` elements from each pointer into L2. It may precede `await_inputs`."""
    BYTES: tl.constexpr = COUNT * pointers.dtype.element_ty.primitive_bitwidth // 8
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [pointers.to(tl.int64), tl.full(pointers.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(pointers):
    """As `prefetch`, for the cache line of each pointer, at any alignment."""
    if pointers is not None:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def prefetch_vector(vector, COUNT: tl.constexpr, THREADS: tl.constexpr):
    """A norm's weight has left L2 since the last step."""
    prefetch_lines(vector + tl.arange(0, THREADS) * (COUNT - 1) // (THREADS - 1))


@triton.jit
def prefetch_rows(weight, first, width, STRIDE: tl.constexpr, CONFIG: tl.constexpr):
    """Weights do not depend on the kernel before, so memory need not idle while that one runs.

    `CONFIG.prefetch` is a multiple of 512 bytes, so each piece is a multiple of 16, as the instruction needs.
    """
    PIECES: tl.constexpr = max(
        min(CONFIG.warps * 32 // CONFIG.block_n, 32 if CONFIG.prefetch >= 512 else 16), 1
    )
    SIZE: tl.constexpr = CONFIG.prefetch // PIECES
    lanes = tl.arange(0, CONFIG.block_n * PIECES)
    rows = weight + tl.minimum(first + lanes // PIECES, width - 1).to(tl.int64) * STRIDE
    prefetch(rows + lanes % PIECES * SIZE, SIZE)


@triton.jit
def gated(gate, up, ACT: tl.constexpr):
    if ACT.limit is not None:
        gate = tl.minimum(gate, ACT.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -ACT.limit, ACT.limit, propagate_nan=tl.PropagateNan.ALL)
    if ACT.up_offset != 0:
        up += ACT.up_offset
    if ACT.activation == "relu2":
        activated = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        up = activated
    elif ACT.activation == "gelu":
        activated = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    elif ACT.activation == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        activated = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        activated = gate * tl.sigmoid(gate * ACT.alpha)
    return rounded(activated, ACT.rounding) * up


@triton.jit
def weighted(normalized, gain, NORM: tl.constexpr):
    gain = gain.to(tl.float32)
    if NORM.weight_offset != 0:
        gain += NORM.weight_offset
    return rounded(normalized, NORM.rounding) * gain
