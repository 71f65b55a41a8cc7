"""The launcher of the scan's kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.launch import (
    constants,
    contiguous,
    dense_rows,
    launch_options,
    on_device,
    power_of_two,
    waits_for_wgmma,
)
from fusewright.ops.scan.kernel import history_kernel, step_kernel
from fusewright.ops.scan.kernel_chunk import carry_kernel, chunk_kernel
from fusewright.ops.scan.spec import ScanOperands, ScanSpec
from fusewright.target import Target


class ScanConfig(NamedTuple):
    block_v: int
    stages: int
    warps: int
    overlap: bool


def step_config(value_span: int, key_span: int, whole_heads: bool, target: Target) -> ScanConfig:
    values = value_span if whole_heads or not target.is_gpu else min(value_span, 32)
    warps = min(max(values * key_span // (32 * target.wave_size), 1), 8)
    return ScanConfig(values, 1, warps, target.overlaps_launches)


def history_config(value_span: int, target: Target) -> ScanConfig:
    """With more threads than keys, Triton reads a key in the state's layout, and converts neither."""
    return ScanConfig(min(value_span, 16) if target.is_gpu else value_span, 1, 8, target.overlaps_launches)


def carry_config(op: Any, sequences: int, target: Target) -> ScanConfig:
    """A third stage pays while each core has one program."""
    is_roomy = target.arch == "sm_90" and op.levels == 6
    values = min(32 if is_roomy or not target.is_gpu else 16, max(power_of_two(op.value_dim), 16))
    programs = sequences * op.heads * -(-op.value_dim // values)
    stages = (
        3 if is_roomy and programs <= target.cores else 2 if target.vendor == "nvidia" and not op.exact else 1
    )
    return ScanConfig(values, stages, 4, target.overlaps_launches)


def run_scan(spec: ScanSpec, target: Target, *operands: Any) -> list[Tensor]:
    given = ScanOperands(*operands)
    (out,), (batch, tokens, heads, value_dim) = spec.allocate(*given), given.v.shape
    if out.numel() == 0:
        return [out]
    q, k, v = map(dense_rows, given[:3])
    gates = tuple(tensor for tensor in (given.dt, given.beta) if tensor is not None)
    gating = (gates, contiguous(given.rate), contiguous(given.dt_bias))
    strides, gate_strides = [x.stride()[:3] for x in (q, k, v)], tuple(gate.stride() for gate in gates)
    state, skip = given.state.mT if spec.transposed else given.state, contiguous(given.skip)
    op = _options(spec, given, target)
    layout = (tuple(strides), gate_strides, state.stride())
    by_token = ((q, k, v), *gating, skip, given.real, state, out, *layout)
    with on_device(out):
        if given.has_history:
            config, span = history_config(power_of_two(value_dim), target), max(power_of_two(tokens), 16)
            history_kernel[batch * heads, -(-value_dim // config.block_v)](
                *by_token, tokens, span, op, config, **launch_options(target, config.warps)
            )
            return [out]
        if tokens == 1:
            config = step_config(power_of_two(value_dim), op.key_span, spec.norm is not None, target)
            gate = None if given.gate is None else dense_rows(given.gate.reshape(batch, -1))
            norm = (gate, 0 if gate is None else gate.stride(0), contiguous(given.norm_weight))
            step_kernel[batch * heads, -(-value_dim // config.block_v)](
                *by_token, *norm, op, spec.norm and constants(**vars(spec.norm)), config,
                **launch_options(target, config.warps),
            )  # fmt: skip
            return [out]
        config, size = carry_config(op, batch, target), 2**op.levels
        chunks = batch * heads * -(-tokens // size)
        factors = out.new_empty([chunks, 5, size], dtype=torch.float32)
        matrices = out.new_empty(
            [chunks, op.matrices, size, size], dtype=torch.float32 if op.exact else torch.bfloat16
        )
        chunk_kernel[(chunks,)](
            q, k, *gating, given.real, factors, matrices, *strides[:2], gate_strides, tokens, op, config,
            **launch_options(target, 4, 1),
        )  # fmt: skip
        carry_kernel[batch * heads, -(-value_dim // config.block_v)](
            q, k, v, skip, factors, matrices, state, out, *strides, state.stride(), tokens, op, config,
            **launch_options(target, config.warps, config.stages),
        )  # fmt: skip
    return [out]


def _options(spec: ScanSpec, given: ScanOperands, target: Target) -> Any:
    (_, _, groups, key_dim), (_, _, heads, value_dim) = given.k.shape, given.v.shape
    exact, delta_rule = given.v.dtype == torch.float32, given.beta is not None
    score_parts = 2 if given.v.dtype == torch.float16 else 1  # fp16 has more digits than one bf16
    is_narrow = given.q.dtype == given.k.dtype == given.v.dtype == torch.bfloat16
    return constants(
        **{name: item for name, item in vars(spec).items() if name != "norm"},
        heads=heads,
        group=heads // groups,
        key_dim=key_dim,
        key_span=max(power_of_two(key_dim), 16),
        value_dim=value_dim,
        delta_rule=delta_rule,
        exact=exact,
        levels=6 if not target.is_gpu or (is_narrow and target.arch == "sm_90" and key_dim <= 128) else 5,
        score_parts=score_parts,
        matrices=score_parts + delta_rule * (1 if exact else 2),
        waits=waits_for_wgmma(target),
    )
