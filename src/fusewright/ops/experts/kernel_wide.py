"""The projections of `moe.py` for large unquantised experts with many tokens each, on sm_90.

There the card's power sets the speed. Tokens go on the left, so that each matrix instruction is the widest
there is, and weights arrive through the tensor copy engine.
"""

import triton
import triton.language as tl

from fusewright.ops.experts.kernel import position
from fusewright.ops.kernel import await_inputs, gated, rounded


@triton.jit(do_not_specialize=["block_count"])
def wide_kernel(
    router_weights, x, x_stride, weight, bias, out, order, block_experts, block_count,
    OP: tl.constexpr, GATE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """`weight` describes `[experts * halves, width, depth]`. The depth is a whole number of steps."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    HALVES: tl.constexpr = 1 if GATE is None else 2
    ROWS: tl.constexpr = HALVES * TILE.columns
    block, tile = position(block_count, OP, TILE)
    await_inputs(TILE.overlap)
    expert = tl.load(block_experts + block)
    if expert < 0:
        return

    pairs = tl.load(order + block * TILE.tokens + tl.arange(0, TILE.tokens)[:, None]).to(tl.int64)
    live = pairs >= 0
    x += pairs // (1 if GATE is None else OP.k) * x_stride
    total = tl.zeros((pairs.shape[0], ROWS), tl.float32)
    for step in tl.range(0, OP.depth // TILE.depth, num_stages=TILE.stages):
        values = tl.load(x + step * TILE.depth + tl.arange(0, TILE.depth)[None, :], live, other=0.0)
        rows = weight.load([expert * HALVES, tile * TILE.columns, step * TILE.depth])
        total = tl.dot(values, tl.trans(tl.reshape(rows, (ROWS, values.shape[1]))), total)

    if OP.weighs and GATE is not None:
        total *= tl.load(router_weights + pairs, live, other=0.0).to(tl.float32)
    if bias is not None:
        lanes = tl.arange(0, ROWS)[None, :]
        own = tl.minimum(tile * TILE.columns + lanes % TILE.columns, OP.width - 1)
        total += tl.load(bias + expert * OP.rows + lanes // TILE.columns * OP.width + own).to(tl.float32)
    if GATE is not None:
        halves = tl.reshape(rounded(total, DTYPE), (total.shape[0], 2, ROWS // 2))
        gate, up = tl.split(tl.permute(halves, (0, 2, 1)))
        total = gated(gate, up, GATE)
    wanted = tile * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    tl.store(out + pairs * OP.width + wanted, total.to(DTYPE), live & (wanted < OP.width))
