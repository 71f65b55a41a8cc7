"""Prompt lookup: the draft is what followed the last tokens where they occurred before."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fusewright.runtime.request import Request
from fusewright.runtime.shapes import MAX_DRAFT_STEP
from fusewright.runtime.speculation.drafter import Accepted, Draft, Drafter
from fusewright.runtime.workspace import Workspace

DEFAULT_NGRAM, _LONGEST_NGRAM = 8, 32


class PromptLookup(Drafter):
    def __init__(self, space: Workspace, most: int, ngram: int) -> None:
        self._space, self.most, self._ngram = space, most, min(ngram, _LONGEST_NGRAM)

    def cost(self, count: int) -> float:
        return 0.0

    @contextlib.contextmanager
    def serving(
        self, request: Request, positions: Tensor | None, hidden_states: Tensor | None
    ) -> Iterator[None]:
        self._length = self._space.buffer("length", 1).fill_(self._ngram + request.ids.shape[1])
        self._tokens = self._space.buffer("looked up", len(request.ids), MAX_DRAFT_STEP)
        self._hold(request.ids)
        yield

    def _hold(self, ids: Tensor) -> None:
        size = 1 << (self._ngram + ids.shape[1] + 512).bit_length()
        self._history = self._space.buffer("history", len(ids), size).fill_(-1)
        self._history[:, self._ngram : self._ngram + ids.shape[1]] = ids

    def draft(self, accepted: Accepted, count: int) -> Draft:
        if self._ngram + accepted.before.shape[1] + MAX_DRAFT_STEP > self._history.shape[1]:
            self._hold(accepted.before)
        self._space.call(
            _look_up, self._history, self._length, accepted.tokens, accepted.kept, self._tokens, self._ngram
        )
        return Draft(self._tokens)


def _look_up(
    history: Tensor, length: Tensor, new: Tensor, count: Tensor, out: Tensor, ngram: int
) -> tuple[()]:
    """The longest match wins, and of those the latest. A draft that reaches the end repeats itself."""
    size, steps = history.shape[1], torch.arange(history.shape[1], device=history.device)
    history.index_copy_(1, length + steps[: new.shape[1]], new)
    length += count
    last = history.index_select(1, length + (steps[:ngram] - ngram))
    matches = ((history.unfold(1, ngram, 1) == last[:, None]) * (size << steps[:ngram])).sum(2)
    follows = torch.arange(ngram, size + 1, device=history.device)
    start = ((matches + follows) * (follows < length)).amax(1, keepdim=True) % size
    torch.gather(history, 1, start + steps[: out.shape[1]] % (length - start), out=out)
    return ()
