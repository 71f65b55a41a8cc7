"""The experts' two projections. `spec.py` says what they compute.

With `ACT`, a kernel takes tokens to their pairs' hidden rows; without, those rows to their results.
Every sum has a fixed order, so the same input gives the same bits. Routing is complete two launches before
the second projection, which may therefore read it, and start fetching its weights, before it waits.
"""

import triton
import triton.language as tl

from fusewright.ops.experts.launch_config import MMA_PAIRS
from fusewright.ops.kernel import await_inputs, gated, prefetch_rows, rounded
from fusewright.ops.kernel_rows import halves, stacked_rows
from fusewright.ops.packed.kernel_mma import mma_product, thread_row
from fusewright.ops.packed.kernel_unpack import packed_product, unpermuted
from fusewright.ops.router.kernel import local_experts
from fusewright.ops.shuffle import BAND

_BAND, _MMA_PAIRS = tl.constexpr(BAND), tl.constexpr(MMA_PAIRS)
COUNTS = ["id_count", "expert_count"]


@triton.jit
def _read(pointers, offsets, SIZE: tl.constexpr, STEP: tl.constexpr):
    return tl.load(pointers) if SIZE % STEP == 0 else tl.load(pointers, offsets < SIZE, other=0.0)


@triton.jit
def row_offset(rows, OP: tl.constexpr):
    if OP.shuffle == 0:
        offset = rows * OP.row_stride
    else:
        offset = rows // _BAND * (_BAND * OP.row_stride) + rows % _BAND * OP.shuffle
    return offset


@triton.jit
def k_offset(offs_k, OP: tl.constexpr):
    if OP.shuffle == 0:
        offset = offs_k * OP.stride_k
    else:
        offset = offs_k // OP.shuffle * (_BAND * OP.shuffle) + offs_k % OP.shuffle
    return offset


