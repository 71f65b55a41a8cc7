"""Turns `generate`'s own arguments for assisted decoding into a drafter."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from fusewright.compat.transformers import allow_hidden_states, load_mtp_head
from fusewright.errors import MovedName
from fusewright.models.record import record_of
from fusewright.models.weights import WeightBytes
from fusewright.runtime.cache import UnsupportedCache, cache_layout
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.shapes import MAX_DRAFT_STEP
from fusewright.runtime.speculation.assistant import Assistant
from fusewright.runtime.speculation.drafter import Drafter
from fusewright.runtime.speculation.heads import DFlash, MultiTokenHead
from fusewright.runtime.speculation.length import StepCost
from fusewright.runtime.speculation.lookup import DEFAULT_NGRAM, PromptLookup
from fusewright.runtime.workspace import Workspace

SETTINGS = ("prompt_lookup_num_tokens", "use_mtp", "speculation_type")


class UnsupportedDrafter(Exception):
    """Says what leaves the call to Transformers' loop."""


def drafter_kind(config: Any, kwargs: dict[str, Any]) -> str | None:
    """In Transformers' order of precedence. Raises `UnsupportedDrafter`."""
    assistant = kwargs.get("assistant_model")
    if config.prompt_lookup_num_tokens is not None:
        for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size"):
            _require_count(config, name, 1)
        return "lookup"
    if config.use_mtp:
        return "mtp"
    if assistant is None:
        return None
    if not isinstance(assistant, PreTrainedModel):
        raise TypeError(
            f"assistant_model must be a loaded Transformers model, not a {type(assistant).__name__}"
        )
    if kwargs.get("assistant_tokenizer") is not None:
        raise UnsupportedDrafter("an assistant with another tokenizer")
    _require_count(config, "num_assistant_tokens", 0)
    return "dflash" if config.speculation_type == "dflash" else "assistant"


def _require_count(config: Any, name: str, least: int) -> None:
    if (count := getattr(config, name)) is not None and (not isinstance(count, int) or count < least):
        raise ValueError(f"{name} must be a whole number from {least}, but is {count!r}")


class Drafting:
    """What speculation keeps beside one runner, from call to call."""

    def __init__(self, model: PreTrainedModel, runner: ModelRunner) -> None:
        self.model, self.runner = model, runner
        self._dflash: DFlash | None = None

    @functools.cached_property
    def cost(self) -> StepCost:
        return StepCost(WeightBytes.of_decoder(self.model), len(self.runner.cache.layers), self.model.device)

    @functools.cached_property
    def space(self) -> Workspace:
        return self._new_space()

    @functools.cached_property
    def _mtp(self) -> MultiTokenHead:
        return MultiTokenHead(load_mtp_head(self.model), self._new_space())

    def _new_space(self) -> Workspace:
        space: Workspace = self.model.forward.new_workspace(self.model.device)
        return space

    @contextlib.contextmanager
    def drafter(self, kind: str, config: Any, assistant: Any) -> Iterator[Drafter]:
        """Raises `UnsupportedDrafter`."""
        if kind == "lookup":
            most = min(config.prompt_lookup_num_tokens, MAX_DRAFT_STEP - 1)
            yield PromptLookup(self.space, most, config.max_matching_ngram_size or DEFAULT_NGRAM)
        elif kind != "mtp" and assistant.device != self.model.device:
            raise UnsupportedDrafter("an assistant on another device")
        elif kind == "assistant":
            limits = (config.num_assistant_tokens, assistant.generation_config.num_assistant_tokens)
            most = min(limit for limit in (*limits, MAX_DRAFT_STEP - 1) if limit is not None)
            with self._optimized(assistant).generate.drafting() as own:
                yield Assistant(assistant, own.runner, own.cost, own.space, int(most))
        else:
            yield self._head(kind, assistant)

    def _head(self, kind: str, assistant: Any) -> Drafter:
        try:
            if kind == "dflash" and (self._dflash is None or self._dflash.drafter is not assistant):
                self._dflash = DFlash(assistant, self.model, self._new_space())
            head = self._dflash if kind == "dflash" and self._dflash else self._mtp
            allow_hidden_states(self.model)
        except (UnsupportedCache, MovedName) as error:
            raise UnsupportedDrafter(f"its drafter: {error}") from None
        self.model.forward.refresh()
        return head

    def _optimized(self, assistant: Any) -> Any:
        """In place, with the model's settings. One that could not draft is left as it is."""
        from fusewright.hf.optimize import optimize  # which installs the `generate` that comes here

        sizes = [own.config.get_text_config().vocab_size for own in (assistant, self.model)]
        if sizes[0] != sizes[1]:
            raise UnsupportedDrafter(f"an assistant with a vocabulary of {sizes[0]}, and not {sizes[1]}")
        if not hasattr(assistant.generate, "drafting"):
            try:
                cache_layout(assistant)
            except UnsupportedCache as error:
                raise UnsupportedDrafter(f"its assistant: {error}") from None
            own = record_of(assistant) or record_of(self.model)
            optimize(assistant, replace(own.config, require=()) if own else None)
        return assistant
