"""The launcher of the rotary kernel."""

from typing import Any

from torch import Tensor

from fusewright.ops.launch import (
    ASSERTING,
    constants,
    contiguous,
    dense_rows,
    launch_options,
    norm_options,
    on_device,
    power_of_two,
)
from fusewright.ops.rotary.kernel import rope_kernel
from fusewright.ops.rotary.spec import RopeSpec
from fusewright.target import Target

_HEADS_PER_PROGRAM = 8


def head_options(spec: RopeSpec, q: Tensor, cos: Tensor) -> Any:
    """Both halves start at a multiple of `run` columns."""
    dim, half = q.shape[3], (spec.rotary_dim or q.shape[3]) // 2
    sizes = {"dim": dim, "span": power_of_two(dim), "half": half, "run": half & -half}
    return constants(**sizes, pairs=spec.pairs, full_tables=cos.shape[3] == 2 * half)


def run_rope(spec: RopeSpec, target: Target, q: Tensor, k: Tensor, *operands: Any) -> list[Tensor]:
    q_weight, k_weight, cos, sin, *cache_operands = operands
    outputs = spec.allocate(q, k)
    (batch, q_heads, tokens, _), k_heads, block = (
        q.shape,
        0 if spec.only_q else k.shape[1],
        _HEADS_PER_PROGRAM,
    )
    if q.numel() == 0:
        return outputs
    v, positions, *scales, k_out, v_out = cache_operands or (k, None, None, None, outputs[-1], outputs[-1])
    tables = [dense_rows(table).expand(batch, -1, -1, -1) for table in (cos, sin)]
    tensors = (dense_rows(q), dense_rows(k), dense_rows(v), outputs[0], k_out, v_out, *tables)
    strides, weights = (
        [tensor.stride()[:3] for tensor in tensors],
        map(contiguous, (q_weight, k_weight, *scales)),
    )
    write = (positions, 0 if positions is None else positions.stride(0), tokens, k_out.shape[2])
    op = constants(q_heads=q_heads, k_heads=k_heads, block=block, overlap=target.overlaps_launches)
    head, norm = head_options(spec, q, cos), norm_options(spec.norm, q_weight is not None)
    grid = (batch * tokens, -(-q_heads // block) + -(-k_heads // block))
    options = ASSERTING | launch_options(target, 128 // target.wave_size)
    with on_device(q):
        rope_kernel[grid](*tensors, *strides, *weights, *write, op, head, norm, **options)
    return outputs
