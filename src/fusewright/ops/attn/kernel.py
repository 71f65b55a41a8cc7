"""Attention that reads only the live part of the cache. `spec.py` says what it computes.

A program's rows are all the query heads that share one KV head, token after token, so K and V are read
once per KV head. With few programs, the live keys are split between several, and a second kernel joins them.
Scores are kept in base 2.

With `position`, `q` is not yet rotated and the step's own key and value are not yet in the cache. The last
split then attends to them from its registers, and stores them.

With `OP.rope_dim`, the keys are the values too, and `v` holds further columns of the keys, for `q_rope`.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs
from fusewright.ops.rotary.kernel import at, cache_slot, read_heads, read_tables, rotate

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no key gives zero and not NaN


@triton.jit
def _live_range(mask_row, length, SCAN: tl.constexpr):
    """From the first to past the last key that a token may see, and how many it sees."""
    first = tl.zeros((1, SCAN), tl.int32) + length
    end, count = tl.zeros_like(first), tl.zeros_like(first)
    for start in range(0, length, SCAN):
        keys = start + tl.arange(0, SCAN)[None, :]
        seen = tl.load(mask_row + keys, keys < length, other=0) != 0
        first = tl.where(seen, tl.minimum(first, keys), first)
        end, count = tl.where(seen, keys + 1, end), count + seen
    return tl.min(first), tl.max(end), tl.sum(count)


@triton.jit
def ranges_kernel(
    mask, ranges, batch_stride, token_stride, length, SCAN: tl.constexpr, OVERLAP: tl.constexpr
):
    """For each token, its live range, and that range's end again unless it has holes."""
    token, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    await_inputs(OVERLAP)
    first, end, count = _live_range(mask + batch * batch_stride + token * token_stride, length, SCAN)
    ranges += (batch * tl.num_programs(0) + token) * 3
    tl.store(ranges, first)
    tl.store(ranges + 1, end)
    tl.store(ranges + 2, tl.where(count == end - first, end, 0))


@triton.jit
def read_rows(rows, live, HEAD_DIM: tl.constexpr, SPAN: tl.constexpr):
    cols = tl.arange(0, SPAN)[None, :]
    return tl.load(rows + cols, live & (cols < HEAD_DIM), other=0.0)


@triton.jit
def softmax_step(products, seen, best, total, OP: tl.constexpr):
    """The weights of some more keys, the factor by which earlier ones shrink, and the new maximum and sum."""
    scores = products * (OP.scale * _LOG2_E)
    if OP.softcap is not None:  # tanh(z) = 2 sigmoid(2z) - 1
        scores = (2 * tl.sigmoid(scores * (2 / (OP.softcap * _LOG2_E))) - 1) * (OP.softcap * _LOG2_E)
    if seen is not None:
        scores = tl.where(seen, scores, float("-inf"))
    if seen is None and OP.softcap is None and OP.scale > 0:  # the scale then joins the subtraction
        new_best = tl.maximum(best, tl.max(products, 1, keep_dims=True) * (OP.scale * _LOG2_E))
    else:
        new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
    weights, decay = tl.exp2(scores - new_best), tl.exp2(best - new_best)
    return weights, decay, new_best, total * decay + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def first_scores(sinks, heads, split, OP: tl.constexpr, CONFIG: tl.constexpr):
    """The maximum, sum and result before any key. The first split holds the sinks."""
    best = tl.full((tl.constexpr(CONFIG.rows), 1), _NO_SCORE, tl.float32)
    total = tl.zeros_like(best)
    if sinks is not None:
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32) * _LOG2_E, best), best)
        total = tl.where(split == 0, 1.0, total)
    return best, total, tl.zeros((tl.constexpr(CONFIG.rows), tl.constexpr(OP.v_span)), tl.float32)


