"""Puts one op, under a CUDA graph, in the place of Transformers' usual processors and its draw."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from fusewright.compat.capture import DRAWING
from fusewright.ops.sample.spec import SampleSpec, Settings
from fusewright.ops.spec import TorchOp
from fusewright.reporting.site import Code, Reason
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


class Sampler:
    def __init__(self, select: Selector, space: Workspace) -> None:
        self._select, self._space = select, space

    def for_call(self, request: Request, logits: Tensor) -> Callable[[Tensor], Tensor] | None:
        """What gives each step's tokens from logits like these. Greedy needs none without a penalty."""
        draws, space = bool(request.config.do_sample), self._space
        if not (draws or any(type(processor) in _PROCESSORS for processor in request.processors)):
            return None
        settings = _settings(request, logits)
        if isinstance(settings, str):
            self._select(logits, draws, False, Reason(Code.UNSUPPORTED, settings))
            return None
        if (op := self._select(logits, draws, settings.penalty != 1, None)) is None:
            return None
        noise, seen = space.buffer("noise", *logits.shape, dtype=torch.float32) if draws else None, None
        if settings.penalty != 1:
            penalized = request.processors[0](request.ids, torch.ones_like(logits, dtype=torch.float32))
            seen = space.holding("seen", penalized != 1)
        held = space.buffer("settings", len(settings), dtype=torch.float32)
        held.copy_(torch.tensor(settings, dtype=torch.float32, device="cpu"), non_blocking=True)

        def sample(logits: Tensor) -> Tensor:
            if noise is not None:
                with DRAWING:
                    noise.exponential_()
            tokens: Tensor = space.call(_sample, op, space.holding("logits", logits), noise, seen, held)[0]
            return tokens

        return sample


def _sample(op: TorchOp, logits: Tensor, noise: Tensor | None, seen: Tensor | None, settings: Tensor) -> Any:
    (tokens,) = op(logits, noise, seen, settings, SampleSpec().encode())
    if seen is not None:
        seen.scatter_(1, tokens, True)
    return [tokens[:, 0]]


def _settings(request: Request, logits: Tensor) -> Settings | str:
    """Or else why the op cannot stand for the call's processors."""
    if request.scores is not None or request.logits is not None:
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
