"""The causal convolution. Only a sequence's first block of tokens reads the state, and so also writes it."""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs, prefetch_vector


@triton.jit
def _convolve(x, x_stride, weight, bias, state, state_stride, out, tokens, channels, live, OP: tl.constexpr):
    total, exists = tl.zeros(live.shape, tl.float32), channels < OP.channels
    if bias is not None:
        total += tl.load(bias + channels, exists).to(tl.float32)
    for back in tl.static_range(tl.constexpr(OP.taps)):
        own = tokens - back
        values = tl.load(x + own * x_stride, live & (own >= 0), other=0.0).to(tl.float32)
        if back > 0 and state is not None:
            values += tl.load(state + (OP.length + own) * state_stride, live & (own < 0), other=0.0)
        total += values * tl.load(weight + channels * OP.taps + (OP.taps - 1 - back), exists).to(tl.float32)
    if OP.silu:
        total *= tl.sigmoid(total)
    tl.store(out, total.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["token_count"])
def conv_kernel(x, weight, bias, state, out, x_strides, state_strides, token_count, OP: tl.constexpr):
    blocks = tl.cdiv(token_count, OP.tokens)
    batch, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    first = tl.program_id(1) * OP.block
    channels = first + tl.arange(0, OP.block)[None, :]
    tokens = (block * OP.tokens + tl.arange(0, OP.tokens)[:, None]).to(tl.int64)
    exists = channels < OP.channels
    live = exists & (tokens < token_count)
    x += batch * x_strides[0] + channels
    state += batch * state_strides[0]
    if OP.overlap and OP.tokens == 1 and OP.channels % OP.block == 0:
        prefetch_vector(weight + first * OP.taps, OP.block * OP.taps, 32)
        prefetch_vector(state + first * state_strides[1], OP.block * OP.length, 32)
    state += channels * state_strides[1]
    await_inputs(OP.overlap, IS_BRIEF=True)

    out += (batch * token_count + tokens) * OP.channels + channels
    if OP.tokens == 1 or block == 0:
        _convolve(x, x_strides[1], weight, bias, state, state_strides[2], out, tokens, channels, live, OP)
    else:  # apart, since the state's layout would slow every block
        _convolve(x, x_strides[1], weight, bias, None, 0, out, tokens, channels, live, OP)

    if OP.tokens == 1 or block == 0:
        slots = tl.arange(0, OP.span)[:, None]
        sources, kept = (slots + token_count).to(tl.int64), exists & (slots < OP.length)
        old = tl.load(state + sources * state_strides[2], kept & (sources < OP.length), other=0.0)
        new = tl.load(x + (sources - OP.length) * x_strides[1], kept & (sources >= OP.length), other=0.0)
        last = tl.where(sources < OP.length, old, new.to(old.dtype))
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(state + slots * state_strides[2], last, kept)
