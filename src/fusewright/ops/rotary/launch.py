"""The launcher of the rotary kernel."""

from typing import Any, NamedTuple

from torch import Tensor

from fusewright.ops.launch import dense_rows, launch_options, norm_options, on_device, power_of_two
from fusewright.ops.rotary.kernel import rope_kernel
from fusewright.ops.rotary.spec import RopeSpec
from fusewright.target import Target

_HEADS_PER_PROGRAM = 8


class _Op(NamedTuple):
    q_heads: int
    k_heads: int
    block: int
    overlap: bool


class HeadOptions(NamedTuple):
    half: int
    half_span: int
    full_tables: bool


# These keep the assertion on positions, as torch's own cache write has one.
ASSERTING: dict[str, Any] = {"debug": True, "sanitize_overflow": False}


def head_options(q: Tensor, cos: Tensor) -> HeadOptions:
    return HeadOptions(q.shape[3] // 2, power_of_two(q.shape[3] // 2), cos.shape[3] == q.shape[3])


def run_rope(
    spec: RopeSpec,
    target: Target,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *cache_operands: Tensor,
) -> list[Tensor]:
    outputs = spec.allocate(q, k)
    batch, heads, tokens, _ = q.shape
    if q.numel() == 0:
        return outputs
    v, positions, k_out, v_out = cache_operands or (k, None, outputs[1], outputs[1])
    tables = [dense_rows(table).expand(batch, -1, -1, -1) for table in (cos, sin)]
    tensors = (dense_rows(q), dense_rows(k), dense_rows(v), outputs[0], k_out, v_out, *tables)
    block = _HEADS_PER_PROGRAM
    op = _Op(heads, k.shape[1], block, target.overlaps_launches)
    with on_device(q):
        rope_kernel[batch * tokens, -(-op.q_heads // block) + -(-op.k_heads // block)](
            *tensors,
            *(tensor.stride()[:3] for tensor in tensors),
            *(weight if weight is None else weight.contiguous() for weight in (q_weight, k_weight)),
            positions,
            0 if positions is None else positions.stride(0),
            tokens,
            k_out.shape[2],
            op,
            head_options(q, cos),
            norm_options(spec.norm, q_weight is not None),
            **ASSERTING,
            **launch_options(target, 128 // target.wave_size),
        )
    return outputs
