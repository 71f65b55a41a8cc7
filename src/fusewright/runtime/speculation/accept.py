"""Decides on the GPU how much of a draft stays.

A token is chosen at each position as plain decoding would, and the step's tokens stay up to the first that
differs from the draft, in any sequence. So the sequences of a batch keep one length.
"""

import torch
from torch import Tensor

from fusewright.runtime.shapes import MAX_DRAFT_STEP
from fusewright.runtime.workspace import Workspace

_NO_TOKEN = -1


def given_draft(target: Tensor, drafted: Tensor, tokens: Tensor) -> Tensor:
    """Rejection sampling (Leviathan et al., 2023) as one distribution, for `tokens` drawn from `drafted`.

    A token stays with probability `min(1, target / drafted)`, and else one comes from what `target` has more
    of. For a draft that was not drawn, that is `target` itself.
    """
    own = tokens[..., None]
    stays = (target.gather(-1, own) / drafted.gather(-1, own)).nan_to_num().clamp_max(1)  # a pad is not drawn
    excess = (target - drafted).clamp_min(0)
    excess = excess.where(excess.sum(-1, keepdim=True) > 0, target)  # equal but for rounding
    return (excess * ((1 - stays) / excess.sum(-1, keepdim=True))).scatter_add(-1, own, stays)


class Outcome:
    """A step's tensors. The host sets `chosen`, and `stops` where a criterion has ended a sequence."""

    def __init__(self, space: Workspace, batch: int, eos: Tensor, pad: Tensor | None) -> None:
        self._space, self._eos = space, space.holding("eos", eos)
        self._pad = None if pad is None else space.holding("pad", pad)
        self.chosen = space.buffer("chosen", batch, MAX_DRAFT_STEP).zero_()
        self.stops = space.buffer("stops", batch, MAX_DRAFT_STEP, dtype=torch.bool).zero_()
        self.count = space.buffer("count", 1)
        # The step's tokens, the last one kept and then the draft.
        self.inputs = space.buffer("inputs", batch, MAX_DRAFT_STEP + 1).fill_(_NO_TOKEN)
        self._guess = space.buffer("guess", batch).fill_(_NO_TOKEN)
        self._alive = space.buffer("alive", batch, dtype=torch.bool).fill_(True)  # as the step began
        self.running = space.buffer("running", batch, dtype=torch.bool).fill_(True)
        self.summary = space.buffer("summary", 3 + batch * MAX_DRAFT_STEP)

    def conclude(self, end: int) -> None:
        """From the first `end` positions. `summary` is then the draft's tokens that were accepted, whether
        any sequence goes on, whether the draft's first token was right, and `chosen`.
        """
        given = (self.inputs, self._guess, self._alive, self._eos, self._pad)
        self._space.call(
            _conclude, self.chosen, self.stops, *given, self.count, self.running, self.summary, end
        )

    def load(self, draft: Tensor | None, verified: int) -> Tensor:
        """Begins the next step, and returns its tokens."""
        if draft is not None:
            self.inputs[:, 1 : 1 + draft.shape[1]] = draft
        given = (self.chosen, self.count, self.running, self._pad)
        self._space.call(_load, *given, self.inputs, self._guess, self._alive, self.stops, verified)
        return self.inputs[:, : 1 + verified]


def _conclude(
    chosen: Tensor, stops: Tensor, inputs: Tensor, guess: Tensor, alive: Tensor, eos: Tensor,
    pad: Tensor | None, count: Tensor, running: Tensor, summary: Tensor, end: int,
) -> tuple[()]:  # fmt: skip
    tokens = chosen[:, :end]
    goes_on = ((stops[:, :end] | (tokens[:, :, None] == eos).any(2)).cumsum(1) == 0) & alive[:, None]
    if pad is not None:
        tokens.copy_(tokens.where(torch.cat([alive[:, None], goes_on[:, :-1]], 1), pad))
    agrees = (tokens == inputs[:, 1 : end + 1]).all(0) & goes_on.any(0)
    accepted = agrees.cumprod(0).sum(0, keepdim=True)
    last = accepted.clamp_max(end - 1)
    torch.add(last, 1, out=count)
    torch.index_select(goes_on, 1, last, out=running[:, None])
    guessed = (tokens[:, 0] == guess).all(0, keepdim=True)
    torch.cat([accepted, running.any(0, keepdim=True), guessed, chosen.flatten()], out=summary)
    return ()


def _load(
    chosen: Tensor, count: Tensor, running: Tensor, pad: Tensor | None,
    inputs: Tensor, guess: Tensor, alive: Tensor, stops: Tensor, verified: int,
) -> tuple[()]:  # fmt: skip
    inputs[:, :1] = chosen.index_select(1, count - 1)
    if pad is not None and len(inputs) > 1:  # a sequence that has ended holds no other back
        inputs[:, 1:] = inputs[:, 1:].where(running[:, None], pad)
    guess.copy_(inputs[:, 1])
    inputs[:, 1 + verified].fill_(_NO_TOKEN)
    alive.copy_(running)
    stops.zero_()
    return ()
