"""One call of `generate`, as Transformers has prepared it, and what it has given so far."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, PreTrainedModel

from fusewright.compat.capture import DRAWING
from fusewright.compat.transformers import Generation, max_positions
from fusewright.models.modules import origin

_LONG_PROMPT = 2048


class EarlyStop(MaxLengthCriteria):
    """Ends a call early, which keeps the cache of its `max_length`, and so that size's CUDA graphs."""


_LIMITS = (MaxLengthCriteria, EarlyStop)


class Request:
    def __init__(
        self,
        model: PreTrainedModel,
        ids: Tensor,
        processors: Any,
        criteria: Any,
        streamer: Any,
        config: Any,
        model_kwargs: dict[str, Any],
        cached: int,
    ) -> None:
        """`model.forward` is a `ShapedForward`. The user's cache holds the first `cached` tokens."""
        self.model, self.ids, self.config, self.model_kwargs = model, ids, config, model_kwargs
        self.processors, self.criteria, self.streamer = processors, criteria, streamer
        self.steps = Generation(model)
        embeds, mask = model_kwargs.get("inputs_embeds"), model_kwargs.get("attention_mask")
        given = (ids if embeds is None else embeds).shape[1]
        length = self.steps.mask_length(config, mask) or given if cached else given
        if length <= cached or length not in (given, cached + given):
            raise ValueError(
                f"the cache holds {cached} tokens, the prompt {given} and its mask {length}; give the "
                "whole conversation with at least one new token, or the new tokens with the whole mask"
            )
        self._is_long = len(ids) * (length - cached) >= _LONG_PROMPT
        self._unseen = length - ids.shape[1]  # tokens without ids
        self.max_length = self._unseen + config.max_length
        self.max_positions = max_positions(model)
        if mask is None:
            model_kwargs["attention_mask"] = ids.new_ones(len(ids), length)
        self.pad = (
            self.steps.pad_token(config) if any(hasattr(item, "eos_token_id") for item in criteria) else None
        )
        limits = [item for item in criteria if type(item) in _LIMITS]
        self._ends = [item for item in criteria if type(item) is EosTokenCriteria]
        self.max_ids = min((item.max_length for item in limits), default=math.inf)
        others = (item for item in criteria if type(item) not in (*_LIMITS, EosTokenCriteria))
        self.other_criterion = next((origin(item)[1] for item in others), None)
        self.running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        self.runs_ahead = False  # a step may start before the host knows that it is needed
        self.scores: tuple[Tensor, ...] | None = (
            () if config.return_dict_in_generate and config.output_scores else None
        )
        self.logits: tuple[Tensor, ...] | None = (
            () if config.return_dict_in_generate and config.output_logits else None
        )

    @property
    def length(self) -> int:
        """Of all tokens so far."""
        return self._unseen + self.ids.shape[1]

    @functools.cached_property
    def eos(self) -> Tensor:
        """The tokens that end a sequence, or else one that is never chosen."""
        given = [item.eos_token_id.to(self.ids.device).flatten() for item in self._ends]
        return torch.cat(given) if given else self.ids.new_full([1], -1)

    @property
    def keeps_scores(self) -> bool:
        return self.scores is not None or self.logits is not None

    @property
    def callbacks(self) -> list[Any]:
        return [*self.processors, *self.criteria, *([] if self.streamer is None else [self.streamer])]

    def starts_early(self, is_prompt: bool) -> bool:
        """Whether the next step may. The first passes Dynamo's guards, which only a long prefill hides."""
        return self.runs_ahead and (self._is_long or not is_prompt)

    def decode_inputs(self, ids: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = self.model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **self.model_kwargs
        )
        return inputs | {"return_dict": True}

    def append(self, tokens: Tensor, logits: Tensor, scores: Tensor) -> None:
        """One token for each sequence."""
        self.ids = torch.cat([self.ids, tokens[:, None]], -1)
        self.keep_scores(logits, scores)

    def keep_scores(self, logits: Tensor, scores: Tensor) -> None:
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)

    def publish(self, tokens: Tensor) -> None:
        """`[batch, count]`, on the host."""
        self.model.forward.check_ranks(wait=False)  # no token that lacks a rank's share gets out
        if self.streamer is not None:
            for column in tokens.unbind(1):
                self.streamer.put(column.contiguous())


def draw(probabilities: Tensor) -> Tensor:
    """An index along the last dimension."""
    with DRAWING:
        return torch.multinomial(probabilities.flatten(0, -2), 1).view(probabilities.shape[:-1])


def start_copy(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """The result waits for these copies alone, and not for the work that is queued after them."""
    if not tensors[0].is_cuda:
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        return lambda: copies
    copies, done = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensors[0].device))

    def finish() -> list[Tensor]:
        done.synchronize()
        return [copy.clone() for copy in copies]  # out of pinned memory, since a streamer may keep them

    return finish


def can_run_ahead(device: torch.device) -> bool:
    return device.type == "cuda"
