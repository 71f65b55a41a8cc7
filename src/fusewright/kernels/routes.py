"""For each op, the kernel that is fastest at the shapes of this call. Only shapes decide, never values."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.linear import FEW_TOKENS, LinearSpec
from fusewright.definitions.row import RowSpec
from fusewright.kernels.attention import run_attention
from fusewright.kernels.library import has_attention, has_matmul, library_attention, library_linear
from fusewright.kernels.linear import run_linear
from fusewright.kernels.rope import run_rope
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
    if x.numel() <= FEW_TOKENS * x.shape[-1] or not has_matmul(spec, target, x, weights):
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
    """Outside these conditions SDPA has no fused kernel for shared KV heads, and would copy them."""
    has_flash = target.is_gpu and q.itemsize == 2 and q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
    plain = spec.causal and k.shape[2] >= q.shape[2] and has_attention(spec, sinks)
    return (library_attention if has_flash and plain else run_attention)(spec, target, q, k, v, mask, sinks)


ROUTES: dict[str, Callable[..., list[Tensor]]] = {
    "row": run_row,
    "linear": _linear,
    "rope": run_rope,
    "rope_cache": run_rope,
    "attention": _attention,
}
