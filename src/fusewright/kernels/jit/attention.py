"""Attention that reads only the live part of the cache. `definitions/attention.py` says what it computes.

A program's rows are all the query heads that share one KV head, token after token, so K and V are read
once per KV head. With few programs, the live keys are split between several, and a second kernel joins them.
Scores are kept in base 2.
"""

import triton
import triton.language as tl

from fusewright.kernels.jit.common import await_inputs

_LOG2_E = tl.constexpr(1.4426950408889634)
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row with no key gives zero and not NaN


@triton.jit
def _live_range(mask_rows, length, TILE: tl.constexpr):
    """From the first to past the last key that any of the rows may see."""
    first = tl.zeros((mask_rows.shape[0], tl.constexpr(TILE.scan)), tl.int32) + length
    end = tl.zeros_like(first)
    for start in range(0, length, TILE.scan):
        keys = start + tl.arange(0, TILE.scan)[None, :]
        seen = tl.load(mask_rows + keys, keys < length, other=0) != 0
        first = tl.where(seen, tl.minimum(first, keys), first)
        end = tl.where(seen, keys + 1, end)
    return tl.min(first), tl.max(end)


@triton.jit
def _read(rows, live, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    cols = tl.arange(0, SPAN)[None, :]
    return tl.load(rows + cols, live & (cols < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["token_count"])
def attention_kernel(
    q, k, v, mask, sinks, out, log_sums, q_strides, k_strides, v_strides,
    mask_batch_stride, mask_token_stride, token_count, length, OP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = TILE.rows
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
    await_inputs(TILE.overlap)

    query = _read(
        q + batch * q_strides[0] + heads * q_strides[1] + tokens.to(tl.int64) * q_strides[2],
        live,
        OP.width,
        OP.span,
    )
    first, end = 0, length
    if mask is not None:
        mask_tokens = tl.zeros((1, 1), tl.int64) if OP.one_token else tokens.to(tl.int64)
        mask_rows = mask + batch * mask_batch_stride + mask_tokens * mask_token_stride
        first, end = _live_range(mask_rows, length, TILE)
    elif OP.causal:
        end = tl.minimum(tl.max(tokens) + 1, length)
    aligned = first // 16 * 16  # so that the mask is read in whole vectors
    if log_sums is not None:
        share = tl.cdiv(tl.maximum(end - aligned, 0), splits * TILE.keys) * TILE.keys
        aligned += split * share
        end = tl.minimum(end, aligned + share)

    best = tl.full((ROWS, 1), _NO_SCORE, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32) * _LOG2_E, best), best)
        total = tl.where(split == 0, 1.0, total)
    result = tl.zeros((ROWS, V_SPAN), tl.float32)
    for start in tl.range(aligned, end, TILE.keys, num_stages=TILE.stages):
        keys = tl.multiple_of(start, 16) + tl.arange(0, TILE.keys)
        offsets, inside = keys.to(tl.int64)[:, None], (keys[:, None] >= first) & (keys[:, None] < end)
        key = _read(k + offsets * k_strides[2], inside, OP.width, OP.span)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (OP.scale * _LOG2_E)
        if OP.softcap is not None:  # tanh(z) = 2 sigmoid(2z) - 1
            scores = (2 * tl.sigmoid(scores * (2 / (OP.softcap * _LOG2_E))) - 1) * (OP.softcap * _LOG2_E)
        seen = keys[None, :] < end
        if mask is not None:
            seen = tl.load(mask_rows + keys[None, :], keys[None, :] < length, other=0) != 0
        elif OP.causal:
            seen = seen & (keys[None, :] <= tokens)
        scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_best), tl.exp2(best - new_best)
        value = _read(v + offsets * v_strides[2], inside, OP.v_width, V_SPAN)
        result = tl.dot(weights.to(value.dtype), value, result * decay, input_precision="ieee")
        best, total = new_best, total * decay + tl.sum(weights, 1, keep_dims=True)

    total = tl.where(total == 0, 1.0, total)
    slots = ((batch * token_count + tokens) * (OP.kv_heads * OP.group) + heads) * splits + split
    cols = tl.arange(0, V_SPAN)[None, :]
    tl.store(
        out + slots * OP.v_width + cols, (result / total).to(out.dtype.element_ty), live & (cols < OP.v_width)
    )
    if log_sums is not None:
        tl.store(log_sums + slots, best + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(partials, log_sums, out, splits, OP: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, SPAN)[:, None]
    await_inputs(OVERLAP)
    logs = tl.load(log_sums + row * splits + parts, parts < splits, other=float("-inf"))
    values = _read(partials + (row * splits + parts) * OP.v_width, parts < splits, OP.v_width, OP.v_span)
    weights = tl.exp2(logs - tl.max(logs))
    result = tl.sum(values * weights, 0) / tl.sum(weights)
    cols = tl.arange(0, OP.v_span)
    tl.store(out + row * OP.v_width + cols, result.to(out.dtype.element_ty), cols < OP.v_width)
