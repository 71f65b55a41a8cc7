"""q/k norm, rotary embedding and the cache write. `spec.py` says what they compute.

A program takes `OP.block` heads of one token. Each tensor comes with its strides over batch, head and token.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, rounded, weighted


@triton.jit
def at(tensor, strides, batch, heads, token):
    return tensor + batch * strides[0] + heads * strides[1] + token * strides[2]


@triton.jit
def _halves(rows, live, SECOND: tl.constexpr, HEAD: tl.constexpr):
    cols = tl.arange(0, HEAD.half_span)[None, :]
    inside = live & (cols < HEAD.half)
    return tl.load(rows + cols, inside, other=0.0), tl.load(rows + SECOND + cols, inside, other=0.0)


@triton.jit
def read_tables(cos, sin, HEAD: tl.constexpr):
    SECOND: tl.constexpr = HEAD.half if HEAD.full_tables else 0
    return _halves(cos, True, SECOND, HEAD), _halves(sin, True, SECOND, HEAD)


@triton.jit
def read_heads(rows, live, weight, HEAD: tl.constexpr):
    """Apart from `rotate`, so that a caller can start all its loads before it waits for one."""
    values = _halves(rows, live, HEAD.half, HEAD)
    return values, values if weight is None else _halves(weight, True, HEAD.half, HEAD)


@triton.jit
def rotate(heads, tables, HEAD: tl.constexpr, NORM: tl.constexpr):
    values, gains = heads
    cos, sin = tables
    DTYPE: tl.constexpr = values[0].dtype
    low, high = values[0].to(tl.float32), values[1].to(tl.float32)
    if NORM is not None:
        inverse_rms = tl.rsqrt(
            tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HEAD.half) + NORM.eps
        )
        low, high = low * inverse_rms, high * inverse_rms
        if NORM.has_weight:
            low, high = weighted(low, gains[0], NORM), weighted(high, gains[1], NORM)
        low, high = rounded(low, DTYPE), rounded(high, DTYPE)
    return (low * cos[0] - high * sin[0]).to(DTYPE), (high * cos[1] + low * sin[1]).to(DTYPE)


@triton.jit
def cache_slot(position, length):
    slot = tl.where(position < 0, position + length, position).to(tl.int64)
    tl.device_assert((slot >= 0) & (slot < length), "a position lies outside the KV cache")
    return tl.minimum(tl.maximum(slot, 0), length - 1)


@triton.jit
def _write(rows, halves, live, HEAD: tl.constexpr):
    cols = tl.arange(0, HEAD.half_span)[None, :]
    tl.store(rows + cols, halves[0], live & (cols < HEAD.half))
    tl.store(rows + HEAD.half + cols, halves[1], live & (cols < HEAD.half))


@triton.jit(do_not_specialize=["token_count", "length", "position_step"])
def rope_kernel(
    q, k, v, q_out, k_out, v_out, cos, sin,
    q_strides, k_strides, v_strides, q_out_strides, k_out_strides, v_out_strides, cos_strides, sin_strides,
    q_weight, k_weight, positions, position_step, token_count, length,
    OP: tl.constexpr, HEAD: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(0).to(tl.int64) // token_count
    token = tl.program_id(0).to(tl.int64) % token_count
    heads = tl.program_id(1).to(tl.int64) * OP.block + tl.arange(0, OP.block)[:, None]
    Q_PROGRAMS: tl.constexpr = (OP.q_heads + OP.block - 1) // OP.block
    await_inputs(OP.overlap)
    tables = read_tables(at(cos, cos_strides, batch, 0, token), at(sin, sin_strides, batch, 0, token), HEAD)
    if tl.program_id(1) < Q_PROGRAMS:
        q_live = heads < OP.q_heads
        queries = read_heads(at(q, q_strides, batch, heads, token), q_live, q_weight, HEAD)
        _write(
            at(q_out, q_out_strides, batch, heads, token), rotate(queries, tables, HEAD, NORM), q_live, HEAD
        )
    else:
        k_heads = heads - Q_PROGRAMS * OP.block
        live, slot = k_heads < OP.k_heads, token
        keys = read_heads(at(k, k_strides, batch, k_heads, token), live, k_weight, HEAD)
        if positions is not None:
            values = _halves(at(v, v_strides, batch, k_heads, token), live, HEAD.half, HEAD)
            slot = cache_slot(tl.load(positions + token * position_step), length)
            _write(at(v_out, v_out_strides, batch, k_heads, slot), values, live, HEAD)
        _write(at(k_out, k_out_strides, batch, k_heads, slot), rotate(keys, tables, HEAD, NORM), live, HEAD)
