"""The scan token by token, and what the chunked kernels share with it. `spec.py` says what they compute."""

import triton
import triton.language as tl

from fusewright.ops.gated_norm.kernel import gated_norm
from fusewright.ops.kernel import await_inputs, prefetch_vector, rounded
from fusewright.ops.scan.spec import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _softplus(x):
    """`log(1 + small)` alone would lose the digits of a slow decay."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.06, series, tl.log(1 + small))


@triton.jit
def gates(tensors, strides, rate, dt_bias, batch, tokens, head, live, OP: tl.constexpr):
    """The log of each token's decay and the strength of its write. Both are zero unless `live`."""
    own = batch * strides[0][0] + tokens * strides[0][1] + head * strides[0][2]
    step = tl.load(tensors[0] + own, live, other=0.0).to(tl.float32)
    if dt_bias is not None:
        step += tl.load(dt_bias + head).to(tl.float32)
    if OP.softplus:
        step = _softplus(step)
    if OP.step_min is not None:
        step = tl.maximum(step, OP.step_min)
    if OP.step_max is not None:
        step = tl.minimum(step, OP.step_max)
    log_decay, strength = step, step
    if rate is not None:
        stored = tl.load(rate + head).to(tl.float32)
        log_decay *= -tl.exp(stored) if OP.log_rate else stored
    if OP.delta_rule:
        own = batch * strides[1][0] + tokens * strides[1][1] + head * strides[1][2]
        strength = tl.load(tensors[1] + own, live, other=0.0).to(tl.float32)
        if OP.beta_logits:
            strength = tl.sigmoid(strength)
    return tl.where(live, log_decay, 0.0), tl.where(live, strength, 0.0)


@triton.jit
def read_tile(tensor, strides, batch, tokens, head, cols, live):
    return tl.load(
        tensor + batch * strides[0] + tokens * strides[1] + head * strides[2] + cols, live, other=0.0
    )


@triton.jit
def inverse_norms(rows, OP: tl.constexpr):
    rows = rows.to(tl.float32)
    norms = tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + _L2_EPS)
    return norms if OP.l2_norm else tl.full(norms.shape, 1.0, tl.float32)


