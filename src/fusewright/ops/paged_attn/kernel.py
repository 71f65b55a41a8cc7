"""Attention over a paged cache. `spec.py` says what it computes.

As in `attention.py`, a program's rows are the query heads of one KV head, token after token. Sequence `s`
owns the blocks from `cu_seqlens_q[s] * group // rows + s` on, so the grid depends on shapes alone.
The padding after the last sequence is one more sequence, with no keys.
"""

import triton
import triton.language as tl

from fusewright.ops.attn.kernel import first_scores, read_rows, softmax_step, store_share
from fusewright.ops.kernel import await_inputs
from fusewright.ops.rotary.kernel import at

_SEARCHED = tl.constexpr(256)


@triton.jit
def _sequence_of(block, cu_seqlens_q, sequences, OP: tl.constexpr, CONFIG: tl.constexpr):
    begun = tl.zeros((_SEARCHED,), tl.int32)
    for step in range(0, sequences + 1, _SEARCHED):
        own = step + tl.arange(0, _SEARCHED)
        starts = tl.load(cu_seqlens_q + own, own <= sequences, other=0)
        begun += ((own <= sequences) & (starts * OP.group // CONFIG.rows + own <= block)).to(tl.int32)
    return tl.sum(begun) - 1


@triton.jit
def _attend(
    state, query, places, k, v, k_stride, v_stride, pages, first, end,
    OP: tl.constexpr, CONFIG: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Adds the keys from `first` to `end`. `places` holds each row's own key."""
    best, total, result = state
    for step in tl.range(0, end - first, CONFIG.keys, num_stages=CONFIG.stages):
        keys = first + step + tl.arange(0, CONFIG.keys)
        slots = keys.to(tl.int64)
        if CONFIG.in_one_page:
            page = tl.load(pages + (first + step) // PAGE).to(tl.int64)
            slots = page * PAGE + (first + step) % PAGE + tl.arange(0, CONFIG.keys)
        elif pages is not None:
            slots = tl.load(pages + keys // PAGE, keys < end, other=0).to(tl.int64) * PAGE + keys % PAGE
        seen = (keys[None, :] < end) & (keys[None, :] <= places)
        if WINDOW is not None:
            seen &= keys[None, :] > places - WINDOW
        key = read_rows(k + slots[:, None] * k_stride, keys[:, None] < end, OP.head_dim, OP.span)
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
        weights, decay, best, total = softmax_step(products, seen, best, total, OP)
        value = read_rows(v + slots[:, None] * v_stride, keys[:, None] < end, OP.v_head_dim, OP.v_span)
        result = tl.dot(weights.to(value.dtype), value, result * decay, input_precision="ieee")
    return best, total, result


@triton.jit(do_not_specialize=["token_count", "sequences", "pages_stride"])
def paged_kernel(
    q, k, v, k_cache, v_cache, cu_seqlens_q, cu_seqlens_k, pages, sinks, out, log_sums,
    q_strides, k_strides, v_strides, k_cache_strides, v_cache_strides, pages_stride, token_count, sequences,
    OP: tl.constexpr, CONFIG: tl.constexpr, CACHE_CONFIG: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # late tokens have the most keys, so they start first
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    await_inputs(CONFIG.overlap)
    sequence = _sequence_of(block, cu_seqlens_q, sequences, OP, CONFIG)
    real = sequence < sequences
    start = tl.load(cu_seqlens_q + sequence).to(tl.int32)
    count = tl.load(cu_seqlens_q + sequence + 1, real, other=token_count).to(tl.int32) - start
    first_row = (block - start * OP.group // CONFIG.rows - sequence) * CONFIG.rows
    if first_row >= count * OP.group:
        return

    first_key = tl.load(cu_seqlens_k + sequence).to(tl.int32)
    cached = tl.load(cu_seqlens_k + sequence + 1, real, other=0).to(tl.int32) - first_key - count
    cached = tl.where(real, cached, 0)
    rows = first_row + tl.arange(0, CONFIG.rows)[:, None]
    live = rows < count * OP.group
    tokens = tl.minimum(rows // OP.group, count - 1)
    heads = kv_head * OP.group + rows % OP.group
    query = read_rows(
        at(q, q_strides, 0, heads, (start + tokens).to(tl.int64)), live & real, OP.head_dim, OP.span
    )
    oldest = 0 if WINDOW is None else tl.maximum(cached + first_row // OP.group - WINDOW + 1, 0)
    first, end = oldest, cached
    if log_sums is not None:
        share = tl.cdiv(tl.maximum(end - first, 0), splits * CACHE_CONFIG.keys) * CACHE_CONFIG.keys
        first += split * share
        end = tl.minimum(end, first + share)
    pages += first_key if pages_stride is None else sequence.to(tl.int64) * pages_stride

    state = _attend(
        first_scores(sinks, heads, split, OP, CONFIG), query, cached + tokens,
        k_cache + kv_head * k_cache_strides[1], v_cache + kv_head * v_cache_strides[1],
        k_cache_strides[0], v_cache_strides[0], pages, first, end, OP, CACHE_CONFIG, PAGE, WINDOW,
    )  # fmt: skip
    newest = tl.minimum((first_row + CONFIG.rows - 1) // OP.group + 1, count)
    state = _attend(
        state, query, tokens,
        at(k, k_strides, 0, kv_head, start.to(tl.int64)), at(v, v_strides, 0, kv_head, start.to(tl.int64)),
        k_strides[2], v_strides[2], None, tl.maximum(oldest - cached, 0),
        tl.where(real & (split == splits - 1), newest, 0), OP, CONFIG, PAGE, WINDOW,
    )  # fmt: skip
    store_share(state, out, log_sums, (start + tokens).to(tl.int64), heads, live, OP)
