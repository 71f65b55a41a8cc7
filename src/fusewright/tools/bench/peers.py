"""The settings of stock `torch.compile` that may be its best."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PEER_OPTIONS: dict[str, dict[str, Any]] = {"default": {}, "tuned": {"coordinate_descent_tuning": True}}
_MOST_FOR_BATCHED = 4  # `batched_mm` reads an expert once for each of its tokens


@dataclass(frozen=True)
class Peer:
    inductor: str
    experts: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.inductor, self.experts)))

    @property
    def options(self) -> dict[str, Any]:
        return PEER_OPTIONS[self.inductor]


def peers_for(variants: Sequence[str], has_experts: bool, tokens: int) -> list[Peer]:
    """`tokens` is the most that one call of the model takes."""
    experts: list[Any] = (
        ["grouped_mm", "batched_mm"][: 1 + (tokens <= _MOST_FOR_BATCHED)] if has_experts else [None]
    )
    return [Peer(variant, kind) for kind in experts for variant in variants]