@triton.jit
def _place(OP: tl.constexpr, CONFIG: tl.constexpr):
    """A program takes `CONFIG.block_v` of one head's values, and holds its state as `[values, keys]`."""
    batch, head = (tl.program_id(0) // OP.heads).to(tl.int64), tl.program_id(0) % OP.heads
    values = tl.program_id(1) * CONFIG.block_v + tl.arange(0, CONFIG.block_v)[None, :]
    return batch, head, tl.arange(0, OP.key_span)[None, :], values


@triton.jit
def _read_token(tensors, strides, token, exists, OP: tl.constexpr, CONFIG: tl.constexpr):
    """Its query, key and value."""
    batch, head, keys, values = _place(OP, CONFIG)
    has_key, has_value = exists & (keys < OP.key_dim), exists & (values < OP.value_dim)
    return (
        read_tile(tensors[0], strides[0], batch, token, head // OP.group, keys, has_key),
        read_tile(tensors[1], strides[1], batch, token, head // OP.group, keys, has_key),
        read_tile(tensors[2], strides[2], batch, token, head, values, has_value),
    )


@triton.jit
def _advance(held, token, factors, skip, state, OP: tl.constexpr, CONFIG: tl.constexpr):
    """The next state, which it stores, and the token's result. `factors` are its gates and inverse norms."""
    _, head, keys, values = _place(OP, CONFIG)
    log_decay, strength, q_norm, k_norm = factors
    query, key = token[0].to(tl.float32) * q_norm * OP.scale, token[1].to(tl.float32) * k_norm
    value = token[2].to(tl.float32)
    held *= tl.exp(log_decay)
    write = tl.trans(value)
    if OP.delta_rule:
        write -= tl.sum(held * key, 1, keep_dims=True)
    held += write * strength * key
    tl.store(state, held.to(state.dtype.element_ty), (keys < OP.key_dim) & tl.trans(values < OP.value_dim))
    result = tl.sum(held * query, 1)[None, :]
    return held, result if skip is None else result + tl.load(skip + head).to(tl.float32) * value


@triton.jit
def step_kernel(
    tensors, gate_inputs, rate, dt_bias, skip, real, state, out, strides, gate_strides, state_strides,
    gate, gate_stride, norm_weight, OP: tl.constexpr, NORM: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """One token of each sequence. `tensors` are q, k and v."""
    batch, head, keys, values = _place(OP, CONFIG)
    has_value = values < OP.value_dim
    state += batch * state_strides[0] + head * state_strides[1]
    if CONFIG.overlap:
        if tl.program_id(1) == 0:
            prefetch_vector(state, OP.key_dim * OP.value_dim, 512)
    state += keys * state_strides[2] + tl.trans(values) * state_strides[3]
    await_inputs(CONFIG.overlap)

    held = tl.load(state, (keys < OP.key_dim) & tl.trans(has_value), other=0.0).to(tl.float32)
    token = _read_token(tensors, strides, 0, True, OP, CONFIG)
    if NORM is not None:
        opening = tl.load(gate + batch * gate_stride + head * OP.value_dim + values, has_value, other=0.0)
        weights = tl.load(norm_weight + values, has_value, other=0.0)
    live = batch >= 0 if real is None else tl.load(real) > 0
    log_decay, strength = gates(gate_inputs, gate_strides, rate, dt_bias, batch, 0, head, live, OP)
    factors = (log_decay, strength, inverse_norms(token[0], OP), inverse_norms(token[1], OP))
    _, result = _advance(held, token, factors, skip, state, OP, CONFIG)
    if NORM is not None:
        result = gated_norm(rounded(result, out.dtype.element_ty), opening, weights, NORM)
    row = (batch * OP.heads + head) * OP.value_dim
    tl.store(out + row + values, result.to(out.dtype.element_ty), has_value)


@triton.jit(do_not_specialize=["token_count"])
def history_kernel(
    tensors, gate_inputs, rate, dt_bias, skip, real, state, out, strides, gate_strides, state_strides,
    token_count, TOKENS: tl.constexpr, OP: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """Up to `TOKENS`. What does not depend on the state is read before the token that needs it."""
    batch, head, keys, values = _place(OP, CONFIG)
    tokens, has_value = tl.arange(0, TOKENS)[:, None], values < OP.value_dim
    state += batch * state_strides[1] + head * state_strides[2]
    state += keys * state_strides[3] + tl.trans(values) * state_strides[4]
    await_inputs(CONFIG.overlap)

    latest, exist = state + (tl.load(real) - 1) * state_strides[0], tokens < token_count
    held = tl.load(latest, (keys < OP.key_dim) & tl.trans(has_value), other=0.0).to(tl.float32)
    every = _read_token(tensors, strides, tokens, exist, OP, CONFIG)
    coming = _read_token(tensors, strides, 0, True, OP, CONFIG)
    log_decays, strengths = gates(gate_inputs, gate_strides, rate, dt_bias, batch, tokens, head, exist, OP)
    by_token = (log_decays, strengths, inverse_norms(every[0], OP), inverse_norms(every[1], OP))
    tl.debug_barrier()  # the latest slot is written again
    for index in range(token_count):
        token, coming = coming, _read_token(tensors, strides, index + 1, index + 1 < token_count, OP, CONFIG)
        factors = ()
        for own in tl.static_range(4):
            factors = factors + (tl.sum(tl.where(tokens == index, by_token[own], 0.0)),)
        slot = state + tl.cast(index, tl.int64) * state_strides[0]
        held, result = _advance(held, token, factors, skip, slot, OP, CONFIG)
        row = ((batch * token_count + index) * OP.heads + head) * OP.value_dim
        tl.store(out + row + values, result.to(out.dtype.element_ty), has_value)
