"""Draft, verify, accept. As in plain decoding, each step starts before the host has read the last."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import generation

from fusewright.runtime.in_place import unknown_input
from fusewright.runtime.request import Request, draw, start_copy
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.shapes import MAX_DRAFT_STEP
from fusewright.runtime.speculation import accept
from fusewright.runtime.speculation.drafter import Accepted, Drafter
from fusewright.runtime.speculation.length import DraftCounts, DraftLength, StepCost
from fusewright.runtime.speculation.steps import DraftSteps, widest_step
from fusewright.runtime.workspace import Workspace

# They read nothing but one row of scores, so all of a step's positions can pass through them at once.
WARPERS = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.SuppressTokensLogitsProcessor,
    generation.LogitNormalization,
)
WITHOUT_DRAFTS = "generate() decoded without drafts"


class _Step(NamedTuple):
    logits: Tensor  # [batch, width, vocabulary]
    hidden_states: Tensor | None
    probabilities: Tensor | None = None  # of its draft
    has_guess: bool = False


class Speculation:
    """For one call."""

    # Slots past the last token: a step's, and those of the one before, which is not known yet.
    slack = 2 * MAX_DRAFT_STEP

    def __init__(self, runner: ModelRunner, drafter: Drafter, cost: StepCost, space: Workspace) -> None:
        self._runner, self.drafter, self._cost, self._space = runner, drafter, cost, space
        self.counts = DraftCounts()

    def decode(self, request: Request, prompt: Any) -> bool:
        """From the outputs of the prompt. False, with nothing done, if the call's inputs allow no drafts."""
        runner, inputs = self._runner, request.decode_inputs(F.pad(request.ids, (0, 1)))
        if name := unknown_input(inputs, runner):
            request.model.forward.note_slow_path(f"{WITHOUT_DRAFTS}, because of its {name}")
            return False
        self._request = request
        # Other callbacks may read the ids or have a state. They get the calls of plain decoding, and no more.
        self._by_token = bool(request.other_criterion) or any(
            type(item) not in WARPERS for item in request.processors
        )
        self._outcome = accept.Outcome(self._space, len(request.ids), request.eos, request.pad)
        hidden = torch.cat(runner.hidden_states, 1) if runner.hidden_states else None
        runner.hidden_states.clear()
        with self.drafter.serving(request, inputs.get("position_ids"), hidden):
            most = min(self.drafter.most, widest_step(runner) - 1)
            self._steps = DraftSteps(runner, request.model, inputs, most + 1, self._space)
            self._length = DraftLength(self.drafter, most, self._cost, len(request.ids))
            self.counts, self._has_run = self._length.counts, False
            step: _Step | None = _Step(prompt.logits[:, -1:], None if hidden is None else hidden[:, -1:])
            while step:
                step = self._judge(step)
        self._steps.settle()
        return True

    def _judge(self, step: _Step) -> _Step | None:
        """Gives out the step's tokens, and returns the next step if any sequence goes on."""
        request, outcome, width = self._request, self._outcome, step.logits.shape[1]
        before, length, is_prompt, following = request.ids, request.length, not self._has_run, None
        room = max(request.max_ids - before.shape[1], 1)
        if room <= width:
            outcome.stops[:, int(room) - 1].fill_(True)
        start, span = 0, 1 if self._by_token else width
        while True:
            end = start + span
            logits, scores = self._choose(step, start, end)
            outcome.conclude(end)
            on_host = start_copy(outcome.summary)
            is_early = request.starts_early(is_prompt) and end == width and room > start + 1
            if is_early and length + width < request.max_positions:
                following = self._launch(step, before, length + width, room - start - 2)
            (summary,) = on_host()
            accepted, goes_on, guessed = summary[:3].tolist()
            count = min(accepted + 1, end)
            if not self._by_token:
                request.ids = torch.cat([before, outcome.chosen[:, :count]], 1)
                for index in range(count if request.config.return_dict_in_generate else 0):
                    request.keep_scores(logits[:, index].float().clone(), scores[:, index].float().clone())
            request.publish(summary[3:].view(len(before), -1)[:, start:count])
            if accepted < end:
                break
            start = end
        if not is_prompt:
            self._length.update(width - 1, accepted, bool(guessed) if step.has_guess else None)
        if goes_on:
            return following or self._launch(step, before, request.length, room - count - 1)
        if following is None and not is_prompt:
            self._steps.keep(outcome.count)
        return None

    def _choose(self, step: _Step, start: int, end: int) -> tuple[Tensor, Tensor]:
        """The tokens of these positions. Returns their logits and scores."""
        request, outcome = self._request, self._outcome
        logits = scores = step.logits[:, start:end].to(request.ids.device)
        if request.processors or request.config.do_sample or self._by_token:
            raw = logits.to(torch.float32, copy=True).flatten(0, 1)
            scores = request.processors(request.ids, raw).unflatten(0, logits.shape[:2])
            logits = raw.view(logits.shape)
        if request.config.do_sample:
            weights = scores.softmax(-1)
            if step.probabilities is not None and (last := min(end, step.logits.shape[1] - 1)) > start:
                drafted = (step.probabilities[:, start:last], outcome.inputs[:, start + 1 : last + 1])
                weights[:, : last - start] = accept.given_draft(weights[:, : last - start], *drafted)
            tokens = draw(weights)
        else:
            tokens = scores.argmax(-1)
        if self._by_token:
            if request.pad is not None:
                tokens = tokens.where(outcome.running[:, None], request.pad)
            request.append(tokens[:, 0], logits[:, 0], scores[:, 0])
            outcome.stops[:, start] |= request.criteria(request.ids, request.scores)
        outcome.chosen[:, start:end] = tokens
        return logits, scores

    def _launch(self, last: _Step, before: Tensor, length: int, room: float) -> _Step:
        """There are at most `length` tokens by now, and no more than `room` of a draft could be used."""
        outcome = self._outcome
        if self._has_run:
            self._steps.keep(outcome.count)
        self._has_run = True
        count, verified = self._length.choose(int(min(room, MAX_DRAFT_STEP)))
        if length + max(count, 1) > self._request.max_positions:  # past them, RoPE may depend on the step
            count = verified = 0
        accepted = Accepted(before, outcome.chosen, outcome.count, last.logits.shape[1], last.hidden_states)
        draft = self.drafter.draft(accepted, count)
        verified = min(verified, draft.tokens.shape[1]) if draft else 0
        outputs = self._steps.run(outcome.load(draft.tokens if draft else None, verified), length - 1)
        hidden = outputs.hidden_states if self.drafter.hidden_layers else None
        return _Step(outputs.logits, hidden, draft.probabilities if draft else None, draft is not None)
