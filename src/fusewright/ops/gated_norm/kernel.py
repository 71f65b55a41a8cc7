"""The gated norm. A program takes `OP.rows` groups."""

import triton
import triton.language as tl

from fusewright.ops.kernel import await_inputs


@triton.jit
def gated_norm(values, gates, weights, NORM: tl.constexpr):
    """Of rows that are zero past the group."""
    gates = gates.to(tl.float32)
    factors = tl.sigmoid(gates) * gates if NORM.silu else tl.sigmoid(gates)
    if NORM.gate_first:
        values *= factors
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / NORM.group + NORM.eps)
    values *= weights.to(tl.float32)
    return values if NORM.gate_first else values * factors


@triton.jit(do_not_specialize=["count"])
def gated_norm_kernel(x, gate, weight, out, gate_stride, count, OP: tl.constexpr, NORM: tl.constexpr):
    groups = tl.program_id(0).to(tl.int64) * OP.rows + tl.arange(0, OP.rows)[:, None]
    cols = tl.arange(0, OP.span)[None, :]
    live = (groups < count) & (cols < NORM.group)
    gate += groups // OP.gate_groups * gate_stride + groups % OP.gate_groups * NORM.group
    await_inputs(OP.overlap, IS_BRIEF=True)
    values = tl.load(x + groups * NORM.group + cols, live, other=0.0).to(tl.float32)
    weights = tl.load(weight + groups % OP.weight_groups * NORM.group + cols, live, other=0.0)
    values = gated_norm(values, tl.load(gate + cols, live, other=0.0), weights, NORM)
    tl.store(out + groups * NORM.group + cols, values.to(out.dtype.element_ty), live)
