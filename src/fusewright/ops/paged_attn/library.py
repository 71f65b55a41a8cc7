"""Paged attention in a traced graph, where SDPA runs it until the pass replaces it."""

from functools import partial
from typing import Any

from torch import Tensor

from fusewright.ops.attn.library import library_attention
from fusewright.ops.paged_attn.spec import PagedAttentionSpec, PagedOperands
from fusewright.ops.traced import Traced
from fusewright.target import Target


def library_paged_attention(spec: PagedAttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    return spec.by_sequence(partial(library_attention, spec.dense, target), PagedOperands(*operands))


def paged_attention_call(*arguments: Any) -> tuple[PagedAttentionSpec, tuple[Any, ...]]:
    return PagedAttentionSpec(*arguments[9:]), arguments[:9]


TRACED = Traced(
    "paged_attention",
    f"({PagedAttentionSpec.operands}, float scale, float? softcap, int? window, int page, bool one_token)"
    " -> Tensor",
    paged_attention_call,
    library_paged_attention,
    ends_layer=True,
)
PAGED_ATTENTION = TRACED.op
