"""The matmul for few tokens. `definitions/linear.py` says what it computes.

Weights stand on the left of each dot, where the matrix units want many rows, and the tokens on the right.
A program owns `TILE.columns` output channels of one weight, or of both weights of a gate, at full depth.
"""

import triton
import triton.language as tl

from fusewright.kernels.jit.common import await_inputs, gated, prefetch, rounded


@triton.jit
def _read(pointers, depths, live, OP: tl.constexpr, TILE: tl.constexpr):
    if OP.depth % TILE.depth != 0:
        values = tl.load(pointers + depths, live & (depths < OP.depth), other=0.0)
    else:
        values = tl.load(pointers + depths, live, other=0.0)
    return values


@triton.jit
def _accumulate(total, x, rows, scales, x_scales, step, OP: tl.constexpr, TILE: tl.constexpr):
    depths = step * TILE.depth + tl.arange(0, TILE.depth)[None, :]
    if OP.depth % TILE.depth != 0:
        weight = tl.load(rows + depths, depths < OP.depth, other=0.0, eviction_policy="evict_first")
    else:
        weight = tl.load(rows + depths, eviction_policy="evict_first")
    if OP.blocks:
        factor = tl.load(scales + step).to(tl.float32) * x_scales
        total += tl.dot(weight, x) * factor
    else:
        total = tl.dot(weight, x, total, input_precision="ieee", max_num_imprecise_acc=TILE.imprecise_depth)
    return total


@triton.jit
def _prefetch(weight, first, width, OP: tl.constexpr, TILE: tl.constexpr):
    """Weights do not depend on the kernel before, so memory need not idle while that one runs."""
    PIECES: tl.constexpr = TILE.warps * 32 // TILE.columns
    SIZE: tl.constexpr = TILE.prefetch // PIECES
    lanes = tl.arange(0, TILE.columns * PIECES)
    rows = weight + tl.minimum(first + lanes // PIECES, width - 1).to(tl.int64) * OP.weight_stride
    prefetch(rows + lanes % PIECES * SIZE, SIZE * weight.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _finish(total, factor, scale, bias, channels, OP: tl.constexpr):
    if scale is not None and not OP.blocks:
        total *= tl.load(scale + channels * OP.scale_step).to(tl.float32) * factor
    if bias is not None:
        total += tl.load(bias + channels).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["token_count", "x_scale_stride", "x_scale_step"])
def linear_kernel(
    x, x_scale, weights, scales, biases, out, token_count, x_stride, x_scale_stride, x_scale_step,
    WIDTHS: tl.constexpr, OP: tl.constexpr, GATE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COLUMNS: tl.constexpr = TILE.columns
    TOKENS: tl.constexpr = TILE.tokens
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
        _prefetch(weight, first, width, OP, TILE)
        if GATE is not None:
            _prefetch(weights[1], first, width, OP, TILE)
    await_inputs(TILE.overlap)

    wanted = first + tl.arange(0, COLUMNS)[:, None]
    channels = tl.minimum(wanted, width - 1)
    starts = channels.to(tl.int64) * OP.weight_stride
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    live = tokens < token_count
    STEPS: tl.constexpr = (OP.depth + TILE.depth - 1) // TILE.depth
    total = tl.zeros((COLUMNS, TOKENS), tl.float32)
    up = tl.zeros((COLUMNS, TOKENS), tl.float32)
    for step in tl.range(0, STEPS, num_stages=TILE.stages):
        values = _read(
            x + tokens * x_stride, step * TILE.depth + tl.arange(0, TILE.depth)[:, None], live, OP, TILE
        )
        x_scales = _block_x_scales(x_scale, tokens * x_scale_stride + step * x_scale_step, live, OP)
        row = first // 128 * STEPS
        total = _accumulate(
            total, values, weight + starts, scale + row if OP.blocks else None, x_scales, step, OP, TILE
        )
        if GATE is not None:
            up = _accumulate(
                up,
                values,
                weights[1] + starts,
                scales[1] + row if OP.blocks else None,
                x_scales,
                step,
                OP,
                TILE,
            )

    factor = 1.0
    if x_scale is not None and not OP.blocks:
        factor = tl.load(x_scale + tokens * x_scale_stride, live, other=0.0).to(tl.float32)
    total = _finish(total, factor, scale, bias, channels, OP)
    DTYPE: tl.constexpr = out.dtype.element_ty
    if GATE is not None:
        up = _finish(
            up,
            factor,
            None if scales is None else scales[1],
            None if biases is None else biases[1],
            channels,
            OP,
        )
        total = gated(rounded(total, DTYPE), rounded(up, DTYPE), GATE)
    tl.store(out + tokens * OP.out_width + offset + wanted, total.to(DTYPE), live & (wanted < width))


@triton.jit
def _block_x_scales(x_scale, offsets, live, OP: tl.constexpr):
    if OP.blocks:
        factor = tl.load(x_scale + offsets, live, other=0.0).to(tl.float32)
    else:
        factor = 1.0
    return factor
