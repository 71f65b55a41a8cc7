"""Puts one op, under a CUDA graph, in the place of Transformers' usual processors and its draw."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation

from fusewright.compat.capture import DRAWING
from fusewright.ops.sample.spec import SampleSpec, Settings
from fusewright.ops.spec import TorchOp
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.cuda_graphs import Code as Captured
from fusewright.runtime.request import Request
from fusewright.runtime.workspace import Workspace

# In the order in which the op applies them, each with its setting.
_PROCESSORS = {
    generation.RepetitionPenaltyLogitsProcessor: "penalty",
    generation.TemperatureLogitsWarper: "temperature",
    generation.TopKLogitsWarper: "top_k",
    generation.TopPLogitsWarper: "top_p",
    generation.MinPLogitsWarper: "min_p",
}
_DEFAULTS = {"min_tokens_to_keep": 1, "filter_value": -math.inf}
_MOST_TOP_K = 256  # the kernel's passes grow with its square

# For logits like these, whether tokens are drawn and penalized, and why the call cannot use the op.
Selector = Callable[[Tensor, bool, bool, Reason | None], TorchOp | None]


class Choice(NamedTuple):
    """Gives each step's tokens, for one call. Without an op they are the likeliest."""

    space: Workspace
    op: TorchOp | None = None
    noise: Tensor | None = None
    seen: Tensor | None = None
    settings: Tensor | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        tokens: Tensor = self.then(logits, _flattened)[0]
        return tokens

    def then(self, logits: Tensor, code: Captured, *args: Any) -> Sequence[Any]:
        """Runs `code(tokens, *args)` in the same graph, with tokens of `[batch, 1]`."""
        if self.noise is not None:
            with DRAWING:
                self.noise.exponential_()
        operands = (self.space.holding("logits", logits), self.noise, self.seen, self.settings)
        return self.space.call(_choose, self.op, *operands, code, *args)


def _choose(
    op: TorchOp | None, logits: Tensor, noise: Tensor | None, seen: Tensor | None, settings: Tensor | None,
    code: Captured, *args: Any,
) -> Sequence[Any]:  # fmt: skip
    (tokens,) = op(logits, noise, seen, settings, SampleSpec().encode()) if op else [logits.argmax(1, True)]
    if seen is not None:
        seen.scatter_(1, tokens, True)
    return code(tokens, *args)


def _flattened(tokens: Tensor) -> list[Tensor]:
    return [tokens[:, 0]]


class Sampler:
    def __init__(self, select: Selector, space: Workspace) -> None:
        self._select, self._space = select, space

    def for_call(self, request: Request, logits: Tensor) -> Choice | None:
        """For logits like these. `None` leaves the choice to Transformers' code."""
        draws, space = bool(request.config.do_sample), self._space
        settings = _settings(request, logits)
        if isinstance(settings, str):
            if draws or any(type(processor) in _PROCESSORS for processor in request.processors):
                self._select(logits, draws, False, Reason(Code.UNSUPPORTED, settings))
            return None
        if (op := self._select(logits, draws, settings.penalty != 1, None)) is None:
            return None if draws or request.processors else Choice(space)
        noise, seen = space.buffer("noise", *logits.shape, dtype=torch.float32) if draws else None, None
        if settings.penalty != 1:
            penalized = request.processors[0](request.ids, torch.ones_like(logits, dtype=torch.float32))
            seen = space.holding("seen", penalized != 1)
        held = space.buffer("settings", len(settings), dtype=torch.float32)
        held.copy_(torch.tensor(settings, dtype=torch.float32, device="cpu"), non_blocking=True)
        return Choice(space, op, noise, seen, held)


def _settings(request: Request, logits: Tensor) -> Settings | str:
    """Or else why the op cannot stand for the call's processors."""
    if request.keeps_scores:
        return "the call returns its scores or logits"
    if logits.device != request.ids.device:
        return "the logits are on another device than the ids"
    values, later = {}, iter(_PROCESSORS)
    for processor in request.processors:
        is_usual = all(getattr(processor, name, usual) == usual for name, usual in _DEFAULTS.items())
        if (ignored := getattr(processor, "prompt_ignore_length", None)) is not None:
            is_usual &= bool(torch.as_tensor(ignored).max() <= request.ids.shape[1])
        if type(processor) not in later or not is_usual:
            return f"the call has a {type(processor).__name__} that the op lacks"
        name = _PROCESSORS[type(processor)]
        values[name] = getattr(processor, name)
    if values.get("top_k", 0) >= logits.shape[1]:
        del values["top_k"]
    return f"top_k is above {_MOST_TOP_K}" if values.get("top_k", 0) > _MOST_TOP_K else Settings(**values)
