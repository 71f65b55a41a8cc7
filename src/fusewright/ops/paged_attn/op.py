"""`paged_attention` over a paged cache."""

from functools import partial
from typing import Any

from torch import Tensor

from fusewright.ops.attn.library import library_attention
from fusewright.ops.attn.op import unsupported_attention
from fusewright.ops.dispatch import ProviderLike
from fusewright.ops.op import Op, strided_cache
from fusewright.ops.paged_attn import inputs
from fusewright.ops.paged_attn.spec import PagedAttentionSpec, PagedOperands
from fusewright.ops.traced import Traced
from fusewright.target import Target


def _by_sdpa(spec: PagedAttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    return spec.by_sequence(partial(library_attention, spec.dense, target), PagedOperands(*operands))


PAGED_ATTENTION = Traced(PagedAttentionSpec, _by_sdpa, ends_layer=True)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    pages: Tensor,
    *,
    page: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    one_token: bool = False,
    provider: ProviderLike = None,
) -> Tensor:
    """Causal attention of packed `[1, heads, tokens, head_dim]` sequences, over a paged cache and `k`, `v`.

    The caches are `[slots, heads, head_dim]`, and are only read. `query_starts` and `key_starts` are
    the `cu_seqlens` of the new tokens and of all keys. `pages` has a row of page numbers for each
    sequence, or is one slot for each key. The kernel trusts these values. `one_token` tiles for decode.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    tensors = (q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks)
    return PAGED_ATTENTION(PagedAttentionSpec(scale, softcap, window, page, one_token), tensors, provider)[0]


WIDEST_HEAD = 256
PAGED_ATTN = Op(
    PagedAttentionSpec,
    "run_paged_attention",
    inputs.paged_attention_inputs,
    inputs.examples,
    lambda spec, target, q, k, v, *rest: (
        strided_cache(*rest[:2]) or unsupported_attention(q, v, None, WIDEST_HEAD)
    ),
    traced=PAGED_ATTENTION,
)
