"""What lies between the projections and attention: q/k norm, rotary embedding and the cache write."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.rotary.fp8_cache import quantized, validate_scales
from fusewright.ops.row.spec import Norm
from fusewright.ops.spec import Spec, on_one_device

Pairs = Literal["halves", "interleaved", "unzipped"]
CACHE_OPERANDS = "Tensor? k_scale, Tensor? v_scale, Tensor(a!) k_cache, Tensor(b!) v_cache"


@dataclass(frozen=True)
class RopeSpec(Spec):
    """`x * cos + cat(-x[half:], x[:half]) * sin` in fp32, for `[batch, heads, tokens, head_dim]` tensors.

    With `norm`, each head is first normalized and rounded to its dtype. `cos` and `sin` broadcast over
    heads, and serve both of a pair if they are half as wide. Outputs keep a token's heads together.

    The pairs are a column of each half, or "interleaved" neighbors, which "unzipped" also parts into halves.
    """

    op = "rope"
    operands = "Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin"

    norm: Norm | None = None
    pairs: Pairs = "halves"
    rotary_dim: int | None = None  # only so many columns are rotated
    only_q: bool = False  # where the keys are another layer's

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("q",) if self.only_q else ("q", "k")

    @property
    def parts(self) -> tuple[str, ...]:
        return ("rms_norm", "rope") if self.norm else ("rope",)

    def validate(self, *operands: Any) -> None:
        q, k, q_weight, k_weight, cos, sin = operands[:6]
        on_one_device(q=[q], k=[k], weight=[q_weight, k_weight], cos=[cos, sin])
        if q.dtype not in FLOAT_DTYPES or k.dtype != q.dtype or cos.dtype not in FLOAT_DTYPES:
            raise ValueError(f"q is {q.dtype}, k is {k.dtype} and cos is {cos.dtype}")
        if q.dim() != 4 or k.dim() != 4 or (k.shape[0], *k.shape[2:]) != (q.shape[0], *q.shape[2:]):
            raise ValueError(f"q has shape {list(q.shape)}, but k has {list(k.shape)}")
        batch, _heads, tokens, head_dim = q.shape
        if (rotated := self.rotary_dim or head_dim) % 2 or rotated > head_dim:
            raise ValueError(f"a head needs an even width to rotate, but has {rotated} of {head_dim}")
        fits = cos.dim() == 4 and cos.shape[0] in (1, batch) and cos.shape[1:3] == (1, tokens)
        if not fits or cos.shape[3] not in (rotated, rotated // 2) or sin.shape != cos.shape:
            raise ValueError(
                f"cos and sin are {list(cos.shape)} and {list(sin.shape)}, but q is {list(q.shape)}"
            )
        if (q_weight is None) != (k_weight is None):
            raise ValueError("q_weight and k_weight must be given together")
        if any(weight is not None and weight.shape != (head_dim,) for weight in (q_weight, k_weight)):
            raise ValueError(f"q_weight and k_weight must hold {head_dim} values")

    def allocate(self, q: Tensor, k: Tensor, *_: Tensor | None) -> list[Tensor]:
        return [_by_token(x) for x in (q, k)[: len(self.outputs)]]

    def reference(self, *operands: Any) -> list[Tensor]:
        q, k, q_weight, k_weight, cos, sin = operands[:6]
        results = []
        for x, weight in ((q, q_weight), (k, k_weight))[: 1 if self.only_q else 2]:
            value = self.norm.reference(x.float(), weight).to(x.dtype) if self.norm else x
            rotated = self._rotated(value[..., : self.rotary_dim], cos.float(), sin.float()).to(x.dtype)
            results.append(
                torch.cat([rotated, value[..., self.rotary_dim :]], -1) if self.rotary_dim else rotated
            )
        return results

    def _rotated(self, x: Tensor, *tables: Tensor) -> Tensor:
        if self.pairs == "unzipped":
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        repeats = x.shape[-1] // tables[0].shape[-1]
        if self.pairs == "interleaved":
            cos, sin = (table.repeat_interleave(repeats, -1) for table in tables)
            return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin
        (cos, sin), (low, high) = (table.tile(repeats) for table in tables), x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin


@dataclass(frozen=True)
class RopeCacheSpec(RopeSpec):
    """The rotated `k`, and `v`, go into caches of `[batch, heads, length, head_dim]` at `positions`."""

    op = "rope_cache"
    operands = f"{RopeSpec.operands}, Tensor v, Tensor positions, {CACHE_OPERANDS}"
    mutated = 2

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("q", "k_cache", "v_cache")

    @property
    def parts(self) -> tuple[str, ...]:
        return (*super().parts, "cache_write")

    def validate(self, *operands: Any) -> None:
        super().validate(*operands)
        k, (v, positions, *scales, k_cache, v_cache) = operands[1], operands[6:]
        on_one_device(k=[k], v=[v], positions=[positions], cache=[k_cache, v_cache])
        if (v.shape, v.dtype) != (k.shape, k.dtype):
            raise ValueError(f"v must match k, which is {k.dtype} {list(k.shape)}")
        validate_scales(k.dtype, k_cache, v_cache, *scales)
        if (
            v_cache.shape != k_cache.shape
            or k_cache.shape[:2] != k.shape[:2]
            or k_cache.shape[3] != k.shape[3]
        ):
            raise ValueError(f"the caches have shape {list(k_cache.shape)}, but k has {list(k.shape)}")
        if positions.shape != k.shape[2:3] or positions.dtype not in (torch.int32, torch.int64):
            raise ValueError("positions needs one integer for each token")

    def allocate(self, q: Tensor, *_: Tensor | None) -> list[Tensor]:
        return [_by_token(q)]

    def reference(self, *operands: Any) -> list[Tensor]:
        q, k = super().reference(*operands)
        v, positions, k_scale, v_scale, k_cache, v_cache = operands[6:]
        written = [k_cache.clone(), v_cache.clone()]
        for cache, new, scale in zip(written, (k, v), (k_scale, v_scale), strict=True):
            torch.ops.aten.index_put_(
                cache, [None, None, positions.long()], quantized(new, scale, cache.dtype)
            )
        return [q, *written]


def _by_token(x: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    return x.new_empty([batch, tokens, heads, head_dim]).transpose(1, 2)
