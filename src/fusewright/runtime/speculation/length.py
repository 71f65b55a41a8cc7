"""Chooses each draft's length from the recent acceptance rate, and from what a step costs.

The costs are estimated and not timed, so that a seed gives the same text again, and all ranks agree.
"""

import math
from dataclasses import dataclass

import torch

from fusewright.models.weights import WeightBytes
from fusewright.runtime.speculation.drafter import Drafter

# What a layer's launches take beside reading its weights, in bytes, for one token and for several.
_LAYER_LATENCY = (48e6, 72e6)
# The tokens in a step whose arithmetic takes as long as reading the weights.
_BREAK_EVEN = {"cuda": 128, "cpu": 8}
_USUAL_SHARE = 1 / 8  # of the experts that a token reads, where the configuration does not say
_LENGTHS = (1, 3, 7)  # below the longest; each has a CUDA graph of its own
_MEMORY = 0.75  # of the rates, from one step to the next
_GUESSING = 0.015  # the share of the time for drafts that are scored but not verified
_MARGIN = 1.03  # what is closer than this is not worth a change of graph


class StepCost:
    """In bytes that could be read meanwhile."""

    def __init__(self, weights: WeightBytes, layers: int, device: torch.device) -> None:
        self._dense, self._experts = weights.dense, sum(weights.experts.values())
        self._hit = weights.share or _USUAL_SHARE
        self._layers, self._break_even = layers, _BREAK_EVEN.get(device.type, _BREAK_EVEN["cuda"])

    def __call__(self, batch: int, width: int) -> float:
        tokens = batch * width
        read = self._dense + self._experts * (1 - (1 - self._hit) ** tokens)
        multiplied = (self._dense + self._experts * self._hit) * tokens / self._break_even
        return read + multiplied + self._layers * _LAYER_LATENCY[width > 1]


@dataclass
class DraftCounts:
    """Of one call. A batch advances as far as all its sequences have accepted."""

    steps: int = 0  # after the prompt's
    drafted: int = 0  # tokens that were verified, for each sequence
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.drafted, 1)


class DraftLength:
    """Hits come in runs, so a draft's first token has another rate than those after a hit."""

    def __init__(self, drafter: Drafter, most: int, cost: StepCost, batch: int) -> None:
        self._drafter, self._costs, longer = drafter, {0: cost(batch, 1)}, math.inf
        for count in sorted({most, *(n for n in _LENGTHS if n < most)} - {0}, reverse=True):
            if (own := cost(batch, count + 1) + drafter.cost(count)) * _MARGIN < longer:
                self._costs[count], longer = cost(batch, count + 1), own
        self._first, self._later = [1.2, 2.0], [0.0, 0.0]  # hits and tries
        self._idle = 0  # steps since a draft
        self.counts = DraftCounts()

    def choose(self, room: int) -> tuple[int, int]:
        """The tokens to draft, and of those to verify. More than `room` are of no use."""
        first = self._first[0] / self._first[1]
        later = min((self._later[0] + max(first, 0.6)) / (self._later[1] + 1), 0.99)

        def speed(count: int) -> float:
            gain = first * (1 - later ** min(count, room)) / (1 - later)
            return (1 + gain) / ((self._costs[count] + self._drafter.cost(count)) * (_MARGIN if count else 1))

        best = max(self._costs, key=speed)
        self._idle += 1
        if best or self._drafter.cost(1) <= _GUESSING * self._idle * self._costs[0]:
            self._idle = 0
            return max(best, 1), best
        return 0, 0

    def update(self, verified: int, accepted: int, guessed: bool | None) -> None:
        """`guessed` is whether the first token of the step's draft was right, if it had one."""
        self.counts.steps += 1
        self.counts.drafted += verified
        self.counts.accepted += accepted
        if guessed is not None:
            later = (accepted - 1, min(accepted, verified - 1)) if accepted else (0, 0)
            self._first = [_MEMORY * old + new for old, new in zip(self._first, (guessed, 1), strict=True)]
            self._later = [_MEMORY * old + new for old, new in zip(self._later, later, strict=True)]
