"""The projections of `moe.py` for experts with about one token each, without the matrix units.

A program's tensors are `[lanes, columns, depth]`. Its lanes are the gate and up of one pair, or all the slots
of one token, which it also sums. It quantises its own input, which costs less than a launch would.
"""

import triton
import triton.language as tl

from fusewright.ops.experts.kernel import COUNTS, depth_offset, row_offset
from fusewright.ops.kernel import await_inputs, dynamic_scale, gated, prefetch, rounded, to_codes, unrolled
from fusewright.ops.router.kernel import local_experts

# An e2m1 code's bits, placed in an fp32, are 2^-126 of its value. Lifting the input keeps products normal.
_INPUT_LIFT = tl.constexpr(2.0**64)
_SUM_LIFT = tl.constexpr(2.0**62)


@triton.jit
def _placed(codes, AT: tl.constexpr):
    """The code at bit `AT`. One product moves its sign to bit 31 and its other bits to 22 and up."""
    return ((codes * (0x10400000 >> AT)) & 0x81C00000).to(tl.float32, bitcast=True)


@triton.jit
def _two_codes(words, AT: tl.constexpr):
    """Codes 16 bits apart do not disturb each other's products."""
    codes = words & (0x000F000F << AT)
    return tl.join(_placed(codes, AT), _placed(codes, AT + 16))


@triton.jit
def _unpacked(words):
    even = tl.join(_two_codes(words, 0), _two_codes(words >> 8, 0))
    odd = tl.join(_two_codes(words, 4), _two_codes(words >> 8, 4))
    return tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1], words.shape[2] * 8))


