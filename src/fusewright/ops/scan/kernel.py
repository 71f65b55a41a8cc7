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


@triton.jit(do_not_specialize=["token_count"])
def step_kernel(
    q, k, v, gate_inputs, rate, dt_bias, skip, real, state, out,
    q_strides, k_strides, v_strides, gate_strides, state_strides, gate, gate_stride, norm_weight,
    token_count, history_stride, OP: tl.constexpr, NORM: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A program takes `CONFIG.block_v` of one head's values, and holds its state as `[values, keys]`.

    There is one token, unless the state is a history.
    """
    batch, head = (tl.program_id(0) // OP.heads).to(tl.int64), tl.program_id(0) % OP.heads
    keys = tl.arange(0, OP.key_span)[None, :]
    values = tl.program_id(1) * CONFIG.block_v + tl.arange(0, CONFIG.block_v)[None, :]
    has_key, has_value = keys < OP.key_dim, values < OP.value_dim
    state += batch * state_strides[0] + head * state_strides[1]
    if CONFIG.overlap and history_stride is None:
        if tl.program_id(1) == 0:
            prefetch_vector(state, OP.key_dim * OP.value_dim, 512)
    state += keys * state_strides[2] + tl.trans(values) * state_strides[3]
    await_inputs(CONFIG.overlap)

    latest = state if history_stride is None else state + (tl.load(real) - 1) * history_stride
    held = tl.load(latest, has_key & tl.trans(has_value), other=0.0).to(tl.float32)
    if history_stride is not None:
        tl.debug_barrier()  # its slot is written again
    count = 1 if history_stride is None else token_count
    for token in range(count):
        query = read_tile(q, q_strides, batch, token, head // OP.group, keys, has_key).to(tl.float32)
        key = read_tile(k, k_strides, batch, token, head // OP.group, keys, has_key).to(tl.float32)
        value = read_tile(v, v_strides, batch, token, head, values, has_value).to(tl.float32)
        if NORM is not None:
            opening = tl.load(gate + batch * gate_stride + head * OP.value_dim + values, has_value, other=0.0)
            weights = tl.load(norm_weight + values, has_value, other=0.0)
        live = batch >= 0 if real is None else tl.load(real) > 0
        log_decay, strength = gates(gate_inputs, gate_strides, rate, dt_bias, batch, token, head, live, OP)
        query, key = query * inverse_norms(query, OP) * OP.scale, key * inverse_norms(key, OP)
        held *= tl.exp(log_decay)
        write = tl.trans(value)
        if OP.delta_rule:
            write -= tl.sum(held * key, 1, keep_dims=True)
        held += write * strength * key
        own = state if history_stride is None else state + tl.cast(token, tl.int64) * history_stride
        tl.store(own, held.to(state.dtype.element_ty), has_key & tl.trans(has_value))
        result = tl.sum(held * query, 1)[None, :]
        if skip is not None:
            result += tl.load(skip + head).to(tl.float32) * value
        if NORM is not None:
            result = gated_norm(rounded(result, out.dtype.element_ty), opening, weights, NORM)
        row = ((batch * count + token) * OP.heads + head) * OP.value_dim
        tl.store(out + row + values, result.to(out.dtype.element_ty), has_value)
