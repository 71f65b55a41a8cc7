"""`paged_attention` over a paged cache."""

from functools import partial

from torch import Tensor

from fusewright.ops.attn.op import unsupported_attention
from fusewright.ops.dispatch import ProviderLike, trace_or_run
from fusewright.ops.op import Op, strided_cache
from fusewright.ops.paged_attn import inputs
from fusewright.ops.paged_attn.library import PAGED_ATTENTION, TRACED, paged_attention_call
from fusewright.ops.paged_attn.spec import PagedAttentionSpec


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
    options = (scale, softcap, window, page, one_token)
    return trace_or_run(PAGED_ATTENTION, paged_attention_call, tensors, options, provider)


PAGED_ATTN = Op(
    PagedAttentionSpec,
    "fusewright.ops.paged_attn.launch:run_paged_attention",
    inputs.paged_attention_inputs,
    inputs.examples,
    lambda spec, target, q, k, v, *rest: strided_cache(*rest[:2]) or unsupported_attention(q, v, None),
    lambda config, _: {20: partial(TRACED.match, config)},
    TRACED,
)
