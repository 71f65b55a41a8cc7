"""`attention` over a contiguous cache."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ops.attn import inputs
from fusewright.ops.attn.library import ATTENTION, LATENT_ATTENTION
from fusewright.ops.attn.match import rounds
from fusewright.ops.attn.spec import AttentionSpec, LatentAttentionSpec, RopeAttentionSpec
from fusewright.ops.dispatch import ProviderLike
from fusewright.ops.op import Op, missing_fp8_cast, unsupported_cache
from fusewright.target import Target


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
    provider: ProviderLike = None,
) -> Tensor:
    """Attention of `[batch, heads, tokens, head_dim]` tensors, as `[batch, tokens, heads, head_dim]`.

    `k` and `v` may have fewer heads. `mask` is true where a query sees a key; under `causal`, query `i` sees
    keys `0..i`. `softcap` bounds the scores with tanh, and `sinks` holds one valueless score for each head.
    """
    spec = AttentionSpec(q.shape[-1] ** -0.5 if scale is None else scale, causal, softcap)
    return ATTENTION(spec, (q, k, v, mask, sinks, None, None), provider)[0]


def unsupported_attention(q: Tensor, v: Tensor, mask: Tensor | None, widest: int = 512) -> str | None:
    if max(q.shape[3], v.shape[3]) > widest:
        return f"a head is wider than {widest}"
    if mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1):
        return "mask is not boolean, or differs between heads"
    return None


def _unsupported_with_rope(spec: RopeAttentionSpec, target: Target, q: Tensor, *operands: Any) -> str | None:
    *_, mask, _, _, _, k_cache, v_cache = operands
    if q.shape[3] not in (16, 32, 64, 128, 256, 512):
        return "head_dim is not a power of two"
    return unsupported_cache(target, k_cache, v_cache) or unsupported_attention(q, v_cache, mask)


ATTN = Op(
    AttentionSpec,
    "launch_attention",
    inputs.attention_inputs,
    inputs.examples,
    lambda spec, target, q, k, v, mask, *_: (
        unsupported_attention(q, v, mask) or missing_fp8_cast("k", k.dtype, target)
    ),
    matchers=rounds,
    traced=ATTENTION,
)
ROPE_ATTN = Op(
    RopeAttentionSpec, "run_rope_attention", inputs.rope_attention_inputs, unsupported=_unsupported_with_rope
)
LATENT_ATTN = Op(
    LatentAttentionSpec,
    "run_latent_attention",
    inputs.latent_inputs,
    inputs.latent_examples,
    lambda spec, target, q, q_rope, latent, k_rope, mask: unsupported_attention(q, k_rope, mask),
    traced=LATENT_ATTENTION,
)