@triton.jit
def store_share(state, out, log_sums, tokens, heads, live, OP: tl.constexpr):
    """The result, or with `log_sums` this split's part of it. Splits lie along the grid's last axis."""
    best, total, result = state
    cols = tl.arange(0, OP.v_span)[None, :]
    total = tl.where(total == 0, 1.0, total)
    slots = (tokens * (OP.kv_heads * OP.group) + heads) * tl.num_programs(2) + tl.program_id(2)
    tl.store(
        out + slots * OP.v_head_dim + cols,
        (result / total).to(out.dtype.element_ty),
        live & (cols < OP.v_head_dim),
    )
    if log_sums is not None:
        tl.store(log_sums + slots, best + tl.log2(total), live)


@triton.jit
def _attend(state, query, rope_query, k_rows, v_rows, inside, seen, OP: tl.constexpr):
    best, total, result = state
    key = read_rows(k_rows, inside, OP.head_dim, OP.span)
    products = tl.dot(query, tl.trans(key), input_precision="ieee")
    if rope_query is not None:
        rope_key = read_rows(v_rows, inside, OP.rope_dim, OP.rope_span)
        products = tl.dot(rope_query, tl.trans(rope_key), products, input_precision="ieee")
    weights, decay, best, total = softmax_step(products, seen, best, total, OP)
    value = read_rows(v_rows, inside, OP.v_head_dim, OP.v_span) if rope_query is None else key
    return best, total, tl.dot(weights.to(value.dtype), value, result * decay, input_precision="ieee")


