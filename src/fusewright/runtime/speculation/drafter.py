"""What the loop asks of a source of drafts. A bad draft costs time, and never changes the output."""

import contextlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from fusewright.runtime.request import Request


class Accepted(NamedTuple):
    """The outcome of the last step, which the host has not read yet."""

    before: Tensor  # the ids before it
    tokens: Tensor  # [batch, MAX_DRAFT_STEP], of which the first `kept` are new
    kept: Tensor  # [1], from 1 to `width`
    width: int
    hidden_states: Tensor | None  # [batch, width, size], each from the position that gave its token


class Draft(NamedTuple):
    tokens: Tensor  # [batch, count]
    probabilities: Tensor | None = None  # that they were drawn from; None if they were not drawn


class Drafter(ABC):
    most: int  # tokens in a draft
    hidden_layers: tuple[int, ...] = ()  # the indices into the model's `hidden_states` that it needs

    @abstractmethod
    def cost(self, count: int) -> float:
        """Of drafting so many tokens now, in the units of `StepCost`."""

    @abstractmethod
    def serving(
        self, request: Request, positions: Tensor | None, hidden_states: Tensor | None
    ) -> contextlib.AbstractContextManager[None]:
        """Follows the prompt's prefill. `positions` are those of the first new token."""

    @abstractmethod
    def draft(self, accepted: Accepted, count: int) -> Draft | None:
        """Called after every step, also for no tokens. It may give fewer or more, and must not wait."""
