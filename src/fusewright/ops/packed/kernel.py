"""The GEMM and GEMV on packed weights. `spec.py` says what they compute.

A program owns `CONFIG.block_n` output channels of one weight, or of both weights of a gate.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, gated, rounded
from fusewright.ops.kernel_rows import halves, pointer_of, program_rows
from fusewright.ops.packed.kernel_mma import mma_product, thread_row
from fusewright.ops.packed.kernel_unpack import (
    by_plane,
    dequantized,
    packed_product,
    split_four,
)

# A nibble that is masked in place is a subnormal fp32. Lifting the input keeps the products normal.
_INPUT_LIFT = tl.constexpr(80)


@triton.jit
def _row_starts(weights, scales, zeros, which, channels, W: tl.constexpr):
    """These channels' weights, scales and any zero points. Triton 3.6 cannot return None in a tuple."""
    groups = channels // W.rows_per_scale * W.groups
    weight = pointer_of(weights, which, W, W.aligned) + channels * (W.size_k // W.packing)
    row = (weight, pointer_of(scales, which, W) + groups)
    return row if zeros is None else row + (pointer_of(zeros, which, W) + groups,)


@triton.jit
def _finished(
    total, which, channels, biases, global_scales, DTYPE: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr
):
    if global_scales is not None:
        total *= tl.load(pointer_of(global_scales, which, W) + channels)
    if biases is not None:  # once, where K is split
        total += tl.where(
            tl.program_id(2) == 0, tl.load(pointer_of(biases, which, W) + channels).to(tl.float32), 0.0
        )
    if ACT is not None:
        gate, up = halves(rounded(total, DTYPE))
        total = gated(gate, up, ACT)
    return total.to(DTYPE)


@triton.jit(do_not_specialize=["token_count"])
def packed_kernel(
    x, weights, scales, zeros, biases, global_scales, out, token_count, x_stride,
    SIZES_N: tl.constexpr, OUT_N: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A and B are swapped: the weights are the left operand. Each split of K has its own `out`."""
    which, channels, columns, exists = program_rows(SIZES_N, ACT, CONFIG.block_n)
    row = _row_starts(weights, scales, zeros, which, channels, W)
    weight, scale, zero = row[0], row[1], None if zeros is None else row[2]
    tokens = tl.program_id(1).to(tl.int64) * CONFIG.tokens + tl.arange(0, CONFIG.tokens)
    STEPS: tl.constexpr = (W.size_k + CONFIG.block_k - 1) // CONFIG.block_k
    split = tl.program_id(2) if CONFIG.splits > 1 else 0
    first, last = split * STEPS // CONFIG.splits, (split + 1) * STEPS // CONFIG.splits
    await_inputs(CONFIG.overlap)
    x += tl.minimum(tokens, token_count - 1)[:, None] * x_stride
    total = packed_product(x, None, weight, scale, zero, first, last - first, W, CONFIG)
    total = _finished(total, which, channels, biases, global_scales, out.dtype.element_ty, W, ACT)
    out += (split * token_count + tokens[None, :]) * OUT_N + columns
    tl.store(out, total, exists & (tokens[None, :] < token_count))


@triton.jit(do_not_specialize=["token_count"])
def mma_kernel(
    x, weights, scales, zeros, biases, global_scales, out, token_count, x_stride,
    SIZES_N: tl.constexpr, OUT_N: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """`packed_kernel` for one tile of four or eight tokens."""
    rows = ()
    for first in tl.static_range(0, CONFIG.block_n * (1 if ACT is None else 2), 8):
        own, channel, _, _ = program_rows(SIZES_N, ACT, CONFIG.block_n, first + thread_row(CONFIG))
        rows = rows + (_row_starts(weights, scales, zeros, own, channel, W),)
    if not W.permuted:
        x += tl.minimum(thread_row(CONFIG) % CONFIG.tokens, token_count - 1).to(tl.int64) * x_stride
    total = mma_product(x, rows, True, W, CONFIG)
    which, channels, columns, exists = program_rows(SIZES_N, ACT, CONFIG.block_n)
    total = _finished(total, which, channels, biases, global_scales, out.dtype.element_ty, W, ACT)
    tokens = tl.arange(0, CONFIG.tokens)[None, :]
    tl.store(out + tokens * OUT_N + columns, total, exists & (tokens < token_count))


@triton.jit(do_not_specialize=["count"])
def reduce_kernel(partials, out, count, SPLITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Sums the splits of K in a fixed order."""
    items = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * count + items, items < count)
    tl.store(out + items, total.to(out.dtype.element_ty), items < count)


@triton.jit(do_not_specialize=["runs"])
def permute_kernel(x, out, runs, RUNS: tl.constexpr, OVERLAP: tl.constexpr):
    """`by_plane` of so many runs of 64 values."""
    own = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    items = own * 64 + tl.arange(0, 64)
    await_inputs(OVERLAP)
    tl.store(out + items, by_plane(tl.load(x + items, own < runs)), own < runs)


@triton.jit
def _by_run(pointers, runs, W: tl.constexpr):
    """Loaded flat, or Triton would spread the threads over the rows, and then exchange the values."""
    pointers += tl.minimum(runs // (W.group // 32), W.groups - 1)
    if W.amd:  # for which Triton before 3.9 cannot reshape pointers
        values = tl.load(pointers)
    else:
        values = tl.reshape(tl.load(tl.reshape(pointers, (pointers.numel,))), pointers.shape)
    return values


@triton.jit
def _fetch(weight, scale, zero, STEP: tl.constexpr, W: tl.constexpr, RUNS: tl.constexpr):
    """For each run of 32 weights, which one thread holds, its four words, its scale and its zero point."""
    words, runs = STEP * RUNS * 4 + tl.arange(0, RUNS * 4), STEP * RUNS + tl.arange(0, RUNS)
    zeros = W.default_zero if zero is None else _by_run(zero, runs, W)
    return tl.load(weight + words, words < W.size_k // 8, other=0), _by_run(scale, runs, W), zeros


@triton.jit
def _times_nibble(value, word, BIT: tl.constexpr):
    PLACE: tl.constexpr = BIT if BIT < 24 else BIT - 8  # only six nibbles fit below the exponent
    nibble = (word >> (BIT - PLACE) & (15 << PLACE)).to(tl.float32, bitcast=True)
    return nibble * (value * 2.0 ** (_INPUT_LIFT - PLACE))


@triton.jit
def _run_sums(x, words, scales, zeros, STEP: tl.constexpr, W: tl.constexpr, RUNS: tl.constexpr):
    """Two instructions for each weight. The zero point and the scale apply once for each run."""
    items, quarters = STEP * RUNS * 8 + tl.arange(0, RUNS * 8)[None, :], split_four(words)
    total, x_sum = tl.zeros(scales.shape, tl.float32), tl.zeros((1, RUNS), tl.float32)
    for quarter in tl.static_range(4):
        eight = tl.load(x + items // 8 * 32 + quarter * 8 + items % 8, items < W.size_k // 4, other=0.0)
        pairs = split_four(eight)
        for low in tl.static_range(4):
            both = tl.split(tl.reshape(pairs[low], (1, RUNS, 2)))
            for high in tl.static_range(2):
                value = both[high].to(tl.float32)
                total += _times_nibble(value, quarters[quarter], 16 * high + 4 * low)
                x_sum += value
    return (total - x_sum * 2.0 ** (_INPUT_LIFT - 149) * zeros) * scales.to(tl.float32)


@triton.jit
def int4_gemv_kernel(
    x, weights, scales, zeros, biases, global_scales, out,
    SIZES_N: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """One token, without the tensor cores. The first steps' weights arrive while the last kernel drains."""
    RUNS: tl.constexpr = CONFIG.block_k // 32
    STEPS: tl.constexpr = (W.size_k + CONFIG.block_k - 1) // CONFIG.block_k
    EARLY: tl.constexpr = min(CONFIG.stages, STEPS)
    which, channels, columns, exists = program_rows(SIZES_N, ACT, CONFIG.block_n)
    row = _row_starts(weights, scales, zeros, which, channels, W)
    weight, scale, zero = row[0].to(tl.pointer_type(tl.uint32)), row[1], None if zeros is None else row[2]
    fetched = ()
    for step in tl.static_range(EARLY):
        fetched = fetched + (_fetch(weight, scale, zero, step, W, RUNS),)
    await_inputs(CONFIG.overlap)
    total = tl.zeros((channels.shape[0], RUNS), tl.float32)
    for step in tl.static_range(STEPS):
        tiles = fetched[step] if step < EARLY else _fetch(weight, scale, zero, step, W, RUNS)
        total += _run_sums(x, tiles[0], tiles[1], tiles[2], step, W, RUNS)
    total = tl.sum(total, 1, keep_dims=True) * 2.0 ** (149 - _INPUT_LIFT)
    tl.store(
        out + columns,
        _finished(total, which, channels, biases, global_scales, out.dtype.element_ty, W, ACT),
        exists,
    )


@triton.jit
def dequantize_kernel(
    weights, scales, zeros, global_scales, out, SIZES_N: tl.constexpr, W: tl.constexpr, CONFIG: tl.constexpr
):
    """All the weights as one matrix, for the vendor's GEMM."""
    which, channels, rows, exists = program_rows(SIZES_N, None, CONFIG.block_n)
    row = _row_starts(weights, scales, zeros, which, channels, W)
    weight, scale, zero = row[0], row[1], None if zeros is None else row[2]
    await_inputs(CONFIG.overlap)
    values = dequantized(weight, scale, zero, tl.program_id(1), W, CONFIG.block_k)
    values = _finished(values, which, channels, None, global_scales, out.dtype.element_ty, W, None)
    offs_k = tl.program_id(1) * CONFIG.block_k + tl.arange(0, CONFIG.block_k)
    tl.store(out + rows.to(tl.int64) * W.size_k + offs_k, values, exists & (offs_k < W.size_k))
