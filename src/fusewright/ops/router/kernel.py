"""Routing, and the grouping of its result by expert. `spec.py` says what routing computes.

A pair is one slot of one token, numbered `token * k + slot`.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs

_TAKEN = tl.constexpr(-(2**31) + 1)


@triton.jit
def _finite(merit):
    return tl.clamp(tl.where(merit == merit, merit, -1e38), -1e38, 1e38)


@triton.jit
def _ordered(merit):
    """Integers in the order of the floats, since a warp finds their maximum in one instruction."""
    bits = _finite(merit).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _first_best(keys, indices):
    best = tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(keys == best, indices, 2**30), 1, keep_dims=True)


@triton.jit
def _in_best_groups(merit, experts, OP: tl.constexpr):
    groups, merit = experts // (OP.experts // OP.groups), _finite(merit)
    keys, sums = _ordered(merit), tl.zeros(merit.shape, tl.float32)
    for group in tl.static_range(tl.constexpr(OP.groups)):
        own = groups == group
        first = _first_best(tl.where(own, keys, _TAKEN), experts)
        others = tl.where(own & (experts != first), merit, float("-inf"))
        total = tl.sum(tl.where(experts == first, merit, 0.0), 1, keep_dims=True)
        sums = tl.where(own, total + tl.max(others, 1, keep_dims=True), sums)
    keys = tl.where(experts < OP.experts, _ordered(sums), _TAKEN)
    for _ in tl.static_range(tl.constexpr(OP.top_groups)):
        keys = tl.where(groups == _first_best(keys, groups), _TAKEN, keys)
    return keys == _TAKEN


@triton.jit(do_not_specialize=["token_count"])
def route_kernel(logits, bias, weights, ids, token_count, stride, OP: tl.constexpr):
    tokens = tl.program_id(0).to(tl.int64) * OP.rows + tl.arange(0, OP.rows)[:, None]
    experts = tl.arange(0, OP.span)[None, :]
    real, live = experts < OP.experts, tokens < token_count
    await_inputs(OP.overlap)
    values = tl.load(logits + tokens * stride + experts, real & live, other=0.0).to(tl.float32)
    if OP.scoring == "softmax":
        values = tl.where(real, values, float("-inf"))
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = tl.sigmoid(values)
    merit = scores if OP.top_groups < OP.groups else values
    if bias is not None:
        merit = scores + tl.load(bias + experts, real, other=0.0).to(tl.float32)
    if OP.top_groups < OP.groups:
        real &= _in_best_groups(merit, experts, OP)
    keys = tl.where(real, _ordered(merit), _TAKEN)
    slots = tl.full(keys.shape, OP.k, tl.int32)
    for slot in tl.static_range(tl.constexpr(OP.k)):
        best = experts == _first_best(keys, experts)
        keys, slots = tl.where(best, _TAKEN, keys), tl.where(best, slot, slots)
    chosen = live & (slots < OP.k)
    if OP.renormalize:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(weights + tokens * OP.k + slots, (scores * OP.scale).to(weights.dtype.element_ty), chosen)
    tl.store(ids + tokens * OP.k + slots, experts.to(tl.int64), chosen)


@triton.jit
def local_experts(ids, expert_map, pairs, inside, id_count, expert_count):
    """Each pair's index into the weights, or -1."""
    chosen = tl.load(ids + pairs, inside, other=-1)
    if expert_map is not None:
        chosen = tl.load(expert_map + chosen, (chosen >= 0) & (chosen < id_count), other=-1)
    return tl.where((chosen >= 0) & (chosen < expert_count), chosen, -1).to(tl.int32)


@triton.jit(do_not_specialize=["id_count", "expert_count", "pair_count", "block_count"])
def group_kernel(
    ids, expert_map, id_count, expert_count, order, block_experts, pair_count, block_count,
    BLOCK: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Lists each expert's pairs in `order`, in blocks padded with -1. A program serves one expert.

    An expert's first block is `pairs of earlier experts // BLOCK + expert`. That leaves room for any counts,
    so programs need not wait for each other. A block that stays empty gets the expert -1.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, SPAN)
    await_inputs(OVERLAP)
    earlier = tl.zeros((SPAN,), tl.int32)
    for start in range(0, pair_count, SPAN):
        found = local_experts(
            ids, expert_map, start + lanes, start + lanes < pair_count, id_count, expert_count
        )
        earlier += ((found >= 0) & (found < expert)).to(tl.int32)
    before = tl.sum(earlier)
    first, count = before // BLOCK + expert, 0
    for start in range(0, pair_count, SPAN):
        found = local_experts(
            ids, expert_map, start + lanes, start + lanes < pair_count, id_count, expert_count
        )
        own = (found == expert).to(tl.int32)
        tl.store(order + first * BLOCK + count + tl.cumsum(own, 0) - 1, start + lanes, own != 0)
        count += tl.sum(own)
    used = tl.cdiv(count, BLOCK)
    padding = count + tl.arange(0, BLOCK)
    tl.store(order + first * BLOCK + padding, -1, padding < used * BLOCK)
    end = tl.where(expert == expert_count - 1, block_count, (before + count) // BLOCK + expert + 1)
    for start in range(first, end, SPAN):
        blocks = start + lanes
        tl.store(block_experts + blocks, tl.where(blocks < first + used, expert, -1), blocks < end)
