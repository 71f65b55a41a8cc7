"""What `linear`, the attentions, `route` and `moe` are in a traced graph: one node each, run by torch.

Their definitions would be far too slow to trace in. The pass replaces these nodes where it can.
"""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.base import Spec
from fusewright.definitions.linear import LinearSpec
from fusewright.definitions.moe import MoeSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.definitions.route import RouteSpec
from fusewright.definitions.row import Gate
from fusewright.kernels.library import library_attention, library_linear, library_moe, library_paged_attention
from fusewright.target import detect_target

_SCHEMAS = {
    "linear": "Tensor x, Tensor? x_scale, Tensor weight, Tensor? scale, Tensor? bias, "
    "ScalarType dtype, bool blocks",
    "attention": "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "float scale, bool causal, float? softcap",
    "paged_attention": f"{PagedAttentionSpec.operands}, "
    "float scale, float? softcap, int? window, int page, bool one_token",
    "route": f"{RouteSpec.operands}, int k, ScalarType dtype, str scoring, bool renormalise, "
    "int groups, int top_groups, float scale",
    "moe": f"{MoeSpec.operands}, ScalarType dtype, str activation, float alpha, float? limit, "
    "float up_offset, str format, bool interleaved, bool weight_on_input, int shuffle",
}


def linear_call(
    x: Any, x_scale: Any, weight: Any, scale: Any, bias: Any, dtype: torch.dtype, blocks: bool
) -> tuple[LinearSpec, tuple[Any, ...]]:
    """The spec and operands that the node's arguments stand for."""
    listed = [() if operand is None else (operand,) for operand in (weight, scale, bias)]
    return LinearSpec(dtype, blocks, fast_accum=x_scale is not None and not blocks), (x, x_scale, *listed)


def attention_call(*arguments: Any) -> tuple[AttentionSpec, tuple[Any, ...]]:
    return AttentionSpec(*arguments[5:]), arguments[:5]


def paged_attention_call(*arguments: Any) -> tuple[PagedAttentionSpec, tuple[Any, ...]]:
    return PagedAttentionSpec(*arguments[9:]), arguments[:9]


def route_call(*arguments: Any) -> tuple[RouteSpec, tuple[Any, ...]]:
    return RouteSpec(*arguments[2:]), arguments[:2]


def moe_call(*arguments: Any) -> tuple[MoeSpec, tuple[Any, ...]]:
    dtype, activation, alpha, limit, up_offset, *rest = arguments[-9:]
    return MoeSpec(dtype, Gate(activation, torch.float32, alpha, limit, up_offset), *rest), arguments[:-9]


def _define(name: str, as_call: Any, library: Any, returns: str = "Tensor") -> Any:
    def run(*arguments: Any) -> Any:
        spec, operands = as_call(*arguments)
        outputs = library(spec, detect_target(operands[0].device), *operands)
        return outputs[0] if returns == "Tensor" else outputs

    def fake(*arguments: Any) -> Any:
        spec, operands = as_call(*arguments)
        spec.validate(*operands)
        outputs = spec.allocate(*operands)
        return outputs[0] if returns == "Tensor" else outputs

    qualified = f"fusewright::{name}"
    torch.library.define(qualified, f"({_SCHEMAS[name]}) -> {returns}", tags=torch.Tag.flexible_layout)
    torch.library.impl(qualified, "CompositeExplicitAutograd", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.fusewright, name).default


LINEAR = _define("linear", linear_call, library_linear)
ATTENTION = _define("attention", attention_call, library_attention)
PAGED_ATTENTION = _define("paged_attention", paged_attention_call, library_paged_attention)
ROUTE = _define("route", route_call, lambda spec, _, *operands: spec.reference(*operands), "Tensor[]")
MOE = _define("moe", moe_call, library_moe)
CALLS: dict[Any, Callable[..., tuple[Spec, tuple[Any, ...]]]] = {
    LINEAR: linear_call,
    ATTENTION: attention_call,
    PAGED_ATTENTION: paged_attention_call,
    ROUTE: route_call,
    MOE: moe_call,
}
