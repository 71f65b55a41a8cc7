"""For each op, the kernel that is fastest at the shapes of this call. Only shapes decide, never values."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.linear import LinearSpec
from fusewright.definitions.row import RowSpec
from fusewright.kernels.attention import run_attention, run_paged_attention, run_rope_attention
from fusewright.kernels.library import has_attention, has_matmul, library_attention, library_linear
from fusewright.kernels.linear import run_linear, run_norm_linear
from fusewright.kernels.moe import run_moe
from fusewright.kernels.rope import run_rope
from fusewright.kernels.route import run_route
from fusewright.kernels.row import run_row
from fusewright.target import Target


def _linear(
    spec: LinearSpec,
    target: Target,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Sequence[Tensor],
    *others: Sequence[Tensor],
) -> list[Tensor]:
    if x.numel() <= spec.crossover(x) * x.shape[-1] or not has_matmul(spec, target, x, weights):
        return run_linear(spec, target, x, x_scale, weights, *others)
    outputs = library_linear(replace(spec, gate=None), target, x, x_scale, weights, *others)
    if spec.gate is None:
        return outputs
    gate, up = outputs[0].chunk(2, -1)
    return run_row(RowSpec(spec.dtype, gate=spec.gate), target, gate, up, None, None, None)


def _attention(
    spec: AttentionSpec,
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """SDPA is faster on plain causal prefill, but cuDNN takes 50 ms to plan for each new length."""
    tokens, width = q.shape[2:]
    fused = (
        target.is_gpu and q.itemsize == 2 and width == v.shape[3] and width % 8 == 0
    )  # else it copies K and V
    plain = spec.causal and k.shape[2] >= tokens and has_attention(spec, sinks)
    repays_planning = tokens % 256 == 0 or tokens > 8192
    run = library_attention if fused and plain and repays_planning else run_attention
    return run(spec, target, q, k, v, mask, sinks)


LAUNCHERS: dict[str, Callable[..., list[Tensor]]] = {
    "row": run_row,
    "linear": _linear,
    "rope": run_rope,
    "rope_cache": run_rope,
    "attention": _attention,
    "norm_linear": run_norm_linear,
    "rope_attention": run_rope_attention,
    "paged_attention": run_paged_attention,
    "route": run_route,
    "moe": run_moe,
}