@triton.jit(do_not_specialize=["token_count"])
def attention_kernel(
    q, k, v, mask, ranges, sinks, out, log_sums, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_token_stride, token_count, length, OP: tl.constexpr, CONFIG: tl.constexpr,
    new=None, new_strides=None, q_weight=None, k_weight=None, position=None,
    HEAD: tl.constexpr = None, NORM: tl.constexpr = None, q_rope=None, q_rope_strides=None,
):  # fmt: skip
    ROWS: tl.constexpr = CONFIG.rows
    V_SPAN: tl.constexpr = OP.v_span
    batch = (tl.program_id(0) // OP.kv_heads).to(tl.int64)
    kv_head = (tl.program_id(0) % OP.kv_heads).to(tl.int64)
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # late tokens have the most keys, so they start first
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < token_count * OP.group
    tokens = tl.minimum(rows // OP.group, token_count - 1)
    heads = kv_head * OP.group + rows % OP.group
    k += batch * k_strides[0] + kv_head * k_strides[1]
    v += batch * v_strides[0] + kv_head * v_strides[1]
    await_inputs(CONFIG.overlap)

    q_rows = at(q, q_strides, batch, heads, tokens.to(tl.int64))
    if position is None:
        query = read_rows(q_rows, live, OP.head_dim, OP.span)
    else:  # `new` is the key, the value, cos and sin
        queries, slot = read_heads(q_rows, live, q_weight, HEAD), tl.load(position)
        tables = read_tables(new[2] + batch * new_strides[2][0], new[3] + batch * new_strides[3][0], HEAD)
        new_heads = read_heads(at(new[0], new_strides[0], batch, kv_head, 0), True, k_weight, HEAD)
        new_value = read_rows(at(new[1], new_strides[1], batch, kv_head, 0), True, OP.v_head_dim, V_SPAN)
    rope_query = None
    if q_rope is not None:
        rope_rows = at(q_rope, q_rope_strides, batch, heads, tokens.to(tl.int64))
        rope_query = read_rows(rope_rows, live, OP.rope_dim, OP.rope_span)
    first, end = 0, length
    solid_first, solid_end = 0, length  # every row sees these keys
    if ranges is not None:
        mask_rows = mask + batch * mask_batch_stride + tokens.to(tl.int64) * mask_token_stride
        ranges += (batch * token_count + tokens) * 3
        firsts = tl.load(ranges)
        first, end = tl.min(firsts), tl.max(tl.load(ranges + 1))
        solid_first, solid_end = tl.max(firsts), tl.min(tl.load(ranges + 2))
    elif mask is not None:
        mask_rows = mask + batch * mask_batch_stride + tl.zeros((1, 1), tl.int64)
        first, end, _ = _live_range(mask_rows, length, CONFIG.scan)
    elif OP.causal:
        end, solid_end = tl.minimum(tl.max(tokens) + 1, length), tl.min(tokens) + 1
    if position is not None:
        query, slot = rotate(queries, tables, HEAD, NORM), cache_slot(slot, length)
        new_seen = True if mask is None else tl.load(mask_rows + slot) != 0
    aligned = first // 16 * 16  # so that the mask is read in whole vectors
    if log_sums is not None:
        share = tl.cdiv(tl.maximum(end - aligned, 0), splits * CONFIG.keys) * CONFIG.keys
        aligned += split * share
        end = tl.minimum(end, aligned + share)

    state = first_scores(sinks, heads, split, OP, CONFIG)
    skipped_from, skipped = 0, 0
    if not OP.one_token:  # most keys of a long prompt need no mask
        skipped_from = tl.cdiv(tl.maximum(solid_first - aligned, 0), CONFIG.keys) * CONFIG.keys
        skipped = tl.maximum(tl.minimum(solid_end, end) - aligned - skipped_from, 0)
        skipped = skipped // CONFIG.keys * CONFIG.keys
        for step in tl.range(0, skipped, CONFIG.keys, num_stages=CONFIG.stages):
            solid = (aligned + skipped_from + step + tl.arange(0, CONFIG.keys)).to(tl.int64)[:, None]
            state = _attend(
                state, query, rope_query, k + solid * k_strides[2], v + solid * v_strides[2], True, None, OP
            )
    # Given a loop that starts at a reduction's result, Triton 3.9 reads K and V element by element.
    for step in tl.range(0, end - aligned - skipped, CONFIG.keys, num_stages=CONFIG.stages):
        start = aligned + step + tl.where(step < skipped_from, 0, skipped)
        keys = tl.multiple_of(start, 16) + tl.arange(0, CONFIG.keys)
        offsets, inside = keys.to(tl.int64)[:, None], (keys[:, None] >= first) & (keys[:, None] < end)
        seen = keys[None, :] < end
        if mask is not None:
            seen = tl.load(mask_rows + keys[None, :], keys[None, :] < length, other=0) != 0
        elif OP.causal:
            seen &= keys[None, :] <= tokens
        if position is not None:
            inside, seen = inside & (offsets != slot), seen & (keys[None, :] != slot)
        state = _attend(
            state, query, rope_query, k + offsets * k_strides[2], v + offsets * v_strides[2], inside, seen, OP
        )

    best, total, result = state
    cols = tl.arange(0, V_SPAN)[None, :]
    if position is not None:
        if split == splits - 1:
            new_key = rotate(new_heads, tables, HEAD, NORM)
            if block == 0:
                tl.store(k + slot * k_strides[2] + cols, new_key)
                tl.store(v + slot * v_strides[2] + cols, new_value)
            new_product = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1, keep_dims=True)
            new_weight, new_decay, best, total = softmax_step(new_product, new_seen, best, total, OP)
            result = result * new_decay + new_weight * new_value.to(tl.float32)
    store_share((best, total, result), out, log_sums, batch * token_count + tokens, heads, live, OP)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(partials, log_sums, out, splits, OP: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, SPAN)[:, None]
    await_inputs(OVERLAP, IS_BRIEF=True)
    logs = tl.load(log_sums + row * splits + parts, parts < splits, other=float("-inf"))
    values = read_rows(
        partials + (row * splits + parts) * OP.v_head_dim, parts < splits, OP.v_head_dim, OP.v_span
    )
    weights = tl.exp2(logs - tl.max(logs))
    result = tl.sum(values * weights, 0) / tl.sum(weights)
    cols = tl.arange(0, OP.v_span)
    tl.store(out + row * OP.v_head_dim + cols, result.to(out.dtype.element_ty), cols < OP.v_head_dim)
