"""Sampling without a sort. `spec.py` says what it computes.

A lane is the ids that are equal modulo `OP.lanes`, so likely tokens seldom share one. The first kernel sums
up each lane. The second is one program for each row, which reads again only the lanes that can matter.

What top-p and min-p keep is all that ranks above some token. So the winner of the draw among more tokens is
the winner among those if it is one of them. If not, the draw is repeated among all that rank above it.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs

_LOG2_E = tl.constexpr(1.4426950408889634)
_INFINITY = tl.constexpr(float("inf"))
_SIGN = tl.constexpr(0x80000000)


@triton.jit
def _of_row(tensor, size):
    return tensor + tl.program_id(0).to(tl.int64) * size


@triton.jit
def _ids(lanes, exist, OP: tl.constexpr):
    return tl.where(exist, lanes, OP.vocabulary)[None, :] + tl.arange(0, OP.depth)[:, None] * OP.lanes


@triton.jit
def _scores(logits, seen, settings, ids, OP: tl.constexpr):
    """A NaN counts as infinity."""
    scores = tl.load(_of_row(logits, OP.vocabulary) + ids, ids < OP.vocabulary, other=-_INFINITY).to(
        tl.float32
    )
    if seen is not None:
        penalty = tl.load(settings)
        penalized = scores * tl.where(scores < 0, penalty, 1 / penalty)
        was_seen = tl.load(_of_row(seen, OP.vocabulary) + ids, ids < OP.vocabulary, other=0) != 0
        scores = tl.where(was_seen, penalized, scores)
    return tl.where(scores == scores, scores, _INFINITY)


@triton.jit
def _weights(scores, top, settings):
    return tl.where(scores > -_INFINITY, tl.exp2((scores - top) * (_LOG2_E / tl.load(settings + 1))), 0.0)


@triton.jit
def _drawn(weights, noise, ids, OP: tl.constexpr):
    return weights / tl.load(_of_row(noise, OP.vocabulary) + ids, ids < OP.vocabulary, other=1.0)


@triton.jit
def _first_at(best, values, ids, AXIS: tl.constexpr, OP: tl.constexpr):
    return tl.min(tl.where(values == best, ids, OP.vocabulary - 1), AXIS)


@triton.jit
def lanes_kernel(logits, noise, seen, settings, sums, winners, OP: tl.constexpr):
    """Each lane's top score and its winner. Under a draw, also its total weight and the winner's."""
    lanes = tl.program_id(1) * OP.block + tl.arange(0, OP.block)
    ids, sums = _ids(lanes, lanes < OP.lanes, OP), _of_row(sums, 3 * OP.span) + lanes
    await_inputs(OP.overlap, IS_BRIEF=True)
    values = _scores(logits, seen, settings, ids, OP)
    best = tl.max(values, 0)
    tl.store(sums, best)
    if noise is not None:
        weights = _weights(values, best[None, :], settings)
        values = _drawn(weights, noise, ids, OP)
        best = tl.max(values, 0)
        tl.store(sums + OP.span, tl.sum(weights, 0))
        tl.store(sums + 2 * OP.span, best)
    tl.store(_of_row(winners, 2 * OP.span) + lanes, _first_at(best[None, :], values, ids, 0, OP))


@triton.jit
def _list_lanes(listed, tops, floor, OP: tl.constexpr):
    """Those that reach `floor`, and how many they are."""
    reach = (tops >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(reach, 0) - 1, tl.arange(0, OP.span), reach != 0)
    tl.debug_barrier()
    return tl.sum(reach)


@triton.jit
def _listed_ids(listed, start, count, OP: tl.constexpr):
    places = start + tl.arange(0, OP.block)
    return _ids(tl.load(listed + places, places < count, other=0), places < count, OP)


@triton.jit
def _from_rank(rank):
    """The float at this place among all 2^32, from the lowest."""
    return tl.where(rank >= _SIGN, rank - _SIGN, 0xFFFFFFFF - rank).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _kth_top(tops, top_k):
    """Rounded down, and at least the lowest finite float."""
    rank = tl.full((), 0x00800000, tl.int64)
    for bit in range(20):
        tried = rank + (tl.full((), _SIGN, tl.int64) >> bit)
        reached = tl.sum((tops >= _from_rank(tried)).to(tl.int32))
        rank = tl.where((tried <= 0xFFFFFFFF) & (reached >= top_k), tried, rank)
    return _from_rank(rank)


@triton.jit
def _raised(floor, top_k, logits, seen, settings, listed, count, OP: tl.constexpr):
    """Until no score lies between it and the kth largest."""
    above = top_k + 1
    while above > top_k:
        above, lowest = tl.zeros_like(top_k), tl.full((), _INFINITY, tl.float32)
        for start in range(0, count, OP.block):
            scores = _scores(logits, seen, settings, _listed_ids(listed, start, count, OP), OP)
            above += tl.sum((scores > floor).to(tl.int32))
            lowest = tl.minimum(lowest, tl.min(tl.where(scores > floor, scores, _INFINITY)))
        floor = tl.where(above >= top_k, lowest, floor)
    return floor


@triton.jit
def _draw(top, floor, after, logits, noise, seen, settings, listed, count, OP: tl.constexpr):
    """The winner and the total weight of those above `floor`, and of those at it that follow id `after`."""
    best = tl.zeros((tl.constexpr(OP.depth), tl.constexpr(OP.block)), tl.float32)
    total, winners = tl.zeros_like(best), tl.zeros(best.shape, tl.int32)
    for start in range(0, count, OP.block):
        ids = _listed_ids(listed, start, count, OP)
        scores = _scores(logits, seen, settings, ids, OP)
        takes_part = (scores > floor) | ((scores == floor) & (ids > after))
        weights = tl.where(takes_part, _weights(scores, top, settings), 0.0)
        drawn = _drawn(weights, noise, ids, OP)
        best, winners, total = tl.maximum(best, drawn), tl.where(drawn > best, ids, winners), total + weights
    return _first_at(tl.max(best), best, winners, None, OP), tl.sum(total)


@triton.jit
def sample_kernel(logits, noise, seen, settings, sums, winners, out, OP: tl.constexpr):
    """The second half of a row of `winners` is scratch."""
    lanes = tl.arange(0, OP.span)
    sums, listed = _of_row(sums, 3 * OP.span) + lanes, _of_row(winners, 2 * OP.span) + OP.span
    await_inputs(OP.overlap)
    tops, ids = tl.load(sums), tl.load(listed - OP.span + lanes)
    top = tl.max(tops)
    if noise is None:
        token = _first_at(top, tops, ids, None, OP)
    else:
        tl.device_assert(tl.abs(top) < _INFINITY, "the logits hold NaN or infinity, or rule out every token")
        top_k, top_p, min_p = tl.load(settings + 2).to(tl.int32), tl.load(settings + 3), tl.load(settings + 4)
        if top_k > 0:
            floor = _kth_top(tops, top_k)
            count = _list_lanes(listed, tops, floor, OP)
            floor = _raised(floor, top_k, logits, seen, settings, listed, count, OP)
            token, total = _draw(top, floor, -1, logits, noise, seen, settings, listed, count, OP)
        else:
            shares, count = _weights(tops, top, settings), tl.zeros_like(top_k)
            drawn = tl.load(sums + 2 * OP.span) * shares
            token, total = (
                _first_at(tl.max(drawn), drawn, ids, None, OP),
                tl.sum(tl.load(sums + OP.span) * shares),
            )
        in_doubt = (top_p < 1) | (min_p > 0)
        while in_doubt:
            score = _scores(logits, seen, settings, token, OP)
            if top_k == 0:
                count = _list_lanes(listed, tops, score, OP)
            better, above = _draw(top, score, token, logits, noise, seen, settings, listed, count, OP)
            in_doubt = (above > 0) & ((above >= top_p * total) | (_weights(score, top, settings) < min_p))
            token = tl.where(in_doubt, better, token)
    tl.store(out + tl.program_id(0), token.to(tl.int64))
