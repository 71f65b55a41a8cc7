"""What lies between the projections and attention: q/k norm, rotary embedding and the cache write."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.row.spec import Norm
from fusewright.ops.spec import Spec, on_one_device


@dataclass(frozen=True)
class RopeSpec(Spec):
    """`x * cos + cat(-x[half:], x[:half]) * sin` in fp32, for `[batch, heads, tokens, head_dim]` tensors.

    With `norm`, each head is first normalized and rounded to its dtype. `cos` and `sin` broadcast over
    heads, and serve both halves if they are half as wide. Outputs keep a token's heads together.
    """

    op = "rope"
    operands = "Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin"

    norm: Norm | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("q", "k")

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
        if head_dim % 2:
            raise ValueError(f"a head needs an even width, but is {head_dim} wide")
        fits = cos.dim() == 4 and cos.shape[0] in (1, batch) and cos.shape[1:3] == (1, tokens)
        if not fits or cos.shape[3] not in (head_dim, head_dim // 2) or sin.shape != cos.shape:
            raise ValueError(
                f"cos and sin are {list(cos.shape)} and {list(sin.shape)}, but q is {list(q.shape)}"
            )
        if (q_weight is None) != (k_weight is None):
            raise ValueError("q_weight and k_weight must be given together")
        if any(weight is not None and weight.shape != (head_dim,) for weight in (q_weight, k_weight)):
            raise ValueError(f"q_weight and k_weight must hold {head_dim} values")

    def allocate(self, q: Tensor, k: Tensor, *_: Tensor | None) -> list[Tensor]:
        return [_by_token(q), _by_token(k)]

    def reference(self, *operands: Any) -> list[Tensor]:
        q, k, q_weight, k_weight, cos, sin = operands[:6]
        repeats = q.shape[-1] // cos.shape[-1]
        cos, sin = cos.float().tile(repeats), sin.float().tile(repeats)
        results = []
        for x, weight in ((q, q_weight), (k, k_weight)):
            value = self.norm.reference(x.float(), weight).to(x.dtype) if self.norm else x
            low, high = value.chunk(2, -1)
            results.append((value * cos + torch.cat([-high, low], -1) * sin).to(x.dtype))
        return results


@dataclass(frozen=True)
class RopeCacheSpec(RopeSpec):
    """The rotated `k`, and `v`, go into caches of `[batch, heads, length, head_dim]` at `positions`."""

    op = "rope_cache"
    operands = f"{RopeSpec.operands}, Tensor v, Tensor positions, Tensor(a!) k_cache, Tensor(b!) v_cache"
    mutated = 2

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("q", "k_cache", "v_cache")

    @property
    def parts(self) -> tuple[str, ...]:
        return (*super().parts, "cache_write")

    def validate(self, *operands: Any) -> None:
        super().validate(*operands)
        k, (v, positions, k_cache, v_cache) = operands[1], operands[6:]
        on_one_device(k=[k], v=[v], positions=[positions], cache=[k_cache, v_cache])
        if v.shape != k.shape or {v.dtype, k_cache.dtype, v_cache.dtype} != {k.dtype}:
            raise ValueError(f"v and the caches must match k, which is {k.dtype} {list(k.shape)}")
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
        v, positions, k_cache, v_cache = operands[6:]
        return [q, k_cache.index_copy(2, positions.long(), k), v_cache.index_copy(2, positions.long(), v)]


def _by_token(x: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    return x.new_empty([batch, tokens, heads, head_dim]).transpose(1, 2)
