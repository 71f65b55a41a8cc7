"""Drafts from a smaller model with the same vocabulary, on a runner of its own."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from fusewright.compat.transformers import CACHE_ARGUMENT, Generation, max_positions
from fusewright.runtime.in_place import unknown_input
from fusewright.runtime.request import Request, draw
from fusewright.runtime.runner import ModelRunner, extended
from fusewright.runtime.speculation.drafter import Accepted, Draft, Drafter
from fusewright.runtime.speculation.length import StepCost
from fusewright.runtime.speculation.loop import WARPERS, Speculation
from fusewright.runtime.speculation.steps import DraftSteps, widest_step
from fusewright.runtime.workspace import Workspace


class Assistant(Drafter):
    """One step over the accepted tokens gives the first token of a draft. It peeks at the others."""

    def __init__(self, model: Any, runner: ModelRunner, cost: StepCost, space: Workspace, most: int) -> None:
        self._model, self._runner, self._cost, self._space, self.most = model, runner, cost, space, most

    def cost(self, count: int) -> float:
        """With the tokens that it has missed while no draft was wanted."""
        missed = self._behind / self._width * self._cost(self._batch, self._width)
        return count and missed + self._cost(self._batch, 2) + (count - 1) * self._cost(self._batch, 1)

    @contextlib.contextmanager
    def serving(
        self, request: Request, positions: Tensor | None, hidden_states: Tensor | None
    ) -> Iterator[None]:
        self._batch, self._behind, self._request = len(request.ids), 0, request
        self._warpers = LogitsProcessorList(item for item in request.processors if type(item) in WARPERS)
        self._steps: DraftSteps | None = None
        self._blank = getattr(request.model.get_input_embeddings(), "padding_idx", None)
        self._max_positions = max_positions(self._model)
        sizes = (request.ids.shape[1], request.config.max_length + Speculation.slack)
        with self._runner.serving(self._batch, max(sizes[0], 1), sizes[1], request.callbacks):
            self._width = widest_step(self._runner)
            self.most = min(self.most, self._width - 1)
            yield

    def _prefill(self, ids: Tensor) -> DraftSteps | None:
        model, request, steps = self._model, self._request, Generation(self._model)
        mask = request.model_kwargs["attention_mask"][:, request.length - request.ids.shape[1] :]
        mask = torch.cat([mask, mask.new_ones(ids.shape)], 1)[:, : ids.shape[1]]
        kwargs = steps.text_inputs(ids, mask) | {CACHE_ARGUMENT: self._runner.cache}
        kwargs = steps.advance(steps.prefill(ids, request.config, kwargs), kwargs)
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs)
        if name := unknown_input(inputs, self._runner):
            request.model.forward.note_slow_path(f"the assistant gave no drafts, because of its {name}")
            self._max_positions = 0
            return None
        return DraftSteps(self._runner, model, inputs | {"return_dict": True}, self._width, self._space)

    def draft(self, accepted: Accepted, count: int) -> Draft | None:
        known, width = accepted.before.shape[1], max(accepted.width, 2)
        if self._steps and not self._behind:
            self._read = known
        if count == 0 or not 0 < known <= self._max_positions - width - count:
            self._behind = known + 1 - self._read if self._steps else 0
            return None
        if self._steps is None:
            self._steps, self._read = self._prefill(accepted.before), known
        if (steps := self._steps) is None:
            return None
        for first in range(self._read, known, self._width):
            missed = accepted.before[:, first : first + self._width]
            steps.run(extended(missed, self._width), first)
            steps.keep(accepted.kept.new_full([1], missed.shape[1]))
        self._behind = 0
        logits = steps.run(accepted.tokens[:, :width], known).logits.index_select(1, accepted.kept - 1)
        steps.keep(accepted.kept)
        drafted = [self._pick(logits)]
        for index in range(count - 1):
            drafted.append(self._pick(steps.peek(drafted[-1].tokens, known + width, index).logits))
        tokens, probabilities = zip(*drafted, strict=True)
        return Draft(torch.cat(tokens, 1), None if probabilities[0] is None else torch.cat(probabilities, 1))

    def _pick(self, logits: Tensor) -> Draft:
        if self._blank is not None:  # as in `extended`
            logits[..., self._blank].fill_(-math.inf)
        if not self._request.config.do_sample:
            return Draft(logits.argmax(-1))
        scores = self._warpers(self._request.ids, logits[:, 0].float().nan_to_num())
        probabilities = scores.softmax(-1)[:, None]
        return Draft(draw(probabilities), probabilities)
