"""A runner's steps at a position that only the GPU knows, so that the host need not wait for each outcome."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.runtime.media import without_media_layout
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.shapes import MAX_DRAFT_STEP
from fusewright.runtime.workspace import Workspace

_MOST_HISTORY = 2**32  # bytes of recurrent states


def widest_step(runner: ModelRunner) -> int:
    """In tokens, each of which needs a copy of all recurrent states."""
    size = sum(state.nbytes for state in runner.cache.recurrent_states())
    return min(max(_MOST_HISTORY // max(size, 1), 2), MAX_DRAFT_STEP)


class DraftSteps:
    """Rolling back is not advancing: later steps overwrite what was not kept, and never attend to it."""

    def __init__(
        self,
        runner: ModelRunner,
        forward: Callable[..., Any],
        inputs: dict[str, Any],
        width: int,
        space: Workspace,
    ) -> None:
        """`inputs` are for the step that would follow the prompt. No step has more than `width` tokens."""
        self._runner, self._cache, self._forward, self._space = runner, runner.cache, forward, space
        self._inputs, length = without_media_layout(inputs), runner.cache.cursor.length
        self._start = space.buffer("start", 1).fill_(length)
        self._offsets = torch.arange(MAX_DRAFT_STEP, device=space.device)
        positions = inputs.get("position_ids")
        self._shifts = None if positions is None else positions[..., :1] - length  # from slots to positions
        self._in_histories = False  # they hold the kept state, and not the layers' own tensors
        states = self._cache.recurrent_states()
        self._recurrent = (self._cache.cursor.real, *states, *self._cache.histories)
        for history, state in zip(self._cache.histories, states, strict=True):
            history.resize_(max(width, 2), *state.shape)
        runner.is_placed = True

    def run(self, tokens: Tensor, before: int) -> Any:
        """The model's outputs for `tokens`, which follow those that were kept: at most `before`."""
        verifies = tokens.shape[1] > 1
        if not verifies:
            self.settle()
        elif not self._in_histories and self._cache.histories:
            self._space.call(_into_histories, *self._recurrent)
        self._in_histories = verifies
        return self._step(tokens, before, 0)

    def keep(self, count: Tensor) -> None:
        """So many of the tokens of the last `run`."""
        self._start += count
        if self._cache.histories:
            self._cache.cursor.real.copy_(count)

    def peek(self, token: Tensor, before: int, index: int) -> Any:
        """The outputs for the `index`th token after those kept, which leaves no trace.

        It follows `keep` of a `run` of several tokens, and the peeks before it.
        """
        if index == 0 and self._cache.histories:
            self._space.call(_out_of_histories, *self._recurrent)
        return self._step(token, before, index)

    def settle(self) -> None:
        """Leaves the cache as plain decoding would have."""
        if self._in_histories and self._cache.histories:
            self._space.call(_out_of_histories, *self._recurrent)
        self._in_histories = False
        self._cache.set_verifying(False)

    def _step(self, tokens: Tensor, before: int, skipped: int) -> Any:
        cache, width, mask = self._cache, tokens.shape[1], self._inputs["attention_mask"]
        self._runner.reserve(before + skipped + width)
        if mask.shape[1] != cache.capacity:  # causality hides the slots that are not filled yet
            self._inputs = self._inputs | {
                "attention_mask": F.pad(mask, (0, cache.capacity - mask.shape[1]), value=1)
            }
        cache.set_verifying(width > 1)
        slots = cache.cursor.slots.resize_(width)
        torch.add(self._offsets[skipped : skipped + width], self._start, out=slots)
        own: dict[str, Any] = {"input_ids": tokens}
        if self._shifts is not None:
            own["position_ids"] = self._shifts + slots
        if width > 1 and "logits_to_keep" in self._inputs:
            own["logits_to_keep"] = 0
        return self._forward(**self._inputs | own)


def _into_histories(kept: Tensor, *tensors: Tensor) -> tuple[()]:
    states, histories = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    torch._foreach_copy_([history[0] for history in histories], states)
    kept.fill_(1)
    return ()


def _out_of_histories(kept: Tensor, *tensors: Tensor) -> tuple[()]:
    slot = kept - 1
    for state, history in zip(tensors, tensors[len(tensors) // 2 :], strict=False):
        torch.index_select(history, 0, slot, out=state[None])
    return ()
