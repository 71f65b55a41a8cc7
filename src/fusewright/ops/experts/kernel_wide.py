"""The projections for large unquantized experts with many tokens each, on sm_90.

There the GPU's power sets the speed. Tokens go on the left, so that each matrix instruction is the widest
there is, and weights arrive through the tensor copy engine.
"""

import triton
import triton.language as tl

from fusewright.ops.experts.kernel import position
from fusewright.ops.kernel import await_inputs, gated, rounded


@triton.jit(do_not_specialize=["block_count"])
def wide_kernel(
    router_weights, x, x_stride, weight, bias, out, order, block_experts, block_count,
    OP: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """`weight` describes `[experts * halves, size_n, size_k]`, or whole experts if their halves alternate.

    K is a whole number of steps.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    HALVES: tl.constexpr = 1 if ACT is None else 2
    ROWS: tl.constexpr = HALVES * CONFIG.block_n
    block, tile = position(block_count, OP, CONFIG)
    await_inputs(CONFIG.overlap)
    expert = tl.load(block_experts + block)
    if expert < 0:
        return

    pairs = tl.load(order + block * CONFIG.tokens + tl.arange(0, CONFIG.tokens)[:, None]).to(tl.int64)
    live = pairs >= 0
    x += pairs // (1 if ACT is None else OP.k) * x_stride
    total, first = tl.zeros((pairs.shape[0], ROWS), tl.float32), tile * CONFIG.block_n * OP.row_step
    for step in tl.range(0, OP.size_k // CONFIG.block_k, num_stages=CONFIG.stages):
        values = tl.load(x + step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)[None, :], live, other=0.0)
        rows = weight.load([expert * (HALVES // OP.row_step), first, step * CONFIG.block_k])
        total = tl.dot(values, tl.trans(tl.reshape(rows, (ROWS, values.shape[1]))), total)

    if OP.weighs and ACT is not None:
        total *= tl.load(router_weights + pairs, live, other=0.0).to(tl.float32)
    if bias is not None:
        lanes = tl.arange(0, ROWS)[None, :]
        RUN: tl.constexpr = CONFIG.block_n * OP.row_step
        own = lanes // RUN * OP.size_n + tl.minimum(first + lanes % RUN, OP.size_n * OP.row_step - 1)
        total += tl.load(bias + expert * OP.rows + own).to(tl.float32)
    if ACT is not None:
        total = rounded(total, DTYPE)
        if OP.row_step == 1:
            total = tl.permute(tl.reshape(total, (total.shape[0], 2, ROWS // 2)), (0, 2, 1))
        gate, up = tl.split(tl.reshape(total, (total.shape[0], ROWS // 2, 2)))
        total = gated(gate, up, ACT)
    wanted = tile * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :]
    tl.store(out + pairs * OP.size_n + wanted, total.to(DTYPE), live & (wanted < OP.size_n))
