"""Linear layers, rotary embedding and attention."""

from typing import Any

import torch
from torch import Tensor

from fusewright.definitions.rope import RopeCacheSpec, RopeSpec
from fusewright.definitions.row import Norm
from fusewright.ops.dispatch import dispatch, is_traced, needs_gradients
from fusewright.ops.library import (
    ATTENTION,
    LINEAR,
    PAGED_ATTENTION,
    attention_call,
    linear_call,
    paged_attention_call,
)
from fusewright.providers.base import Provider


def _trace_or_run(
    op: Any, as_call: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], provider: str | Provider | None
) -> Tensor:
    """In an inference graph `op` is one node, for the pass to find."""
    if is_traced() and not needs_gradients(tensors):
        traced: Tensor = op(*tensors, *options)
        return traced
    spec, operands = as_call(*tensors, *options)
    return dispatch(spec, operands, provider)[0]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    blocks: bool = False,
    out_dtype: torch.dtype | None = None,
    provider: str | Provider | None = None,
) -> Tensor:
    """`x @ weight.T + bias`. FP8 `x` and `weight` come with their scales, and give bf16 by default.

    `x_scale` is one number or one per token, and `weight_scale` one number or one per output channel.
    With `blocks` they are one per 128 columns of a token, and one per 128 x 128 block of the weight.
    """
    dtype = out_dtype or (x.dtype if x.itemsize > 1 else torch.bfloat16)
    tensors = (x, x_scale, weight, weight_scale, bias)
    return _trace_or_run(LINEAR, linear_call, tensors, (dtype, blocks), provider)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    provider: str | Provider | None = None,
) -> Tensor:
    """Attention of `[batch, heads, tokens, width]` tensors, as `[batch, tokens, heads, width]`.

    `k` and `v` may have fewer heads. `mask` is true where a query sees a key; under `causal`, query `i` sees
    keys `0..i`. `softcap` bounds the scores with tanh, and `sinks` holds one valueless score for each head.
    """
    options = (q.shape[-1] ** -0.5 if scale is None else scale, causal, softcap)
    return _trace_or_run(ATTENTION, attention_call, (q, k, v, mask, sinks), options, provider)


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
    provider: str | Provider | None = None,
) -> Tensor:
    """Causal attention of sequences packed as `[1, heads, tokens, width]`, over a paged cache and `k`, `v`.

    The caches are `[slots, heads, width]`, and are only read. `query_starts` and `key_starts` are running
    totals of each sequence's new tokens, and of all its keys. `pages` has a row of page numbers for each
    sequence, or is one slot for each key. The kernel trusts these values. `one_token` tiles for decode.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    tensors = (q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks)
    options = (scale, softcap, window, page, one_token)
    return _trace_or_run(PAGED_ATTENTION, paged_attention_call, tensors, options, provider)


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    write: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    provider: str | Provider | None = None,
) -> tuple[Tensor, Tensor]:
    """`q` and `k` of `[batch, heads, tokens, width]`, rotated by `cos` and `sin`, which have one head.

    With `norm_weights`, each head first goes through RMSNorm. `write` is `(v, positions, k_cache, v_cache)`:
    both caches are then updated in place, and `k_cache` is returned for `k`.
    """
    norm = Norm(eps, rounding=q.dtype) if norm_weights else None
    operands = (q, k, *(norm_weights or (None, None)), cos, sin)
    if write is None:
        q, k = dispatch(RopeSpec(norm), operands, provider)
        return q, k
    return dispatch(RopeCacheSpec(norm), (*operands, *write), provider)[0], write[2]
