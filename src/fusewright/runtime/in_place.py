"""Decoding in which one small graph chooses each token, and moves the step's inputs on where they lie.

They get the values that Transformers' own code would give them, for which it takes some 25 launches a step.
"""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.models.modules import origin
from fusewright.runtime.media import without_media_layout
from fusewright.runtime.request import Request, start_copy
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.sampling import Choice

_PER_STEP = ("input_ids", "position_ids", "attention_mask")


def unknown_input(inputs: dict[str, Any], runner: ModelRunner) -> str | None:
    """Of a decode step, one from which those of later steps do not follow."""
    inputs = without_media_layout(inputs)
    if inputs.get(CACHE_ARGUMENT) is not runner.cache:
        return "cache"
    if getattr(inputs.get("attention_mask"), "shape", ())[1:] != (runner.cache.cursor.length + 1,):
        return "attention_mask"
    others = (name for name, item in inputs.items() if not isinstance(item, int | float | str | None))
    return next((name for name in others if name not in (*_PER_STEP, CACHE_ARGUMENT)), None)


def decode_in_place(request: Request, runner: ModelRunner, logits: Tensor, choice: Choice | None) -> bool:
    """From the prompt's last logits. False, with nothing done, if the call needs Transformers' steps."""
    if request.keeps_scores or runner.has_foreign_model:  # which may keep an input, and has its own note
        return False
    if choice is None:
        names = (origin(processor)[1] for processor in request.processors)
        return _declined(request, runner, ", ".join(names) or "Transformers' sampling")
    if name := request.other_criterion or request.steps.overridden():
        return _declined(request, runner, name)
    inputs = without_media_layout(request.decode_inputs(logits.new_zeros(len(logits), 1, dtype=torch.int64)))
    if name := unknown_input(inputs, runner):
        return _declined(request, runner, name)
    steps, start, given = _Steps(request, runner, inputs, choice), request.length, list[Tensor]()
    eos, running = functools.cache(start_copy(request.eos)), list(range(len(logits)))
    for count in itertools.count(1):
        on_host = start_copy(steps.choose(logits, start + count))
        has_room = request.ids.shape[1] + count < request.max_ids
        is_early = has_room and request.starts_early(count == 1) and start + count < request.max_positions
        following = steps.run() if is_early else None
        given += on_host()
        request.publish(given[-1])
        tokens, ends = given[-1].tolist(), eos()[0].tolist()
        running = [row for row in running if tokens[row][0] not in ends]
        if not (has_room and running):
            break
        if start + count > request.max_positions:  # for Transformers' warning, which reads only the length
            request.criteria(given[-1].expand(-1, request.ids.shape[1] + count), None)
        logits = steps.run() if following is None else following
    request.ids = torch.cat([request.ids, torch.cat(given, 1).to(request.ids.device, non_blocking=True)], 1)
    return True


def _declined(request: Request, runner: ModelRunner, name: str) -> bool:
    if runner.graphs and not runner.foreign:  # which has a note of its own
        request.model.forward.note_slow_path(f"generate() prepares each step on the host, because of {name}")
    return False


class _Steps:
    """Unlike `DraftSteps`, it keeps the mask exact, so it serves models that count positions from it."""

    def __init__(self, request: Request, runner: ModelRunner, inputs: dict[str, Any], choice: Choice) -> None:
        """`inputs` are for the step that follows the prompt, but for its token."""
        self._model, self._runner, self._choice, self._capacity = request.model, runner, choice, 0
        self._slots = runner.cache.cursor.slots.resize_(1).fill_(runner.cache.cursor.length - 1)
        positions, space, batch = inputs.get("position_ids"), choice.space, len(request.ids)
        # From slots to positions, which are made anew for each step, since a model may change its inputs.
        self._shifts = (
            None if positions is None else space.holding("shifts", positions - runner.cache.cursor.length)
        )
        self._inputs = inputs
        self._padding: tuple[Tensor, ...] = ()
        if request.pad is not None and batch > 1:  # a lone sequence takes no step after its end
            running = space.buffer("running", batch, 1, dtype=torch.bool).fill_(True)
            self._padding = (running, space.holding("eos", request.eos), space.holding("pad", request.pad))
        runner.is_placed = True

    def choose(self, logits: Tensor, length: int) -> Tensor:
        """The tokens with which the sequences have this length. The next choice overwrites them."""
        self._runner.reserve(length)
        if self._capacity != self._runner.cache.capacity:
            self._capacity, mask = self._runner.cache.capacity, self._inputs["attention_mask"]
            self._inputs["attention_mask"] = F.pad(mask, (0, self._capacity - mask.shape[1]))
            own = {name: self._inputs[name] for name in _PER_STEP if self._inputs.get(name) is not None}
            self._inputs |= self._runner.in_decode_buffers(own)
        given = (*map(self._inputs.get, _PER_STEP), self._slots, self._shifts, *self._padding)
        self._choice.then(logits, _advance, *given)
        tokens: Tensor = self._inputs["input_ids"]
        return tokens

    def run(self) -> Tensor:
        logits: Tensor = self._model(**self._inputs).logits[:, -1]
        return logits


def _advance(
    tokens: Tensor, ids: Tensor, positions: Tensor | None, mask: Tensor, slots: Tensor, shifts: Tensor | None,
    *padding: Tensor,
) -> tuple[()]:  # fmt: skip
    if padding:
        running, eos, pad = padding
        torch.where(running, tokens, pad, out=ids)
        running &= (ids != eos).all(1, keepdim=True)
    else:
        ids.copy_(tokens)
    mask.index_fill_(1, slots.add_(1), 1)
    if shifts is not None:
        torch.add(shifts, slots, out=positions)
    return ()
