"""The GEMM for few tokens. `spec.py` says what it computes.

A and B are swapped for this small M, since the MMA's M tile is at least 64: the weight is the left operand.
A program owns `CONFIG.block_n` output channels of one weight, or of both weights of a gate, at full K.

Each product of block-scaled FP8 must be waited for and scaled. So where the MMA has columns to spare, a token
takes `CONFIG.lanes` of them, each with one block of K and zeros for the others.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, gated, prefetch_rows, rounded, run_sums


@triton.jit
def _channel_terms(scale, bias, channels, OP: tl.constexpr):
    """Read before the loop, so that their latency does not follow it."""
    gain, shift = 1.0, 0.0
    if scale is not None and not OP.blocks:
        gain = tl.load(scale + channels * OP.scale_step)
    if bias is not None:
        shift = tl.load(bias + channels)
    return gain, shift


@triton.jit
def _accumulate(total, rows, x, scale, block, x_factor, offs_k, OP: tl.constexpr, CONFIG: tl.constexpr):
    if OP.size_k % CONFIG.block_k != 0:
        weight = tl.load(rows + offs_k, offs_k < OP.size_k, other=0.0)
    else:
        weight = tl.load(rows + offs_k)
    if OP.blocks:
        total += tl.dot(weight, x) * (tl.load(scale + block).to(tl.float32) * x_factor)
    elif weight.dtype.is_fp8() and not OP.fast_accum:
        # The tensor cores sum FP8 in few bits, so each step joins the rest in fp32.
        total = tl.dot(weight, x, total, max_num_imprecise_acc=CONFIG.block_k)
    else:
        total = tl.dot(weight, x, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["token_count", "x_scale_stride", "x_scale_step"])
def linear_kernel(
    x, x_scale, weights, scales, biases, out, token_count, x_stride, x_scale_stride, x_scale_step,
    SIZES_N: tl.constexpr, OP: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    BLOCK_N: tl.constexpr = CONFIG.block_n
    TOKENS: tl.constexpr = CONFIG.tokens
    STEPS: tl.constexpr = (OP.size_k + CONFIG.block_k - 1) // CONFIG.block_k
    LANES: tl.constexpr = CONFIG.lanes
    SPAN: tl.constexpr = 128 * LANES if OP.blocks else CONFIG.block_k  # of one product
    PARTS: tl.constexpr = CONFIG.block_k // SPAN
    DTYPE: tl.constexpr = out.dtype.element_ty
    first = tl.program_id(0) * BLOCK_N
    weight, size_n, offset = weights[0], tl.full((), SIZES_N[0], tl.int32), tl.zeros((), tl.int32)
    scale = None if scales is None else scales[0]
    bias = None if biases is None else biases[0]
    if ACT is None:
        for i in tl.static_range(1, len(weights)):
            if first >= size_n:
                first -= tl.cdiv(size_n, BLOCK_N) * BLOCK_N
                offset += size_n
                weight, size_n = weights[i], tl.full((), SIZES_N[i], tl.int32)
                if scales is not None:
                    scale = scales[i]
                if biases is not None:
                    bias = biases[i]
    if CONFIG.prefetch > 0:
        prefetch_rows(weight, first, size_n, OP.weight_stride, CONFIG)
        if ACT is not None:
            prefetch_rows(weights[1], first, size_n, OP.weight_stride, CONFIG)
    wanted = first + tl.arange(0, BLOCK_N)[:, None]
    channels = tl.minimum(wanted, size_n - 1)
    starts = channels.to(tl.int64) * OP.weight_stride
    columns = tl.arange(0, TOKENS * LANES)[None, :]
    lanes = 0 if LANES == 1 else columns % LANES
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + (columns if LANES == 1 else columns // LANES)
    live = tokens < token_count
    await_inputs(CONFIG.overlap)

    token_gain = 1.0
    if x_scale is not None and not OP.blocks:
        token_gain = tl.load(x_scale + tokens * x_scale_stride, live, other=0.0)
    gain, shift = _channel_terms(scale, bias, channels, OP)
    total = tl.zeros((BLOCK_N, TOKENS * LANES), tl.float32)
    if ACT is not None:
        up_scale = None if scales is None else scales[1]
        up_gain, up_shift = _channel_terms(up_scale, None if biases is None else biases[1], channels, OP)
        up = tl.zeros((BLOCK_N, TOKENS * LANES), tl.float32)
    for step in tl.range(0, STEPS, num_stages=CONFIG.stages):
        for part in tl.static_range(PARTS):
            offs_k = (step * PARTS + part) * SPAN + tl.arange(0, SPAN)
            inside = live & (offs_k[:, None] < OP.size_k) if OP.size_k % CONFIG.block_k != 0 else live
            if LANES > 1:
                inside &= tl.arange(0, SPAN)[:, None] // 128 == lanes
            values = tl.load(x + tokens * x_stride + offs_k[:, None], inside, other=0.0)
            block, factor, offs_k = 0, 1.0, offs_k[None, :]
            if OP.blocks:
                group = (step * PARTS + part) * LANES + lanes
                if OP.size_k % CONFIG.block_k != 0:
                    group = tl.minimum(group, OP.size_k // 128 - 1)
                block = first // 128 * (OP.size_k // 128) + group
                factor = tl.load(x_scale + tokens * x_scale_stride + group * x_scale_step, live, other=0.0)
            total = _accumulate(total, weight + starts, values, scale, block, factor, offs_k, OP, CONFIG)
            if ACT is not None:
                up = _accumulate(up, weights[1] + starts, values, up_scale, block, factor, offs_k, OP, CONFIG)

    if LANES > 1:
        total = run_sums(total, LANES)
        if ACT is not None:
            up = run_sums(up, LANES)
        tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
        live = tokens < token_count
    total = total * gain * token_gain + shift
    if ACT is not None:
        total = gated(rounded(total, DTYPE), rounded(up * up_gain * token_gain + up_shift, DTYPE), ACT)
    tl.store(out + tokens * OP.out_size_n + offset + wanted, total.to(DTYPE), live & (wanted < size_n))
