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
def _columns(HEAD: tl.constexpr):
    """Each result's source, that one's partner, their angle, and whether it is the pair's first."""
    cols = tl.arange(0, HEAD.span)
    RUN: tl.constexpr = HEAD.run
    own = cols
    if HEAD.pairs == "interleaved":
        is_first, partner, angle = cols % 2 == 0, cols ^ 1, cols // 2
    else:
        is_first = cols < HEAD.half
        partner = tl.where(is_first, cols + HEAD.half, cols - HEAD.half)
        partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
        angle = tl.max_contiguous(tl.multiple_of(tl.minimum(cols, partner), RUN), RUN)
        if HEAD.pairs == "unzipped":
            own = tl.where(cols < 2 * HEAD.half, 2 * angle + (cols >= HEAD.half), cols)
            partner = own ^ 1
    return own[None, :], partner[None, :], (cols if HEAD.full_tables else angle)[None, :], is_first[None, :]


@triton.jit
def read_tables(cos, sin, HEAD: tl.constexpr):
    angle, turns = _columns(HEAD)[2], tl.arange(0, HEAD.span)[None, :] < 2 * HEAD.half
    return tl.load(cos + angle, turns, other=1.0), tl.load(sin + angle, turns, other=0.0)


@triton.jit
def _with_partners(rows, live, HEAD: tl.constexpr):
    own, partner, _, _ = _columns(HEAD)
    cols = tl.arange(0, HEAD.span)[None, :]
    values = tl.load(rows + own, live & (cols < HEAD.dim), other=0.0)
    return values, tl.load(rows + partner, live & (cols < 2 * HEAD.half), other=0.0)


@triton.jit
def read_heads(rows, live, weight, HEAD: tl.constexpr, alike=0):
    """Apart from `rotate`, so that a caller can start all its loads before it waits for one.

    `alike` may be a zero for each row. A load that it is added to gets the rows' layout, in which a warp
    holds whole heads. That saves barriers, and takes registers.
    """
    values = _with_partners(rows, live, HEAD)
    return values, values if weight is None else _with_partners(weight + alike, True, HEAD)


@triton.jit
def rotate(heads, tables, HEAD: tl.constexpr, NORM: tl.constexpr):
    values, gains = heads
    DTYPE: tl.constexpr = values[0].dtype
    own, partner = values[0].to(tl.float32), values[1].to(tl.float32)
    if NORM is not None:
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / HEAD.dim + NORM.eps)
        own, partner = own * inverse_rms, partner * inverse_rms
        if NORM.has_weight:
            own, partner = weighted(own, gains[0], NORM), weighted(partner, gains[1], NORM)
        own, partner = rounded(own, DTYPE), rounded(partner, DTYPE)
    return (own * tables[0] + tl.where(_columns(HEAD)[3], -partner, partner) * tables[1]).to(DTYPE)


@triton.jit
def cache_slot(position, length):
    slot = tl.where(position < 0, position + length, position).to(tl.int64)
    tl.device_assert((slot >= 0) & (slot < length), "a position lies outside the KV cache")
    return tl.minimum(tl.maximum(slot, 0), length - 1)


@triton.jit
def for_cache(x, scales, heads, cache):
    """A NaN stays a NaN."""
    if scales is not None:
        LIMIT: tl.constexpr = 448.0 if cache.dtype.element_ty == tl.float8e4nv else 240.0
        x = tl.clamp(
            x.to(tl.float32) / tl.load(scales + heads), -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL
        )
    return x.to(cache.dtype.element_ty)


@triton.jit(do_not_specialize=["token_count", "length", "position_step"])
def rope_kernel(
    q, k, v, q_out, k_out, v_out, cos, sin,
    q_strides, k_strides, v_strides, q_out_strides, k_out_strides, v_out_strides, cos_strides, sin_strides,
    q_weight, k_weight, k_scale, v_scale, positions, position_step, token_count, length,
    OP: tl.constexpr, HEAD: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(0).to(tl.int64) // token_count
    token = tl.program_id(0).to(tl.int64) % token_count
    heads = tl.program_id(1).to(tl.int64) * OP.block + tl.arange(0, OP.block)[:, None]
    Q_PROGRAMS: tl.constexpr = (OP.q_heads + OP.block - 1) // OP.block
    await_inputs(OP.overlap)
    tables = read_tables(at(cos, cos_strides, batch, 0, token), at(sin, sin_strides, batch, 0, token), HEAD)
    cols = tl.arange(0, HEAD.span)[None, :]
    if tl.program_id(1) < Q_PROGRAMS:
        q_live = heads < OP.q_heads
        queries = read_heads(at(q, q_strides, batch, heads, token), q_live, q_weight, HEAD)
        rotated = rotate(queries, tables, HEAD, NORM)
        tl.store(at(q_out, q_out_strides, batch, heads, token) + cols, rotated, q_live & (cols < HEAD.dim))
    else:
        k_heads = heads - Q_PROGRAMS * OP.block
        live, slot = (k_heads < OP.k_heads) & (cols < HEAD.dim), token
        keys = read_heads(at(k, k_strides, batch, k_heads, token), k_heads < OP.k_heads, k_weight, HEAD)
        if positions is not None:
            values = tl.load(at(v, v_strides, batch, k_heads, token) + cols, live)
            values = for_cache(values, v_scale, tl.minimum(k_heads, OP.k_heads - 1), v_out)
            slot = cache_slot(tl.load(positions + token * position_step), length)
            tl.store(at(v_out, v_out_strides, batch, k_heads, slot) + cols, values, live)
        new_keys = for_cache(
            rotate(keys, tables, HEAD, NORM), k_scale, tl.minimum(k_heads, OP.k_heads - 1), k_out
        )
        tl.store(at(k_out, k_out_strides, batch, k_heads, slot) + cols, new_keys, live)
