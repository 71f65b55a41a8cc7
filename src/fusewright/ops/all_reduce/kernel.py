"""An all-reduce over peer memory, in front of the row kernel's norm.

A program takes one row at a time, and deals only with the program of the same number on each other rank.
On every rank it owns a counter and three buffers, each of `slab` bytes: two for its shares and one for sums.

One shot: write my share, pass a barrier, add up everyone's. Two shots: add up only my piece of the row,
write that to everyone, pass a second barrier, read the whole. Sums run in rank order, for the same bits.

No barrier ends a row. Shares take turns between their two buffers, and a peer that has reached the last
barrier has finished reading the one that is written next. All state is on the device, so a replay is a call.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import rounded
from fusewright.ops.row.kernel import finish_resident, read_weight, store_row

COUNTER_BYTES = tl.constexpr(128)  # a cache line to itself
FAILED = tl.constexpr(-1)  # as an epoch


@triton.jit
def _at(address, like):
    return tl.multiple_of(address.to(like.dtype), 16)


@triton.jit
def _share_offset(epoch, slab):
    return COUNTER_BYTES + (epoch & 1) * slab


@triton.jit
def _barrier(counters, own_counter, epoch, patience, PEERS: tl.constexpr):
    """The next epoch, or `FAILED` after `patience` polls. Once failed, a program neither signals nor writes,
    so a peer that comes late reads nothing stale, and fails in turn.

    One counter will do: a peer's signal for the next epoch proves that everyone has reached this one.
    """
    if epoch != FAILED:
        epoch += 1
        tl.debug_barrier()
        tl.atomic_add(counters, 1, tl.arange(0, PEERS.lanes) < PEERS.ranks, sem="release", scope="sys")
        arrived = tl.atomic_add(own_counter, 0, sem="acquire", scope="sys")
        polls = tl.zeros((), tl.int64)
        while (arrived < epoch * PEERS.ranks) & (polls < patience):
            arrived = tl.atomic_add(own_counter, 0, sem="acquire", scope="sys")
            polls += 1
        tl.debug_barrier()
        epoch = tl.where(arrived < epoch * PEERS.ranks, FAILED, epoch)
    return epoch


@triton.jit
def _sum_of_shares(homes, offset, cols, mask, like, PEERS: tl.constexpr):
    RANKS: tl.constexpr = PEERS.ranks
    total = tl.load(_at(homes[0] + offset, like) + cols, mask, other=0.0).to(tl.float32)
    for peer in tl.static_range(1, RANKS):
        total += tl.load(_at(homes[peer] + offset, like) + cols, mask, other=0.0).to(tl.float32)
    return total.to(like.dtype.element_ty)


@triton.jit
def _read(pointer, start, cols, WIDTH: tl.constexpr):
    if pointer is None:
        value = cols
    else:
        value = tl.load(pointer + start + cols, cols < WIDTH, other=0.0)
    return value


@triton.jit(do_not_specialize=["row_count", "rank", "patience"])
def all_reduce_kernel(
    x, second, bias, other, weight, static_scale, zero_point, out, residual, padded, codes, scales, total,
    addresses, epochs, rank, patience: tl.int64, slab, row_count, hidden_width,
    x_stride, second_stride, other_stride,
    OP: tl.constexpr, NORM: tl.constexpr, QUANT: tl.constexpr, CONFIG: tl.constexpr, PEERS: tl.constexpr,
):  # fmt: skip
    """`addresses` holds each rank's workspace, and then the host's flag for a late peer."""
    CHUNKS: tl.constexpr = CONFIG.chunks
    RANKS: tl.constexpr = PEERS.ranks
    DTYPE: tl.constexpr = x.dtype.element_ty
    program = tl.program_id(0)
    start = program * (COUNTER_BYTES + 3 * slab)
    sum_offset = COUNTER_BYTES + 2 * slab
    home = tl.load(addresses + rank) + start
    homes = ()
    for peer in tl.static_range(RANKS):
        homes = homes + (tl.load(addresses + peer) + start,)
    counters = (tl.load(addresses + tl.arange(0, PEERS.lanes) % RANKS) + start).to(epochs.dtype)
    lanes = tl.arange(0, CONFIG.chunk)[None, :]
    width = OP.width if hidden_width is None else hidden_width
    scale = 1.0

    if CONFIG.overlap:
        tl.extra.cuda.gdc_wait()
    epoch = tl.load(epochs + program)
    if static_scale is not None:
        scale = tl.load(static_scale).to(tl.float32)
    shift = None if zero_point is None else tl.load(zero_point).to(tl.float32)

    row = program.to(tl.int64)
    while row < row_count:
        rows = row + tl.zeros((1, 1), tl.int64)
        offset = _share_offset(epoch, slab)
        shares, others, biases, gains = (), (), (), ()  # read now, so that the barrier hides their latency
        for i in tl.static_range(CHUNKS):
            cols = i * CONFIG.chunk + lanes
            share = _read(x, row * x_stride, cols, OP.width)
            if second is not None:
                share = share.to(tl.float32) + _read(second, row * second_stride, cols, OP.width)
            shares = shares + (share.to(DTYPE),)
            others = others + (_read(other, row * other_stride, cols, OP.width),)
            biases = biases + (_read(bias, 0, cols, OP.width),)
            gains = gains + (read_weight(weight, cols, OP),)
        for i in tl.static_range(CHUNKS):  # a load cannot start before an earlier store that it may overlap
            cols = i * CONFIG.chunk + lanes
            tl.store(_at(home + offset, x) + cols, shares[i], (cols < OP.width) & (epoch != FAILED))
        epoch = _barrier(counters, home.to(epochs.dtype), epoch, patience, PEERS)
        if CONFIG.overlap:  # not sooner: on a shared GPU, the next kernel could take the room of a peer
            tl.extra.cuda.gdc_launch_dependents()

        if PEERS.piece:
            within = tl.arange(0, PEERS.piece_lanes)
            piece = rank * PEERS.piece + within
            mine = (within < PEERS.piece) & (piece < OP.width) & (epoch != FAILED)
            partial = _sum_of_shares(homes, offset, piece, mine, x, PEERS)
            for peer in tl.static_range(RANKS):
                tl.store(_at(homes[peer] + sum_offset, x) + piece, partial, mine)
            epoch = _barrier(counters, home.to(epochs.dtype), epoch, patience, PEERS)

        values = ()
        for i in tl.static_range(CHUNKS):
            cols = i * CONFIG.chunk + lanes
            readable = (cols < OP.width) & (epoch != FAILED)
            if PEERS.piece:
                summed = tl.load(_at(home + sum_offset, x) + cols, readable, other=0.0)
            else:
                summed = _sum_of_shares(homes, offset, cols, readable, x, PEERS)
            value = tl.where(epoch == FAILED, float("nan"), summed.to(tl.float32))
            store_row(total, value, rows, cols, rows < row_count, OP.width)
            if bias is not None:
                value = rounded(value + biases[i].to(tl.float32), DTYPE)
            if other is not None:
                value = rounded(value + others[i].to(tl.float32), NORM.sum_rounding)
            values = values + (value,)
        if NORM is not None:
            finish_resident(
                values, gains, scale, shift, 0, rows, row_count, width, out, residual, padded, codes, scales,
                OP, NORM, QUANT, CONFIG,
            )  # fmt: skip
        row += tl.num_programs(0)

    tl.store(epochs + program, epoch)
    tl.store(tl.load(addresses + RANKS).to(epochs.dtype), 1, epoch == FAILED)
