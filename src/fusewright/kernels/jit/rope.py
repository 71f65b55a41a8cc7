"""q/k norm, rotary embedding and the cache write. `definitions/rope.py` says what they compute.

A program takes `OP.block` heads of one token. Each tensor comes with its strides over batch, head and token.
"""

import triton
import triton.language as tl

from fusewright.kernels.jit.common import await_inputs, rounded, weighted


@triton.jit
def _at(tensor, strides, batch, heads, token):
    return tensor + batch * strides[0] + heads * strides[1] + token * strides[2]


@triton.jit
def _rotate(source, target, weight, cos, sin, cols, live, OP: tl.constexpr, NORM: tl.constexpr):
    HALF: tl.constexpr = OP.width // 2
    SECOND: tl.constexpr = HALF if OP.full_tables else 0
    inside = cols < HALF
    low = tl.load(source + cols, live & inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF + cols, live & inside, other=0.0).to(tl.float32)
    cos_low, cos_high = tl.load(cos + cols, inside), tl.load(cos + SECOND + cols, inside)
    sin_low, sin_high = tl.load(sin + cols, inside), tl.load(sin + SECOND + cols, inside)
    DTYPE: tl.constexpr = target.dtype.element_ty
    if NORM is not None:
        if NORM.has_weight:
            gain_low, gain_high = tl.load(weight + cols, inside), tl.load(weight + HALF + cols, inside)
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / OP.width + NORM.eps)
        low, high = low * inverse_rms, high * inverse_rms
        if NORM.has_weight:
            low, high = weighted(low, gain_low, NORM), weighted(high, gain_high, NORM)
        low, high = rounded(low, DTYPE), rounded(high, DTYPE)
    first = low * cos_low.to(tl.float32) - high * sin_low.to(tl.float32)
    second = high * cos_high.to(tl.float32) + low * sin_high.to(tl.float32)
    tl.store(target + cols, first.to(DTYPE), live & inside)
    tl.store(target + HALF + cols, second.to(DTYPE), live & inside)


@triton.jit(do_not_specialize=["token_count", "length", "position_step"])
def rope_kernel(
    q, k, v, q_out, k_out, v_out, cos, sin,
    q_strides, k_strides, v_strides, q_out_strides, k_out_strides, v_out_strides, cos_strides, sin_strides,
    q_weight, k_weight, positions, position_step, token_count, length, OP: tl.constexpr, NORM: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(0).to(tl.int64) // token_count
    token = tl.program_id(0).to(tl.int64) % token_count
    heads = tl.program_id(1).to(tl.int64) * OP.block + tl.arange(0, OP.block)[:, None]
    cols = tl.arange(0, OP.half_span)[None, :]
    cos, sin = _at(cos, cos_strides, batch, 0, token), _at(sin, sin_strides, batch, 0, token)
    Q_PROGRAMS: tl.constexpr = (OP.q_heads + OP.block - 1) // OP.block
    await_inputs(OP.overlap)
    if tl.program_id(1) < Q_PROGRAMS:
        source, target = (
            _at(q, q_strides, batch, heads, token),
            _at(q_out, q_out_strides, batch, heads, token),
        )
        _rotate(source, target, q_weight, cos, sin, cols, heads < OP.q_heads, OP, NORM)
    else:
        k_heads = heads - Q_PROGRAMS * OP.block
        live, slot = k_heads < OP.k_heads, token
        if positions is not None:
            row = tl.arange(0, 2 * OP.half_span)[None, :]
            values = tl.load(_at(v, v_strides, batch, k_heads, token) + row, live & (row < OP.width))
            slot = tl.load(positions + token * position_step).to(tl.int64)
            slot = tl.where(slot < 0, slot + length, slot)
            tl.device_assert((slot >= 0) & (slot < length), "a position lies outside the KV cache")
            slot = tl.minimum(tl.maximum(slot, 0), length - 1)
        source, target = (
            _at(k, k_strides, batch, k_heads, token),
            _at(k_out, k_out_strides, batch, k_heads, slot),
        )
        _rotate(source, target, k_weight, cos, sin, cols, live, OP, NORM)
        if positions is not None:
            tl.store(_at(v_out, v_out_strides, batch, k_heads, slot) + row, values, live & (row < OP.width))