@triton.jit
def _accumulate(total, x, factor, weight, scale, rows, first, step, OP: tl.constexpr, CONFIG: tl.constexpr):
    """`total` plus one step along K, for floats and W8A8. `first` is the first of `rows`."""
    offs_k = step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)[None, :]
    qdata = _read(weight + row_offset(rows, OP) + k_offset(offs_k, OP), offs_k, OP.size_k, CONFIG.block_k)
    if OP.format == "w8a8" and OP.groups > 1:
        is_one_block: tl.constexpr = OP.rows_per_scale % (CONFIG.block_n * OP.row_step) == 0
        own = first if OP.lean_scales and is_one_block and OP.size_n % CONFIG.block_n == 0 else rows
        gain = tl.load(scale + own // OP.rows_per_scale * OP.groups + step).to(tl.float32)
        total += tl.dot(qdata, x).to(tl.float32) * (gain * factor)
    elif qdata.dtype == tl.int8:
        total += tl.dot(qdata, x).to(tl.float32)
    elif OP.format == "w8a8":  # the tensor cores sum FP8 in few bits, so each step joins the rest in fp32
        total = tl.dot(qdata, x, total, max_num_imprecise_acc=CONFIG.block_k)
    else:
        total = tl.dot(qdata, x, total, input_precision="ieee")
    return total


@triton.jit
def packed_sums(
    x, live, weight, scale, zero, global_scale, rows, splits,
    SPLITS: tl.constexpr, OP: tl.constexpr, W: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """For the weight-only formats. The pointers start at an expert."""
    groups = rows // W.rows_per_scale * W.groups
    zero = None if zero is None else zero + groups
    STEPS: tl.constexpr = (W.size_k + CONFIG.block_k * SPLITS - 1) // (CONFIG.block_k * SPLITS)
    total = packed_product(
        x, live, weight + rows * OP.row_stride, scale + groups, zero, splits * STEPS, STEPS, W, CONFIG
    )
    return total if global_scale is None else total * tl.load(global_scale + rows)


@triton.jit
def _packed_rows(tile, indices, OP: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr):
    """The weight's row for these rows of a tile."""
    half, channels = (0, indices) if ACT is None else stacked_rows(indices, CONFIG.block_n)
    channels = tl.minimum(tile * CONFIG.block_n + channels, OP.size_n - 1)
    if W.permuted and ACT is not None:  # as the second projection reads them
        channels = unpermuted(channels)
    return channels.to(OP.index_type) * OP.row_step + half * OP.up_offset


@triton.jit
def _mma_sums(
    x, x_stride, weight, scale, zero, order, block, tile,
    OP: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A slot without a pair reads the block's first."""
    rows = ()
    for first in tl.static_range(0, CONFIG.block_n * (1 if ACT is None else 2), 8):
        own = _packed_rows(tile, first + thread_row(CONFIG), OP, W, ACT, CONFIG)
        groups = own // W.rows_per_scale * W.groups
        row = (weight + own * OP.row_stride, scale + groups)
        rows = rows + (row if zero is None else row + (zero + groups,),)
    pairs = block if order is None else tl.load(order + block * CONFIG.tokens + thread_row(CONFIG))
    if order is not None:
        pairs = tl.where(pairs >= 0, pairs, tl.load(order + block * CONFIG.tokens))
    x += (pairs if ACT is None else pairs // OP.k).to(tl.int64) * x_stride
    return mma_product(x, rows, False, W, CONFIG)


@triton.jit
def _finished(total, gain, scale, bias, rows, OP: tl.constexpr):
    total *= gain
    if OP.format == "w8a8" and OP.groups == 1:
        total *= tl.load(scale + rows // OP.rows_per_scale).to(tl.float32)
    return total if bias is None else total + tl.load(bias + rows).to(tl.float32)


@triton.jit
def position(block_count, OP: tl.constexpr, CONFIG: tl.constexpr):
    """The block and the tile of columns. Neighboring blocks run together, and share their weights in L2."""
    TILES: tl.constexpr = (OP.size_n + CONFIG.block_n - 1) // CONFIG.block_n
    GROUP: tl.constexpr = 8
    first = tl.program_id(0) // (GROUP * TILES) * GROUP
    within, size = tl.program_id(0) % (GROUP * TILES), tl.minimum(block_count - first, GROUP)
    return first + within % size, within // size


@triton.jit(do_not_specialize=[*COUNTS, "block_count", "x_scale_stride", "x_scale_step"])
def gemm_kernel(
    ids, expert_map, id_count, expert_count, router_weights, x, x_stride, weight, bias, out,
    scale, zero, global_scale, x_scale, x_scale_stride, x_scale_step, order, block_experts, block_count,
    OP: tl.constexpr, W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A program multiplies `CONFIG.block_n` channels of one expert by a block of its pairs.

    Without `order`, every pair is a block of its own.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    block, tile = position(block_count, OP, CONFIG)
    lanes = tl.arange(0, CONFIG.tokens)[None, :]
    if ACT is not None:
        await_inputs(CONFIG.overlap)
    if order is None:
        expert = local_experts(ids, expert_map, block, block >= 0, id_count, expert_count).to(tl.int64)
        pairs = tl.where(lanes == 0, block, -1).to(tl.int64)
    else:
        expert = tl.load(block_experts + block).to(tl.int64)
        pairs = tl.load(order + block * CONFIG.tokens + lanes, expert >= 0, other=-1).to(tl.int64)
    weight += expert * OP.expert_stride
    if ACT is None:
        if CONFIG.prefetch > 0:
            if expert >= 0:
                prefetch_rows(weight, tile * CONFIG.block_n, OP.size_n, OP.row_stride, CONFIG)
        await_inputs(CONFIG.overlap)
    if expert < 0:
        return

    if scale is not None:
        scale += expert * OP.scale_count
    if zero is not None:
        zero += expert * OP.scale_count
    if bias is not None:
        bias += expert * OP.rows
    if global_scale is not None:
        global_scale += expert * OP.rows
    live, sources = pairs >= 0, pairs if ACT is None else pairs // OP.k
    wanted = tile * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[:, None]
    rows = tl.minimum(wanted, OP.size_n - 1).to(OP.index_type) * OP.row_step
    gain = 1.0
    if OP.weighs and ACT is not None:
        gain = tl.load(router_weights + pairs, live, other=0.0).to(tl.float32)
    if x_scale is not None and OP.groups == 1:
        gain *= tl.load(x_scale + sources * x_scale_stride, live, other=0.0).to(tl.float32)
    if W is None:
        total = tl.zeros((wanted.shape[0], lanes.shape[1]), tl.float32)
        up, up_rows = tl.zeros_like(total), rows + OP.up_offset
        first = tile * CONFIG.block_n * OP.row_step
        # Without a count, only the MMA's operands are pipelined. A wide tile's scales would be many copies.
        STAGES: tl.constexpr = None if OP.lean_scales and CONFIG.tokens >= 64 else CONFIG.stages
        for step in tl.range(0, (OP.size_k + CONFIG.block_k - 1) // CONFIG.block_k, num_stages=STAGES):
            offs_k = step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)[:, None]
            inside = live if OP.size_k % CONFIG.block_k == 0 else live & (offs_k < OP.size_k)
            values, factor = tl.load(x + sources * x_stride + offs_k, inside, other=0.0), 1.0
            if x_scale is not None and OP.groups > 1:
                factor = tl.load(x_scale + sources * x_scale_stride + step * x_scale_step, live, other=0.0)
            total = _accumulate(total, values, factor, weight, scale, rows, first, step, OP, CONFIG)
            if ACT is not None:
                up = _accumulate(
                    up, values, factor, weight, scale, up_rows, first + OP.up_offset, step, OP, CONFIG
                )
        total = _finished(total, gain, scale, bias, rows, OP)
        if ACT is not None:
            up = _finished(up, gain, scale, bias, up_rows, OP)
    else:
        if ACT is not None:
            rows = _packed_rows(tile, tl.arange(0, 2 * CONFIG.block_n)[:, None], OP, W, ACT, CONFIG)
        if CONFIG.tokens == _MMA_PAIRS:
            total = _mma_sums(x, x_stride, weight, scale, zero, order, block, tile, OP, W, ACT, CONFIG)
            total = total if global_scale is None else total * tl.load(global_scale + rows)
        else:
            x += tl.reshape(sources, (CONFIG.tokens, 1)) * x_stride
            exists = tl.reshape(live, (CONFIG.tokens, 1))
            total = packed_sums(x, exists, weight, scale, zero, global_scale, rows, 0, 1, OP, W, CONFIG)
        total = _finished(total, gain, scale, bias, rows, OP)
        if ACT is not None:
            total, up = halves(total)
    if ACT is not None:
        total = gated(rounded(total, DTYPE), rounded(up, DTYPE), ACT)
    tl.store(out + pairs * OP.size_n + wanted, total.to(DTYPE), live & (wanted < OP.size_n))


@triton.jit(do_not_specialize=[*COUNTS, "token_count"])
def sum_kernel(
    ids, expert_map, id_count, expert_count, router_weights, terms, out, token_count,
    OP: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A slot without an expert was never written, and is left out."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + (0 if ROWS == 1 else tl.arange(0, ROWS)[:, None])
    block_n = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    live = tokens < token_count
    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for slot in tl.static_range(tl.constexpr(OP.k)):
        pairs = tokens * OP.k + slot
        term = tl.load(terms + pairs * OP.size_n + block_n, live & (block_n < OP.size_n), other=0.0)
        share = tl.load(router_weights + pairs, live, other=0.0).to(tl.float32) if OP.weighs else 1.0
        written = local_experts(ids, expert_map, pairs, live, id_count, expert_count) >= 0
        total += tl.where(written, term.to(tl.float32) * share, 0.0)
    tl.store(out + tokens * OP.size_n + block_n, total.to(out.dtype.element_ty), live & (block_n < OP.size_n))
