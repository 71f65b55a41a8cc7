"""Ops for a step of one token, in which a launch costs more than the work of a small kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.base import Spec
from fusewright.definitions.linear import LinearSpec
from fusewright.definitions.rope import RopeCacheSpec
from fusewright.definitions.row import RowSpec


@dataclass(frozen=True)
class NormLinearSpec(Spec):
    """`row`, a norm with a plain output, and then `linear`, on a single token.

    The normalised row is no output, and a provider need not round it.
    """

    op = "norm_linear"
    operands = "Tensor x, Tensor? residual, Tensor? norm_weight, Tensor[] weights, Tensor[] biases"

    row: RowSpec
    linear: LinearSpec

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.row.outputs

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.row.parts, *self.linear.parts)

    def validate(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
    ) -> None:
        self.row.validate(x, residual, weight, None, None)
        self.linear.validate(x, None, weights, (), biases)
        if x.numel() != x.shape[-1]:
            raise ValueError(f"x must hold one token, but has shape {list(x.shape)}")

    def allocate(self, x: Tensor, _: Any, __: Any, weights: Sequence[Tensor], *___: Any) -> list[Tensor]:
        return [*self.linear.allocate(x, None, weights), *self.row.allocate(x)[1:]]

    def reference(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
    ) -> list[Tensor]:
        normalised, *total = self.row.reference(x, residual, weight, None, None)
        return [*self.linear.reference(normalised, None, weights, (), biases), *total]


@dataclass(frozen=True)
class RopeAttentionSpec(Spec):
    """`rope`, with its cache write, and then `attention` over that cache, for one token of each sequence."""

    op = "rope_attention"
    operands = RopeCacheSpec.operands.replace("Tensor(a!)", "Tensor? mask, Tensor? sinks, Tensor(a!)")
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
        *heads, mask, sinks, k_cache, v_cache = operands
        self.rope.validate(*heads, k_cache, v_cache)
        self.attention.validate(heads[0], k_cache, v_cache, mask, sinks)
        if heads[0].shape[2] != 1 or self.attention.causal:
            raise ValueError(f"q must hold one token of each sequence, but has shape {list(heads[0].shape)}")

    def allocate(self, *operands: Any) -> list[Tensor]:
        return self.attention.allocate(operands[0], *operands[-2:])

    def reference(self, *operands: Any) -> list[Tensor]:
        *heads, mask, sinks, k_cache, v_cache = operands
        q, *caches = self.rope.reference(*heads, k_cache, v_cache)
        return [*self.attention.reference(q, caches[0], caches[1], mask, sinks), *caches]
