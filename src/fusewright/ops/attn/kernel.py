"""Attention that reads only the live part of the cache. `spec.py` says what it computes.

A program's rows are all the query heads that share one KV head, token after token, so K and V are read
once per KV head. With few programs, the live keys are split between several, and a second kernel joins them.
In decode they take blocks in turn, so each reads only its own share of the mask. Scores are kept in base 2.

With `position`, `q` is not yet rotated and the step's own key and value are not yet in the cache. The last
split then attends to them from its registers, and stores them.

With `OP.rope_dim`, the keys are the values too, and `v` holds further columns of the keys, for `q_rope`.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, prefetch_vector
from fusewright.ops.rotary.kernel import (
    at,
    cache_slot,
    for_cache,
    read_heads,
    read_tables,
    rotate,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no key gives zero and not NaN
_UNZIP = tl.constexpr(
    "{ .reg .b32 both; .reg .b16 even, odd; prmt.b32 both, $2, 0, 0x3120; mov.b32 {even, odd}, both;"
    "cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)


@triton.jit
def _live_range(
    mask_row, length, SCAN: tl.constexpr, stride=0, token_count=1, TOKENS: tl.constexpr = 1,
    split=0, splits=1, BLOCK: tl.constexpr = 1, BY_ALL: tl.constexpr = False,
):  # fmt: skip
    """From the first to past the last key that any of up to `TOKENS` tokens sees, or that all do.

    The third is that end again, unless the range has holes. Only every `splits`th block of keys counts.
    """
    first = tl.zeros((1, SCAN), tl.int32) + length
    end, count, own = tl.zeros_like(first), tl.zeros_like(first), tl.arange(0, SCAN)[None, :]
    for start in range(0, length, SCAN * splits):
        keys = start + (own if BLOCK == 1 else (own // BLOCK * splits + split) * BLOCK + own % BLOCK)
        seen = tl.load(mask_row + keys, keys < length, other=0) != 0
        for token in tl.static_range(1, TOKENS):
            also = tl.load(
                mask_row + token * stride + keys, (keys < length) & (token < token_count), other=int(BY_ALL)
            )
            seen = seen & (also != 0) if BY_ALL else seen | (also != 0)
        first = tl.where(seen, tl.minimum(first, keys), first)
        end, count = tl.where(seen, keys + 1, end), count + seen
    first, end = tl.min(first), tl.max(end)
    others = ((end - 1) // BLOCK - first // BLOCK) // splits * (splits - 1) * BLOCK
    return first, end, tl.where(tl.sum(count) == end - first - others, end, 0)


@triton.jit
def ranges_kernel(
    mask, ranges, batch_stride, token_stride, length, SCAN: tl.constexpr, OVERLAP: tl.constexpr
):
    """For each token, its live range, and that range's end again unless it has holes."""
    token, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    await_inputs(OVERLAP)
    first, end, solid_end = _live_range(mask + batch * batch_stride + token * token_stride, length, SCAN)
    ranges += (batch * tl.num_programs(0) + token) * 3
    tl.store(ranges, first)
    tl.store(ranges + 1, end)
    tl.store(ranges + 2, solid_end)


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
    added = tl.sum(weights, 1, keep_dims=True) if total.shape[1] == 1 else weights
    return weights, decay, new_best, total * decay + added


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
def prefetch_norms(q_weight, k_weight, OP: tl.constexpr, CONFIG: tl.constexpr):
    if CONFIG.overlap and q_weight is not None:
        prefetch_vector(q_weight, OP.span, 32)
        prefetch_vector(k_weight, OP.span, 32)


