"""The scan of many tokens, in chunks.

flash-linear-attention is faster only for one long prompt, and its first call tunes for over a minute.

`chunk_kernel` finds, for all chunks at once, how the tokens of each act on one another. `carry_kernel` then
takes the state through them. It holds the state transposed, so that each product's left operand is a
result that is still in registers. Products are in bf16, with each wider operand split in two.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs
from fusewright.ops.scan.kernel import gates, inverse_norms, read_tile


@triton.jit
def _parts(x, OP: tl.constexpr):
    if OP.exact:
        parts = (x.to(tl.float32),)
    elif x.dtype == tl.bfloat16:
        parts = (x,)
    else:
        high = x.to(tl.bfloat16)
        parts = (high, (x.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16))
    return parts


@triton.jit
def _dot(left, right, total):
    """Of two `_parts`. The product of both small ones is left out."""
    for i in tl.static_range(len(left)):
        for j in tl.static_range(len(right) if i == 0 else 1):
            total = tl.dot(left[i], right[j], total, input_precision="ieee")
    return total


@triton.jit
def _unit_inverse(lower, rows, cols, OP: tl.constexpr):
    """Of `I + lower`, by joining blocks of doubling size. A power series overflows where keys repeat."""
    inverse = tl.where(rows == cols, 1.0, 0.0) - tl.where(rows // 2 == cols // 2, lower, 0.0)
    zeros = tl.zeros(lower.shape, tl.float32)
    for level in range(1, OP.levels):
        corners = tl.where((rows >> level ^ cols >> level) == 1, lower, 0.0)
        known = _parts(inverse, OP)
        inverse -= _dot(_parts(_dot(known, _parts(corners, OP), zeros), OP), known, zeros)
    return inverse


@triton.jit(do_not_specialize=["token_count"])
def chunk_kernel(
    q, k, gate_inputs, rate, dt_bias, real, factors, matrices, q_strides, k_strides, gate_strides,
    token_count, OP: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    CHUNK: tl.constexpr = 2**OP.levels
    chunks = tl.cdiv(token_count, CHUNK)
    sequence, own = tl.program_id(0) // chunks, tl.program_id(0).to(tl.int64)
    batch, head = (sequence // OP.heads).to(tl.int64), sequence % OP.heads
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    tokens, keys = own % chunks * CHUNK + rows, tl.arange(0, OP.key_span)[None, :]
    inside = (tokens < token_count) & (keys < OP.key_dim)
    await_inputs(CONFIG.overlap)
    live = tokens < (token_count if real is None else tl.minimum(tl.load(real), token_count))
    log_decay, strength = gates(gate_inputs, gate_strides, rate, dt_bias, batch, tokens, head, live, OP)
    query = read_tile(q, q_strides, batch, tokens, head // OP.group, keys, inside)
    key = read_tile(k, k_strides, batch, tokens, head // OP.group, keys, inside)
    q_norms, k_norms = inverse_norms(query, OP) * OP.scale, inverse_norms(key, OP)

    # In fp64, so that their differences keep their digits. Triton 3.6 cannot scan a column.
    sums = tl.cumsum(tl.reshape(log_decay, (CHUNK,)).to(tl.float64), 0)[:, None]
    last = tl.sum(log_decay.to(tl.float64))
    coarse = sums.to(tl.float32)
    fine = (sums - coarse).to(tl.float32)
    between = tl.where(rows >= cols, tl.exp((coarse - tl.trans(coarse)) + (fine - tl.trans(fine))), 0.0)
    factors += own * 5 * CHUNK + rows
    tl.store(factors, q_norms * tl.exp(coarse))
    tl.store(factors + CHUNK, k_norms * tl.exp(coarse))
    tl.store(factors + 2 * CHUNK, k_norms * tl.exp((last - sums).to(tl.float32)))
    tl.store(factors + 3 * CHUNK, strength)
    tl.store(factors + 4 * CHUNK, tl.zeros_like(strength) + tl.exp(last.to(tl.float32)))

    zeros, across = tl.zeros((CHUNK, CHUNK), tl.float32), _parts(tl.trans(key), OP)
    between *= tl.trans(k_norms)
    stored = _parts(_dot(_parts(query, OP), across, zeros) * between * q_norms, OP)[: OP.score_parts]
    if OP.delta_rule:
        overlaps = _dot(_parts(key, OP), across, zeros) * between * (k_norms * strength)
        stored = stored + _parts(_unit_inverse(tl.where(rows > cols, overlaps, 0.0), rows, cols, OP), OP)
    for index in tl.static_range(len(stored)):
        tl.store(matrices + ((own * OP.matrices + index) * CHUNK + rows) * CHUNK + cols, stored[index])


@triton.jit
def _matrices(pointers, FIRST: tl.constexpr, END: tl.constexpr):
    parts = ()
    for index in tl.static_range(FIRST, END):
        parts = parts + (tl.trans(tl.load(pointers + index * pointers.numel)),)
    return parts


@triton.jit(do_not_specialize=["token_count"])
def carry_kernel(
    q, k, v, skip, factors, matrices, state, out, q_strides, k_strides, v_strides, state_strides, token_count,
    OP: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """A program takes `CONFIG.block_v` of one head's values."""
    CHUNK: tl.constexpr = 2**OP.levels
    batch, head = (tl.program_id(0) // OP.heads).to(tl.int64), tl.program_id(0) % OP.heads
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    keys = tl.arange(0, OP.key_span)[None, :]
    values = tl.program_id(1) * CONFIG.block_v + tl.arange(0, CONFIG.block_v)[None, :]
    has_key, has_value = keys < OP.key_dim, values < OP.value_dim
    state += batch * state_strides[0] + head * state_strides[1]
    state += keys * state_strides[2] + tl.trans(values) * state_strides[3]
    chunks = tl.cdiv(token_count, CHUNK)
    await_inputs(CONFIG.overlap)
    held = tl.load(state, has_key & tl.trans(has_value), other=0.0).to(tl.float32)
    zeros = tl.zeros((tl.constexpr(CONFIG.block_v), CHUNK), tl.float32)
    for chunk in tl.range(0, chunks, num_stages=CONFIG.stages):
        tokens, own = (chunk * CHUNK + rows).to(tl.int64), tl.program_id(0).to(tl.int64) * chunks + chunk
        exists = tokens < token_count
        query = read_tile(q, q_strides, batch, tokens, head // OP.group, keys, exists & has_key)
        key = read_tile(k, k_strides, batch, tokens, head // OP.group, keys, exists & has_key)
        value = tl.trans(read_tile(v, v_strides, batch, tokens, head, values, exists & has_value)).to(
            tl.float32
        )
        scalars = factors + own * 5 * CHUNK
        squares = matrices + (own * OP.matrices * CHUNK + rows) * CHUNK + cols
        before, writes = _parts(held, OP), value
        if OP.delta_rule:
            writes -= _dot(before, _parts(tl.trans(key), OP), zeros) * tl.load(scalars + CHUNK + cols)
        result = _dot(before, _parts(tl.trans(query), OP), zeros) * tl.load(scalars + cols)
        writes *= tl.load(scalars + 3 * CHUNK + cols)
        if OP.delta_rule:
            writes = _dot(_parts(writes, OP), _matrices(squares, OP.score_parts, OP.matrices), zeros)
        result = _dot(_parts(writes, OP), _matrices(squares, 0, OP.score_parts), result)
        writes *= tl.load(scalars + 2 * CHUNK + cols)
        held = _dot(_parts(writes, OP), _parts(key, OP), held * tl.load(scalars + 4 * CHUNK))
        if OP.waits:  # see `waits_for_wgmma`
            held = tl.inline_asm_elementwise("", "=r,0", [held], tl.float32, False, 1)
        if skip is not None:
            result += tl.load(skip + head).to(tl.float32) * value
        places = ((batch * token_count + tokens) * OP.heads + head) * OP.value_dim + values
        tl.store(out + places, tl.trans(result.to(out.dtype.element_ty)), exists & has_value)
    tl.store(state, held.to(state.dtype.element_ty), has_key & tl.trans(has_value))
