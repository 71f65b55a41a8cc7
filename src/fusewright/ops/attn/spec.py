"""Grouped-query attention under a mask."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES, FP8_DTYPES
from fusewright.ops.rotary.fp8_cache import dequantized, validate_scales
from fusewright.ops.rotary.spec import CACHE_OPERANDS, RopeCacheSpec
from fusewright.ops.spec import Spec, on_one_device, working_dtype

FEW_TOKENS = 16  # up to so many of each sequence, as in a draft, are tiled like decode
LONG_CACHE = 2048  # from so many keys on, reading them takes longer than waiting for them


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """`softmax(cap(q @ k.T * scale)) @ v` over the keys that `mask` allows; with none allowed it is zero.

    `q`, `k` and `v` are `[batch, heads, tokens, head_dim]`, with fewer heads in `k` and `v`, and the output
    is `[batch, tokens, heads, head_dim]`. A mask is boolean, or is added to the scores. `causal` stands for
    the mask in which query `i` sees keys `0..i`. A head's sink is one more score, with no value.
    `k` and `v` in FP8 come with their scales.
    """

    op = "attention"
    operands = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? k_scale, Tensor? v_scale"

    scale: float
    causal: bool = False
    softcap: float | None = None

    def validate(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, *scales: Any
    ) -> None:
        on_one_device(q=[q], k=[k], v=[v], mask=[mask], sinks=[sinks])
        if scales and k.dtype in FP8_DTYPES:
            validate_scales(q.dtype, k, v, *scales)
        elif q.dtype not in FLOAT_DTYPES or k.dtype != q.dtype or v.dtype != q.dtype:
            raise ValueError(
                f"q, k and v need one floating dtype, but are {q.dtype}, {k.dtype} and {v.dtype}"
            )
        if q.dim() != 4 or k.dim() != 4 or v.dim() != 4 or k.shape[:3] != v.shape[:3]:
            raise ValueError(f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
        if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or q.shape[1] % k.shape[1]:
            raise ValueError(f"q has shape {list(q.shape)}, but k has {list(k.shape)}")
        if sinks is not None and sinks.shape != q.shape[1:2]:
            raise ValueError(f"sinks has shape {list(sinks.shape)}, but q has {q.shape[1]} heads")
        if mask is None:
            return
        if self.causal:
            raise ValueError("give either a mask or causal=True")
        scores = (*q.shape[:3], k.shape[2])
        if mask.dim() != 4 or any(
            mask.shape[dim] != 1 and mask.shape[dim] != scores[dim] for dim in range(4)
        ):
            raise ValueError(f"mask has shape {list(mask.shape)}, but the scores have {list(scores)}")

    def allocate(self, q: Tensor, _: Tensor, v: Tensor, *__: Tensor | None) -> list[Tensor]:
        return [q.new_empty([q.shape[0], q.shape[2], q.shape[1], v.shape[3]])]

    def probabilities(self, q: Tensor, k: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        wide, _ = working_dtype(q, q.dtype)
        scores = _by_group(q.to(wide), k.to(wide).mT) * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if self.causal:
            mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.to(wide).reshape(1, -1, 1, 1))
        return torch.exp(scores - total.masked_fill(total == -math.inf, 0.0))

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        sinks: Tensor | None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> list[Tensor]:
        k, v = dequantized(k, k_scale, q.dtype), dequantized(v, v_scale, q.dtype)
        weights = self.probabilities(q, k, mask, sinks)
        return [_by_group(weights, v.to(weights.dtype)).to(q.dtype).transpose(1, 2).contiguous()]


def _by_group(per_head: Tensor, shared: Tensor) -> Tensor:
    """`per_head @ shared`, where several heads share each matrix."""
    batch, heads, tokens, head_dim = per_head.shape
    grouped = per_head.reshape(batch, shared.shape[1], heads // shared.shape[1] * tokens, head_dim)
    return (grouped @ shared).reshape(batch, heads, tokens, shared.shape[3])


@dataclass(frozen=True)
class LatentAttentionSpec(Spec):
    """MLA with its up-projections absorbed: `attention` of `cat(q, q_rope)` on `cat(latent, k_rope)`.

    All heads share those keys, and their values are `latent`.
    """

    op = "latent_attention"
    operands = "Tensor q, Tensor q_rope, Tensor latent, Tensor k_rope, Tensor? mask"

    scale: float

    @property
    def parts(self) -> tuple[str, ...]:
        return ("attention",)

    def validate(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, mask: Tensor | None
    ) -> None:
        AttentionSpec(self.scale).validate(q, latent, k_rope, mask, None)
        AttentionSpec(self.scale).validate(q_rope, k_rope, latent, mask, None)
        if q_rope.shape[:3] != q.shape[:3]:
            raise ValueError(f"q has shape {list(q.shape)}, but q_rope has {list(q_rope.shape)}")

    def allocate(self, q: Tensor, _: Tensor, latent: Tensor, *__: Any) -> list[Tensor]:
        return AttentionSpec(self.scale).allocate(q, latent, latent)

    def reference(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, mask: Tensor | None
    ) -> list[Tensor]:
        queries, keys = torch.cat([q, q_rope], -1), torch.cat([latent, k_rope], -1)
        return AttentionSpec(self.scale).reference(queries, keys, latent, mask, None)


@dataclass(frozen=True)
class RopeAttentionSpec(Spec):
    """`rope`, with its cache write, and then `attention` over that cache, for one token of each sequence."""

    op = "rope_attention"
    operands = RopeCacheSpec.operands.replace(
        CACHE_OPERANDS, f"Tensor? mask, Tensor? sinks, {CACHE_OPERANDS}"
    )
    mutated = 2

    rope: RopeCacheSpec
    attention: AttentionSpec

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", "k_cache", "v_cache")

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.rope.parts, *self.attention.parts)

    def validate(self, *operands: Any) -> None:
        heads, (mask, sinks), caches = operands[:8], operands[8:10], operands[10:]
        self.rope.validate(*heads, *caches)
        self.attention.validate(heads[0], *caches[2:], mask, sinks, *caches[:2])
        if heads[0].shape[2] != 1 or self.attention.causal:
            raise ValueError(f"q must hold one token of each sequence, but has shape {list(heads[0].shape)}")

    def allocate(self, *operands: Any) -> list[Tensor]:
        return self.attention.allocate(operands[0], *operands[-2:])

    def reference(self, *operands: Any) -> list[Tensor]:
        heads, (mask, sinks), caches = operands[:8], operands[8:10], operands[10:]
        q, k, v = self.rope.reference(*heads, *caches)
        return [*self.attention.reference(q, k, v, mask, sinks, *caches[:2]), k, v]
