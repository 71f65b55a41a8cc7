"""The matmul for few tokens. `definitions/linear.py` says what it computes.

Weights stand on the left of each dot, where the matrix units want many rows, and the tokens on the right.
A program owns `TILE.columns` output channels of one weight, or of both weights of a gate, at full depth.

With `NORM`, every program also normalises the one token. The inverse RMS is a factor of the whole sum, so
it is applied last, and the weights never wait for it.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, gated, prefetch_rows, rounded, unrolled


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
def _accumulate(total, rows, x, scale, block, x_factor, depths, OP: tl.constexpr, TILE: tl.constexpr):
    if OP.depth % TILE.depth != 0:
        weight = tl.load(rows + depths, depths < OP.depth, other=0.0)
    else:
        weight = tl.load(rows + depths)
    if OP.blocks:
        total += tl.dot(weight, x) * (tl.load(scale + block).to(tl.float32) * x_factor)
    elif TILE.tokens == 1:
        total += weight.to(tl.float32) * x.to(tl.float32)
    elif weight.dtype.is_fp8() and not OP.fast_accum:
        # The matrix units sum FP8 in few bits, so each step joins the rest in fp32.
        total = tl.dot(weight, x, total, max_num_imprecise_acc=TILE.depth)
    else:
        total = tl.dot(weight, x, total, input_precision="ieee")
    return total


@triton.jit
def _normalise(values, squares, depths, inside, residual, weight, residual_out, NORM: tl.constexpr):
    """The values but for their inverse RMS, and the sums of squares so far."""
    values = values.to(tl.float32)
    if residual is not None:
        values = rounded(values + tl.load(residual + depths, inside, other=0.0), NORM.sum_rounding)
    if residual_out is not None:
        if tl.program_id(0) == 0:
            tl.store(residual_out + depths, values.to(residual_out.dtype.element_ty), inside)
    squares += values * values
    if weight is not None:
        values *= tl.load(weight + depths, inside, other=0.0).to(tl.float32) + NORM.weight_offset
    return values, squares


@triton.jit
def _summed(total, TOKENS: tl.constexpr):
    return tl.sum(total, 1, keep_dims=True) if TOKENS == 1 else total


@triton.jit(do_not_specialize=["token_count", "x_scale_stride", "x_scale_step"])
def linear_kernel(
    x, x_scale, weights, scales, biases, out, token_count, x_stride, x_scale_stride, x_scale_step,
    WIDTHS: tl.constexpr, OP: tl.constexpr, GATE: tl.constexpr, TILE: tl.constexpr,
    residual=None, norm_weight=None, residual_out=None, NORM: tl.constexpr = None,
):  # fmt: skip
    COLUMNS: tl.constexpr = TILE.columns
    TOKENS: tl.constexpr = TILE.tokens
    LANES: tl.constexpr = TILE.depth if TOKENS == 1 else TOKENS
    STEPS: tl.constexpr = (OP.depth + TILE.depth - 1) // TILE.depth
    DTYPE: tl.constexpr = out.dtype.element_ty
    first = tl.program_id(0) * COLUMNS
    weight, width, offset = weights[0], tl.full((), WIDTHS[0], tl.int32), tl.zeros((), tl.int32)
    scale = None if scales is None else scales[0]
    bias = None if biases is None else biases[0]
    if GATE is None:
        for i in tl.static_range(1, len(weights)):
            if first >= width:
                first -= tl.cdiv(width, COLUMNS) * COLUMNS
                offset += width
                weight, width = weights[i], tl.full((), WIDTHS[i], tl.int32)
                if scales is not None:
                    scale = scales[i]
                if biases is not None:
                    bias = biases[i]
    if TILE.prefetch > 0:
        prefetch_rows(weight, first, width, OP.weight_stride, TILE)
        if GATE is not None:
            prefetch_rows(weights[1], first, width, OP.weight_stride, TILE)
    wanted = first + tl.arange(0, COLUMNS)[:, None]
    channels = tl.minimum(wanted, width - 1)
    starts = channels.to(tl.int64) * OP.weight_stride
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    live = tokens < token_count
    await_inputs(TILE.overlap)

    token_gain = 1.0
    if x_scale is not None and not OP.blocks:
        token_gain = tl.load(x_scale + tokens * x_scale_stride, live, other=0.0)
    gain, shift = _channel_terms(scale, bias, channels, OP)
    total = tl.zeros((COLUMNS, LANES), tl.float32)
    if GATE is not None:
        up_scale = None if scales is None else scales[1]
        up_gain, up_shift = _channel_terms(up_scale, None if biases is None else biases[1], channels, OP)
        up = tl.zeros((COLUMNS, LANES), tl.float32)
    squares = tl.zeros((1, LANES), tl.float32)
    for step in tl.range(0, STEPS, num_stages=TILE.stages, loop_unroll_factor=unrolled(STEPS, TILE.stages)):
        depths = step * TILE.depth + tl.arange(0, TILE.depth)
        along = depths[None, :] if TOKENS == 1 else depths[:, None]
        inside = live & (along < OP.depth) if OP.depth % TILE.depth != 0 else live
        values = tl.load(x + tokens * x_stride + along, inside, other=0.0)
        if NORM is not None:
            values, squares = _normalise(
                values, squares, along, inside, residual, norm_weight, residual_out, NORM
            )
        block, factor = first // 128 * STEPS + step, 1.0
        if OP.blocks:
            factor = tl.load(x_scale + tokens * x_scale_stride + step * x_scale_step, live, other=0.0)
        total = _accumulate(total, weight + starts, values, scale, block, factor, depths[None, :], OP, TILE)
        if GATE is not None:
            up = _accumulate(
                up, weights[1] + starts, values, up_scale, block, factor, depths[None, :], OP, TILE
            )

    if NORM is not None:
        token_gain = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / OP.depth + NORM.eps)
    total = _summed(total, TOKENS) * gain * token_gain + shift
    if GATE is not None:
        up = _summed(up, TOKENS)
        total = gated(rounded(total, DTYPE), rounded(up * up_gain * token_gain + up_shift, DTYPE), GATE)
    tl.store(out + tokens * OP.out_width + offset + wanted, total.to(DTYPE), live & (wanted < width))
