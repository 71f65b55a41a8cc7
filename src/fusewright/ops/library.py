"""What `linear` and `attention` are in a traced graph: one node each, which runs torch's own library.

Their definitions would be far too slow to trace in. The pass replaces these nodes where it can.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.linear import LinearSpec
from fusewright.kernels.library import library_attention, library_linear
from fusewright.target import detect_target

_SCHEMAS = {
    "linear": "Tensor x, Tensor? x_scale, Tensor weight, Tensor? scale, Tensor? bias, "
    "ScalarType dtype, bool blocks",
    "attention": "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "float scale, bool causal, float? softcap",
}


def linear_call(
    x: Any, x_scale: Any, weight: Any, scale: Any, bias: Any, dtype: torch.dtype, blocks: bool
) -> tuple[LinearSpec, tuple[Any, ...]]:
    """The spec and operands that the node's arguments stand for."""
    listed = [() if operand is None else (operand,) for operand in (weight, scale, bias)]
    return LinearSpec(dtype, blocks, fast_accum=x_scale is not None and not blocks), (x, x_scale, *listed)


def attention_call(*arguments: Any) -> tuple[AttentionSpec, tuple[Any, ...]]:
    return AttentionSpec(*arguments[5:]), arguments[:5]


def _define(name: str, as_call: Any, library: Any) -> Any:
    def run(*arguments: Any) -> Tensor:
        spec, operands = as_call(*arguments)
        out: Tensor = library(spec, detect_target(operands[0].device), *operands)[0]
        return out

    def fake(*arguments: Any) -> Tensor:
        spec, operands = as_call(*arguments)
        spec.validate(*operands)
        out: Tensor = spec.allocate(*operands)[0]
        return out

    qualified = f"fusewright::{name}"
    torch.library.define(qualified, f"({_SCHEMAS[name]}) -> Tensor", tags=torch.Tag.flexible_layout)
    torch.library.impl(qualified, "CompositeExplicitAutograd", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.fusewright, name).default


LINEAR = _define("linear", linear_call, library_linear)
ATTENTION = _define("attention", attention_call, library_attention)
