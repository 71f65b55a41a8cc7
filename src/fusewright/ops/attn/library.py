"""Attention in a traced graph, where SDPA runs it until the pass replaces it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.attn.spec import AttentionSpec, LatentAttentionSpec
from fusewright.ops.rotary.fp8_cache import dequantized
from fusewright.ops.traced import Traced
from fusewright.target import Target


def has_attention(spec: AttentionSpec, sinks: Tensor | None) -> bool:
    return spec.softcap is None and sinks is None


def library_attention(spec: AttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    """SDPA, or where that has no such option, the definition."""
    q, k, v, mask, sinks, *scales = operands
    if spec.causal:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if scales:
        k, v = dequantized(k, scales[0], q.dtype), dequantized(v, scales[1], q.dtype)
    if q.numel() == 0 or not has_attention(spec, sinks):
        return spec.reference(q, k, v, mask, sinks)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=spec.causal, scale=spec.scale, enable_gqa=True
    )
    return [out.transpose(1, 2).contiguous()]


ATTENTION = Traced(AttentionSpec, library_attention, ends_layer=True)
LATENT_ATTENTION = Traced(LatentAttentionSpec, ends_layer=True)