@triton.jit
def _add_pairs(results, decay, weights, v_rows, inside, OP: tl.constexpr):
    """Even and odd columns of FP8 values apart, since only 16 bits can be transposed as they are loaded."""
    HALF: tl.constexpr = OP.v_span // 2
    rows = tl.multiple_of(v_rows.to(tl.pointer_type(tl.uint16)), (16, 16))
    pairs = tl.load(rows + tl.arange(0, HALF)[None, :], inside, other=0)
    if OP.ptx:
        even, odd = tl.inline_asm_elementwise(_UNZIP, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        even = pairs.to(tl.uint8).to(v_rows.dtype.element_ty, bitcast=True).to(tl.float16)
        odd = (pairs >> 8).to(tl.uint8).to(v_rows.dtype.element_ty, bitcast=True).to(tl.float16)
    return tl.dot(weights, even, results[0] * decay), tl.dot(weights, odd, results[1] * decay)


@triton.jit
def _attend(state, query, rope_query, k_scale, k_rows, v_rows, inside, seen, OP: tl.constexpr):
    best, total, result = state
    key = read_rows(k_rows, inside, OP.head_dim, OP.span).to(query.dtype)
    products = tl.dot(query, tl.trans(key), input_precision="ieee")
    if k_scale is not None:
        products *= k_scale
    if rope_query is not None:
        rope_key = read_rows(v_rows, inside, OP.rope_dim, OP.rope_span)
        products = tl.dot(rope_query, tl.trans(rope_key), products, input_precision="ieee")
    weights, decay, best, total = softmax_step(products, seen, best, total, OP)
    if OP.in_pairs:
        result = _add_pairs(result, decay, weights.to(query.dtype), v_rows, inside, OP)
    else:
        value = (
            read_rows(v_rows, inside, OP.v_head_dim, OP.v_span).to(query.dtype) if rope_query is None else key
        )
        result = tl.dot(weights.to(value.dtype), value, result * decay, input_precision="ieee")
    return best, total, result


@triton.jit(do_not_specialize=["token_count"])
def attention_kernel(
    q, k, v, mask, ranges, sinks, out, log_sums, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_token_stride, token_count, length, OP: tl.constexpr, CONFIG: tl.constexpr,
    new=None, new_strides=None, q_weight=None, k_weight=None, position=None,
    HEAD: tl.constexpr = None, NORM: tl.constexpr = None, q_rope=None, q_rope_strides=None,
    k_scale=None, v_scale=None,
):  # fmt: skip
    ROWS: tl.constexpr = CONFIG.rows
    V_SPAN: tl.constexpr = OP.v_span
    IN_TURN: tl.constexpr = OP.few_tokens > 0
    blocks = tl.cdiv(token_count * OP.group, ROWS)
    sequence_heads = tl.num_programs(0) // blocks
    batch = (tl.program_id(0) % sequence_heads // OP.kv_heads).to(tl.int64)
    kv_head = (tl.program_id(0) % OP.kv_heads).to(tl.int64)
    # Late tokens have the most keys, so they start first.
    block = blocks - 1 - tl.program_id(0) // sequence_heads
    split, splits = tl.program_id(2), tl.num_programs(2)
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < token_count * OP.group
    tokens = tl.minimum(rows // OP.group, token_count - 1)
    heads = kv_head * OP.group + rows % OP.group
    k += batch * k_strides[0] + kv_head * k_strides[1]
    v += batch * v_strides[0] + kv_head * v_strides[1]
    alike, stores = 0, True
    if ROWS == 8:
        alike, stores = 0 * rows, rows == 0
    prefetch_norms(q_weight, k_weight, OP, CONFIG)
    await_inputs(CONFIG.overlap)

    key_scale = None
    if k_scale is not None:
        key_scale, value_scale = tl.load(k_scale + kv_head), tl.load(v_scale + kv_head)
    q_rows = at(q, q_strides, batch, heads, tokens.to(tl.int64))
    if position is None:
        query = read_rows(q_rows, live, OP.head_dim, OP.span)
    else:  # `new` is the key, the value, cos and sin
        queries, slot = (
            read_heads(q_rows, True if ROWS == 8 else live, q_weight, HEAD, alike),
            tl.load(position),
        )
        tables = read_tables(
            new[2] + batch * new_strides[2][0] + alike, new[3] + batch * new_strides[3][0] + alike, HEAD
        )
        new_heads = read_heads(at(new[0], new_strides[0], batch, kv_head, alike), True, k_weight, HEAD, alike)
        new_value = read_rows(at(new[1], new_strides[1], batch, kv_head, alike), True, OP.v_head_dim, V_SPAN)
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
        first, end, solid_end = _live_range(
            mask_rows, length, CONFIG.scan, mask_token_stride, token_count, OP.few_tokens,
            split, splits, CONFIG.keys,
        )  # fmt: skip
        solid_first = first
        if OP.few_tokens > 1 and CONFIG.skips_mask:
            solid_first, _, solid_end = _live_range(
                mask_rows, length, CONFIG.scan, mask_token_stride, token_count, OP.few_tokens,
                split, splits, CONFIG.keys, BY_ALL=True,
            )  # fmt: skip
        if OP.few_tokens > 1:
            mask_rows += tokens.to(tl.int64) * mask_token_stride
    elif OP.causal:
        end, solid_end = tl.minimum(tl.max(tokens) + 1, length), tl.min(tokens) + 1
    if position is not None:
        query, slot = rotate(queries, tables, HEAD, NORM), cache_slot(slot, length)
        solid_end = tl.minimum(solid_end, slot.to(tl.int32))
        new_seen = True if mask is None else tl.load(mask_rows + slot) != 0
    if k_scale is not None and query.dtype == tl.bfloat16:  # FP8 becomes fp16 in one instruction
        query = query.to(tl.float16)
    aligned = first // 16 * 16  # so that the mask is read in whole vectors
    if IN_TURN:
        aligned = split * CONFIG.keys if mask is None else first // CONFIG.keys * CONFIG.keys
        end = tl.where(first < end, end, 0)
    elif log_sums is not None:
        share = tl.cdiv(tl.maximum(end - aligned, 0), splits * CONFIG.keys) * CONFIG.keys
        aligned += split * share
        end = tl.minimum(end, aligned + share)

    state = first_scores(sinks, heads, split, OP, CONFIG)
    if OP.in_pairs:
        half = tl.zeros((ROWS, V_SPAN // 2), tl.float32)
        state = state[0], state[1], (half, half)
    skipped_from, skipped, turns = 0, 0, splits if IN_TURN else 1
    if CONFIG.skips_mask:  # most keys of a long cache need none
        skipped_from = tl.cdiv(tl.maximum(solid_first - aligned, 0), CONFIG.keys * turns) * CONFIG.keys
        skipped = tl.minimum(solid_end, end) - aligned - skipped_from * turns + CONFIG.keys * (turns - 1)
        skipped = tl.maximum(skipped, 0) // (CONFIG.keys * turns) * CONFIG.keys
        own = tl.arange(0, CONFIG.keys)
        if ROWS == 16:  # warps then divide the keys, so their sums meet only after the loop
            state = state[0], tl.where(own[None, :] == 0, state[1], 0.0), state[2]
        for step in tl.range(0, skipped, CONFIG.keys, num_stages=CONFIG.stages):
            solid, within = (aligned + (skipped_from + step) * turns).to(tl.int64), own.to(tl.int64)[:, None]
            if V_SPAN > 128:  # each way of adding spills at the other's widths
                k_rows = k + solid * k_strides[2] + within * k_strides[2]
                v_rows = v + solid * v_strides[2] + within * v_strides[2]
            else:
                k_rows, v_rows = k + (solid + within) * k_strides[2], v + (solid + within) * v_strides[2]
            state = _attend(state, query, rope_query, key_scale, k_rows, v_rows, True, None, OP)
        if ROWS == 16:
            state = state[0], tl.sum(state[1], 1, keep_dims=True), state[2]
    # Given a loop that starts at a reduction's result, Triton 3.9 reads K and V element by element.
    for step in tl.range(0, tl.cdiv(end - aligned, turns) - skipped, CONFIG.keys, num_stages=CONFIG.stages):
        start = aligned + (step + tl.where(step < skipped_from, 0, skipped)) * turns
        keys = tl.multiple_of(start, 16) + tl.arange(0, CONFIG.keys)
        inside, seen = (keys >= first) & (keys < end), keys[None, :] < end
        if mask is not None:
            seen = tl.load(mask_rows + keys[None, :], keys[None, :] < length, other=0) != 0
        elif OP.causal:
            seen &= keys[None, :] <= tokens
        if position is not None:
            inside, seen = inside & (keys != slot.to(tl.int32)), seen & (keys[None, :] != slot.to(tl.int32))
        k_rows, v_rows = (
            k + keys.to(tl.int64)[:, None] * k_strides[2],
            v + keys.to(tl.int64)[:, None] * v_strides[2],
        )
        state = _attend(state, query, rope_query, key_scale, k_rows, v_rows, inside[:, None], seen, OP)

    best, total = state[0], state[1]
    result = tl.interleave(state[2][0], state[2][1]) if OP.in_pairs else state[2]
    cols = tl.arange(0, V_SPAN)[None, :]
    if position is not None:
        if split == splits - 1:
            new_key = for_cache(rotate(new_heads, tables, HEAD, NORM), k_scale, kv_head, k)
            stored_value = for_cache(new_value, v_scale, kv_head, v)
            if block == 0:
                tl.store(k + slot * k_strides[2] + cols + alike, new_key, stores)
                tl.store(v + slot * v_strides[2] + cols + alike, stored_value, stores)
            new_product = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1, keep_dims=True)
            if k_scale is not None:
                new_product *= key_scale
            new_weight, new_decay, best, total = softmax_step(new_product, new_seen, best, total, OP)
            result = result * new_decay + new_weight * stored_value.to(tl.float32)
    if v_scale is not None:
        result *= value_scale
    if V_SPAN > 128:  # anew, since keeping them through the loops would spill
        tokens = rows // OP.group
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
