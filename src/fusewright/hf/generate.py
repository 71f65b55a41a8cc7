"""The `generate` of an optimized model. Transformers still prepares every call."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from fusewright.compat import capture
from fusewright.compat.dispatch import autocast_dtype, tree_leaves
from fusewright.compat.transformers import Generation
from fusewright.hf.forward import CompiledForward, placement
from fusewright.hf.swaps import OWN_LOOP, check_inputs, keeps_windows
from fusewright.models.record import record_of
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.cache import CacheLayout, UnsupportedCache, cache_layout
from fusewright.runtime.generate import generate_with
from fusewright.runtime.runner import ModelRunner

_OWN_LOOP_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus", "past_key_values", "cache")
_OWN_LOOP_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")
_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")
_Held = tuple[Hashable, ModelRunner]  # a runner, and all that it was built for


class FastGenerate:
    def __init__(self, model: PreTrainedModel, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is a `generate` that was set on the model itself."""
        self._model, self.replaced = model, replaced
        self._original = replaced or types.MethodType(type(model).generate, model)
        self.__signature__ = inspect.signature(self._original)
        self._layout: tuple[Hashable, CacheLayout] = (None, [])  # with the outline that it is for
        self._checked: set[Hashable] = set()  # the layers and the names of inputs
        self._idle: list[_Held] = []  # at most one; calls that overlap make their own

    def __getstate__(self) -> tuple[Any, ...]:
        return self._model, self.replaced

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        FastGenerate.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._model.forward, CompiledForward):  # a user or a library has wrapped it since
            return self._wrapped(*args, **kwargs)
        named = self.__signature__.bind(*args, **kwargs).arguments
        kwargs = named | named.pop("kwargs", {})
        kwargs.pop("kwargs", None)
        _set(kwargs, "disable_compile", True)  # or Transformers compiles our forward again, without our pass
        extra = {key: item for key, item in kwargs.items() if key not in self.__signature__.parameters}
        config, for_model = Generation(self._model).settings(kwargs.get("generation_config"), extra)
        outline, cast = self._model.forward.refresh(), autocast_dtype(self._model.device)
        unchecked = self._check_inputs(kwargs, for_model, outline.layers)
        if unsupported := self._unsupported_reason(config, kwargs) or unchecked:
            message = f"generate() used Transformers' loop and no CUDA graphs, because of {unsupported}"
            self._model.forward.note_slow_path(message)
        if unsupported or (held := self._take_runner((outline.layers, outline.layouts, cast))) is None:
            result = self._original(**kwargs)
            self._model.forward.check_ranks(wait=True)
            return result
        if config.stop_strings and kwargs.get("tokenizer") is not None:  # a custom loop is given no tokenizer
            stop = StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList(
                [*(kwargs.get("stopping_criteria") or ()), stop]
            )
            _set(kwargs, "stop_strings", None)
        result = generate_with(self._original, kwargs, held[1])
        self._idle = [held]
        return result

    def cache_bytes(self) -> int:
        """Of the last call on the runner."""
        return sum(tensor.nbytes for _, runner in self._idle for tensor in runner.cache.state)

    def _wrapped(self, *args: Any, **kwargs: Any) -> Any:
        if record := record_of(self._model):
            record.note(Reason(Code.SLOW_PATH, f"{OWN_LOOP}: its forward was replaced; call optimize again"))
        return self._original(*args, **kwargs)

    def _check_inputs(
        self, kwargs: dict[str, Any], for_model: dict[str, Any], layers: Hashable
    ) -> str | None:
        """Once for each set of inputs beyond text. Names them if they could not be checked."""
        given = {
            name: item
            for name, item in for_model.items()
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(item))
        }
        names, record = frozenset(given) - _TEXT_INPUTS, record_of(self._model)
        if not names or record is None or record.weightless or (layers, names) in self._checked:
            return None
        first = {"inputs": kwargs["inputs"]} if kwargs.get("inputs") is not None else {}
        with self._model.forward.uncompiled():  # no other thread's step sees a swap half undone
            if not check_inputs(self._model, record, first | given):
                return f"{min(names)}, which could not be checked"
        self._checked.add((layers, names))
        return None

    def _unsupported_reason(self, config: Any, kwargs: dict[str, Any]) -> str | None:
        model = self._model
        if (mode := config.get_generation_mode(kwargs.get("assistant_model"))) not in (
            "greedy_search",
            "sample",
        ):
            return str(mode.value)
        given = [name for name in _OWN_LOOP_ARGUMENTS if kwargs.get(name) not in (None, False)]
        given += [name for name in _OWN_LOOP_SETTINGS if getattr(config, name, None)]
        if config.use_cache is False or config.cache_implementation not in _PLAIN_CACHES:
            given.append("use_cache" if config.use_cache is False else "cache_implementation")
        if config.stop_strings and model.generation_config.stop_strings:
            given.append("the model's own stop_strings")
        if given:
            return given[0]
        return "a generate that was set on the model" if self.replaced else None

    def _take_runner(self, outline: Hashable) -> _Held | None:
        """`None` if the model cannot use our cache, and then the report says why."""
        model, record = self._model, record_of(self._model)
        if record is None or "generate" in record.verdicts:
            return None
        rings = keeps_windows(model, record)
        if self._layout[0] != (outline, rings):
            try:
                self._layout = (outline, rings), cache_layout(model, rings=rings)
            except UnsupportedCache as error:
                record.set_verdict("generate", Reason(Code.UNSUPPORTED, str(error)), OWN_LOOP)
                return None
        splits = record.verdicts.keys().isdisjoint(("prefill", "scans"))
        key = (outline, rings, placement(model.device), splits)
        with contextlib.suppress(IndexError):
            if (held := self._idle.pop())[0] == key:
                return held
            del held  # its memory is needed for the next
        graphed = capture.can_capture(model.device)
        graphs = model.forward.new_graphs(model.device) if graphed else None
        return key, ModelRunner(model, self._layout[1], graphs, chunks=splits, pads=splits and graphed)


def _set(kwargs: dict[str, Any], name: str, value: Any) -> None:
    """Transformers wants settings either as arguments or in a configuration, and warns about both."""
    if kwargs.get("generation_config") is None or name in kwargs:
        kwargs[name] = value
    if kwargs.get("generation_config") is not None:
        kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
        setattr(kwargs["generation_config"], name, value)
