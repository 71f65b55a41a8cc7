"""The projections for experts with about one token each.

A program's tensors are `[lanes, block_n, K]`. Its lanes are the gate and up of one pair, or all the slots
of one token, which it also sums. It quantizes its own input, which costs less than a launch would.
"""

import triton
import triton.language as tl

from fusewright.ops.experts.kernel import COUNTS, k_offset, packed_sums, row_offset
from fusewright.ops.kernel import (
    await_inputs,
    dynamic_scale,
    gated,
    prefetch,
    rounded,
    run_sums,
    to_codes,
    unrolled,
)
from fusewright.ops.router.kernel import local_experts


@triton.jit
def _plain_sums(x, live, starts, factor, QUANT: tl.constexpr, OP: tl.constexpr, CONFIG: tl.constexpr):
    RUN: tl.constexpr = 16 if OP.format == "w8a8" else 1
    STEPS: tl.constexpr = (OP.size_k + CONFIG.block_k - 1) // CONFIG.block_k
    total = tl.zeros((starts.shape[0], starts.shape[1], CONFIG.block_k // RUN), tl.float32)
    for step in tl.range(
        0, STEPS, num_stages=CONFIG.stages, loop_unroll_factor=unrolled(STEPS, CONFIG.stages)
    ):
        offs_k = step * CONFIG.block_k + tl.arange(0, CONFIG.block_k)[None, None, :]
        inside = live if OP.size_k % CONFIG.block_k == 0 else live & (offs_k < OP.size_k)
        values = tl.load(x + offs_k, inside, other=0.0).to(tl.float32)
        if QUANT is not None:
            values = rounded(to_codes(values / factor, QUANT), starts.dtype.element_ty)
        products = tl.load(starts + k_offset(offs_k, OP), inside, other=0.0).to(tl.float32) * values
        total += products if RUN == 1 else run_sums(products, RUN)
    return tl.sum(total, 2, keep_dims=True)


@triton.jit
def _group_sums(
    x, x_scale, x_scale_step, live, starts, gains, QUANT: tl.constexpr, OP: tl.constexpr, CONFIG: tl.constexpr
):
    """For W8A8 with scales along K. A step holds whole groups."""
    GROUP: tl.constexpr = OP.size_k // OP.groups
    BLOCK_K: tl.constexpr = CONFIG.block_k
    STEPS: tl.constexpr = (OP.size_k + BLOCK_K - 1) // BLOCK_K
    total = tl.zeros((starts.shape[0], starts.shape[1], BLOCK_K // GROUP), tl.float32)
    for step in tl.range(
        0, STEPS, num_stages=CONFIG.stages, loop_unroll_factor=unrolled(STEPS, CONFIG.stages)
    ):
        offs_k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
        groups = tl.minimum(step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP), OP.groups - 1)[
            None, None, :
        ]
        inside = live if OP.size_k % BLOCK_K == 0 else live & (offs_k < OP.size_k)
        values = tl.load(x + offs_k, inside, other=0.0).to(tl.float32)
        values = tl.reshape(values, (values.shape[0], 1, BLOCK_K // GROUP, GROUP))
        if x_scale is None:
            factor = dynamic_scale(tl.max(tl.abs(values), 3), QUANT)
        else:
            factor = tl.load(x_scale + groups * x_scale_step, live, other=1.0).to(tl.float32)
        if QUANT is not None:
            values = rounded(to_codes(values / factor[:, :, :, None], QUANT), starts.dtype.element_ty)
        weights = tl.load(starts + k_offset(offs_k, OP), inside, other=0.0).to(tl.float32)
        sums = run_sums(weights * tl.reshape(values, (values.shape[0], 1, BLOCK_K)), GROUP)
        total += sums * (tl.load(gains + groups).to(tl.float32) * factor)
    return tl.sum(total, 2, keep_dims=True)


@triton.jit
def _token_scale(x, live, OP: tl.constexpr, QUANT: tl.constexpr, CONFIG: tl.constexpr):
    SPAN: tl.constexpr = min(OP.span_k, 2048)
    largest = 0.0
    for start in tl.static_range(0, tl.constexpr(OP.size_k), SPAN):
        offs_k = start + tl.arange(0, SPAN)[None, None, :]
        largest = tl.maximum(largest, tl.abs(tl.load(x + offs_k, live & (offs_k < OP.size_k), other=0.0)))
    return dynamic_scale(tl.max(tl.cast(largest, tl.float32), 2, keep_dims=True), QUANT)


@triton.jit
def _prefetch_lanes(starts, CONFIG: tl.constexpr):
    ROWS: tl.constexpr = starts.shape[0] * starts.shape[1]
    PIECES: tl.constexpr = max(min(CONFIG.warps * 32 // ROWS, 16), 1)
    chunks = tl.arange(0, PIECES)[None, :] * (CONFIG.prefetch // PIECES)
    prefetch(tl.reshape(starts, (ROWS, 1)) + chunks, CONFIG.prefetch // PIECES)


@triton.jit
def _by_lane(tile, LANES: tl.constexpr):
    return tl.sum(tl.reshape(tile, (LANES, tile.shape[0] // LANES, tile.shape[1], 1)), 1)


@triton.jit(do_not_specialize=[*COUNTS, "x_scale_stride", "x_scale_step"])
def gemv_kernel(
    ids, expert_map, id_count, expert_count, router_weights, x, x_stride, weight, bias, out,
    scale, zero, global_scale, x_scale, x_scale_stride, x_scale_step, QUANT: tl.constexpr, OP: tl.constexpr,
    W: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """Packed weights use the tensor cores, and a lane's warps split K."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    LANES: tl.constexpr = OP.slot_span if ACT is None else 2
    SPLITS: tl.constexpr = 1 if W is None else max(CONFIG.warps // LANES, 1)
    row, warps = tl.program_id(1).to(tl.int64), tl.arange(0, LANES * SPLITS)[:, None, None]
    lanes, splits = warps // SPLITS, warps % SPLITS
    wanted = tl.program_id(0) * CONFIG.block_n + tl.arange(0, CONFIG.block_n)[None, :, None]
    rows = tl.minimum(wanted, OP.size_n - 1).to(tl.int64) * OP.row_step
    if ACT is None:
        pairs = row * OP.k + lanes
        sources = pairs
        experts = local_experts(ids, expert_map, pairs, lanes < OP.k, id_count, expert_count)
    else:
        await_inputs(CONFIG.overlap)
        pairs, sources, rows = row, row // OP.k, rows + lanes * OP.up_offset
        experts = local_experts(ids, expert_map, pairs, pairs >= 0, id_count, expert_count)
    live, experts = experts >= 0, tl.maximum(experts, 0).to(tl.int64)
    starts = weight + experts * OP.expert_stride + row_offset(rows, OP)
    if CONFIG.prefetch > 0:
        _prefetch_lanes(starts, CONFIG)
    if ACT is None:
        await_inputs(CONFIG.overlap)
    x += sources * x_stride
    share, shift, gain, factor = 1.0, 0.0, 1.0, 1.0
    if OP.weighs:
        share = tl.load(router_weights + pairs, live, other=0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + experts * OP.rows + rows).to(tl.float32)
    if OP.format == "w8a8" and OP.groups == 1:
        gain = tl.load(scale + experts * OP.scale_count + rows // OP.rows_per_scale).to(tl.float32)
        if x_scale is None:
            factor = _token_scale(x, live, OP, QUANT, CONFIG)
        else:
            factor = tl.load(x_scale + sources * x_scale_stride, live, other=1.0).to(tl.float32)
    if W is None and OP.groups > 1:
        gains = scale + experts * OP.scale_count + rows // OP.rows_per_scale * OP.groups
        factors = None if x_scale is None else x_scale + sources * x_scale_stride
        sums = _group_sums(x, factors, x_scale_step, live, starts, gains, QUANT, OP, CONFIG)
    elif W is None:
        sums = _plain_sums(x, live, starts, factor, QUANT, OP, CONFIG) * (gain * factor)
    else:
        first = experts + 0 * lanes
        zero = None if zero is None else zero + first * OP.scale_count
        global_scale = None if global_scale is None else global_scale + first * OP.rows
        weight, scale = weight + first * OP.expert_stride, scale + first * OP.scale_count
        own = 0 if SPLITS == 1 else splits
        sums = packed_sums(
            x + 0 * lanes, live, weight, scale, zero, global_scale, rows, own, SPLITS, OP, W, CONFIG
        )
        if SPLITS > 1:
            sums, live = _by_lane(sums, LANES), _by_lane((live & (splits == 0)).to(tl.int32), LANES) > 0
            share = _by_lane(tl.where(splits == 0, share, 0.0), LANES)
            shift = _by_lane(tl.where(splits == 0, shift, 0.0), LANES)
    if ACT is None:
        result = tl.sum(tl.where(live, rounded(sums + shift, DTYPE) * share, 0.0), 0, keep_dims=True)
    else:
        gate, up = tl.split(tl.permute(rounded(sums * share + shift, DTYPE), (2, 1, 0)))
        result = gated(gate, up, ACT)[:, :, None]
    tl.store(out + row * OP.size_n + wanted, result.to(DTYPE), wanted < OP.size_n)