@triton.jit
def _inside(live, step, PER_ITEM: tl.constexpr, OP: tl.constexpr, TILE: tl.constexpr):
    """A step's indices into a row whose items stand for `PER_ITEM` values each, and their mask."""
    COUNT: tl.constexpr = TILE.depth // PER_ITEM
    items = step * COUNT + tl.arange(0, COUNT)[None, None, :]
    return items, live if OP.depth % TILE.depth == 0 else live & (items < OP.depth // PER_ITEM)


@triton.jit
def _in_runs(products, RUN: tl.constexpr):
    """Sums of neighbours that one thread holds."""
    return tl.sum(
        tl.reshape(products, (products.shape[0], products.shape[1], products.shape[2] // RUN, RUN)), 3
    )


@triton.jit
def _products(values, starts, scales, live, step, OP: tl.constexpr, TILE: tl.constexpr):
    if OP.format == "mxfp4":
        words, inside = _inside(live, step, 8, OP, TILE)
        codes = tl.load(starts.to(tl.pointer_type(tl.uint32)) + words, inside, other=0)
        groups, inside = _inside(live, step, 32, OP, TILE)
        powers = (tl.load(scales + groups, inside, other=0).to(tl.uint32) << 23).to(tl.float32, bitcast=True)
        products = _in_runs(_unpacked(codes) * (values * _INPUT_LIFT), 32) * powers
    else:
        depths, inside = _inside(live, step, 1, OP, TILE)
        products = tl.load(starts + depth_offset(depths, OP), inside, other=0.0).to(tl.float32) * values
        if OP.format == "w8a8":
            products = _in_runs(products, 16)
    return products


@triton.jit
def _token_scale(x, live, OP: tl.constexpr, QUANT: tl.constexpr, TILE: tl.constexpr):
    SPAN: tl.constexpr = min(OP.depth_span, 2048)
    largest = 0.0
    for start in tl.static_range(0, tl.constexpr(OP.depth), SPAN):
        depths = start + tl.arange(0, SPAN)[None, None, :]
        largest = tl.maximum(largest, tl.abs(tl.load(x + depths, live & (depths < OP.depth), other=0.0)))
    return dynamic_scale(tl.max(tl.cast(largest, tl.float32), 2, keep_dims=True), QUANT)


@triton.jit
def _prefetch_lanes(starts, TILE: tl.constexpr):
    ROWS: tl.constexpr = starts.shape[0] * starts.shape[1]
    PIECES: tl.constexpr = max(min(TILE.warps * 32 // ROWS, 16), 1)
    pieces = tl.arange(0, PIECES)[None, :] * (TILE.prefetch // PIECES)
    prefetch(tl.reshape(starts, (ROWS, 1)) + pieces, TILE.prefetch // PIECES)


@triton.jit(do_not_specialize=[*COUNTS, "x_scale_stride"])
def vector_kernel(
    ids, expert_map, id_count, expert_count, router_weights, x, x_stride, weight, bias, out,
    scale, x_scale, x_scale_stride, QUANT: tl.constexpr, OP: tl.constexpr, GATE: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """For floats, for W8A8 without groups, and for MXFP4 whose rows are whole 32-bit words."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    LANES: tl.constexpr = OP.slot_span if GATE is None else 2
    RUN: tl.constexpr = 32 if OP.format == "mxfp4" else 16 if OP.format == "w8a8" else 1
    row, lanes = tl.program_id(1).to(tl.int64), tl.arange(0, LANES)[:, None, None]
    wanted = tl.program_id(0) * TILE.columns + tl.arange(0, TILE.columns)[None, :, None]
    rows = tl.minimum(wanted, OP.width - 1).to(tl.int64) * OP.row_step
    if GATE is None:
        pairs = row * OP.k + lanes
        sources = pairs
        experts = local_experts(ids, expert_map, pairs, lanes < OP.k, id_count, expert_count)
    else:
        await_inputs(TILE.overlap)
        pairs, sources, rows = row, row // OP.k, rows + lanes * OP.up_offset
        experts = local_experts(ids, expert_map, pairs, pairs >= 0, id_count, expert_count)
    live, experts = experts >= 0, tl.maximum(experts, 0).to(tl.int64)
    starts = weight + experts * OP.expert_stride + row_offset(rows, OP)
    if TILE.prefetch > 0:
        _prefetch_lanes(starts, TILE)
    if GATE is None:
        await_inputs(TILE.overlap)
    x += sources * x_stride
    share, shift, gain, factor = 1.0, 0.0, _SUM_LIFT if OP.format == "mxfp4" else 1.0, 1.0
    if OP.weighs:
        share = tl.load(router_weights + pairs, live, other=0.0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + experts * OP.rows + rows).to(tl.float32)
    if scale is not None:
        scale += experts * OP.scale_count + rows // OP.rows_per_scale * OP.groups
    if OP.format == "w8a8":
        gain = tl.load(scale).to(tl.float32)
        if x_scale is None:
            factor = _token_scale(x, live, OP, QUANT, TILE)
        else:
            factor = tl.load(x_scale + sources * x_scale_stride, live, other=1.0).to(tl.float32)
    total = tl.zeros((LANES, wanted.shape[1], TILE.depth // RUN), tl.float32)
    STEPS: tl.constexpr = (OP.depth + TILE.depth - 1) // TILE.depth
    for step in tl.range(0, STEPS, num_stages=TILE.stages, loop_unroll_factor=unrolled(STEPS, TILE.stages)):
        depths, inside = _inside(live, step, 1, OP, TILE)
        values = tl.load(x + depths, inside, other=0.0).to(tl.float32)
        if QUANT is not None:
            values = rounded(to_codes(values / factor, QUANT), weight.dtype.element_ty)
        total += _products(values, starts, scale, live, step, OP, TILE)

    sums = tl.sum(total, 2, keep_dims=True) * (gain * factor)
    if GATE is None:
        result = tl.sum(tl.where(live, rounded(sums + shift, DTYPE) * share, 0.0), 0, keep_dims=True)
    else:
        gate, up = tl.split(tl.permute(rounded(sums * share + shift, DTYPE), (2, 1, 0)))
        result = gated(gate, up, GATE)[:, :, None]
    tl.store(out + row * OP.width + wanted, result.to(DTYPE), wanted < OP.width)
