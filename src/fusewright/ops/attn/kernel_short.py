"""RoPE, the cache write and attention for a cache so short that latency decides. See `kernel.py`.

Each split reads one block of keys whatever the mask says, so no load waits for another. One more split takes
the step's own key and value.
"""

import triton
import triton.language as tl

from fusewright.ops.attn.kernel import first_scores, prefetch_norms, softmax_step, store_share
from fusewright.ops.kernel import await_inputs
from fusewright.ops.rotary.kernel import at, cache_slot, read_heads, read_tables, rotate


@triton.jit
def short_kernel(
    q, k, v, mask, sinks, out, log_sums, q_strides, k_strides, v_strides, mask_stride, length,
    OP: tl.constexpr, CONFIG: tl.constexpr, new, new_strides, q_weight, k_weight, position,
    HEAD: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    batch, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    rows, cols = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, OP.span)[None, :]
    live, heads, alike = rows < OP.group, kv_head * OP.group + rows % OP.group, 0 * rows
    keys = split * CONFIG.keys + tl.arange(0, CONFIG.keys)
    k, v = at(k, k_strides, batch, kv_head, 0), at(v, v_strides, batch, kv_head, 0)
    held = tl.minimum(keys, length - 1).to(tl.int64)[:, None]
    k_rows, v_rows = k + held * k_strides[2], v + held * v_strides[2]
    prefetch_norms(q_weight, k_weight, OP, CONFIG)
    await_inputs(CONFIG.overlap)

    queries = read_heads(at(q, q_strides, batch, heads, 0), True, q_weight, HEAD, alike)
    slot = tl.load(position)
    tables = read_tables(
        new[2] + batch * new_strides[2][0] + alike, new[3] + batch * new_strides[3][0] + alike, HEAD
    )
    best, total, _ = first_scores(sinks, heads, split, OP, CONFIG)
    if split == tl.num_programs(2) - 1:
        new_heads = read_heads(at(new[0], new_strides[0], batch, kv_head, alike), True, k_weight, HEAD, alike)
        new_value = tl.load(at(new[1], new_strides[1], batch, kv_head, alike) + cols)
        place = cache_slot(slot, length)
        new_seen = True if mask is None else tl.load(mask + batch * mask_stride + place) != 0
        new_key = rotate(new_heads, tables, HEAD, NORM)
        tl.store(k + place * k_strides[2] + cols + alike, new_key, rows == 0)
        tl.store(v + place * v_strides[2] + cols + alike, new_value, rows == 0)
        terms = rotate(queries, tables, HEAD, NORM).to(tl.float32) * new_key.to(tl.float32)
        alone = softmax_step(tl.sum(terms, 1, keep_dims=True), new_seen, best, total, OP)
        own = alone[0] * new_value.to(tl.float32)
        store_share((alone[2], alone[3], own), out, log_sums, batch, heads, live, OP)
    else:
        key, value, seen = tl.load(k_rows + cols), tl.load(v_rows + cols), keys < length
        if mask is not None:
            seen = tl.load(mask + batch * mask_stride + keys, seen, other=0) != 0
        seen &= keys != tl.where(slot < 0, slot + length, slot).to(tl.int32)
        products = tl.dot(rotate(queries, tables, HEAD, NORM), tl.trans(key))
        block = softmax_step(products, seen[None, :], best, total, OP)
        result = tl.dot(block[0].to(value.dtype), tl.where(seen[:, None], value, 0.0))
        store_share((block[2], block[3], result), out, log_sums, batch, heads, live, OP)
