"""The `generate` of an optimised model. Transformers still prepares every call."""

import copy
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from fusewright.compat.transformers import Generation
from fusewright.models.running.cache import GrowingCache, Templates, layer_templates
from fusewright.models.running.sampling import sample
from fusewright.reporting.site import Code, Reason

_OWN_LOOP_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus", "past_key_values", "cache")
_OWN_LOOP_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")


class FastGenerate:
    def __init__(self, model: PreTrainedModel, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is a `generate` that was set on the model itself."""
        self._model, self.replaced = model, replaced
        self._original = replaced or types.MethodType(type(model).generate, model)
        self.__signature__ = inspect.signature(self._original)
        self._templates: dict[Any, Templates | None] = {}
        self._spare: list[
            tuple[Any, GrowingCache]
        ] = []  # the last call's cache, whose CUDA graphs are captured

    def __getstate__(self) -> tuple[Any, ...]:
        return self._model, self.replaced

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        FastGenerate.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = self.__signature__.bind(*args, **kwargs).arguments
        kwargs = named | named.pop("kwargs", {})
        kwargs.pop("kwargs", None)
        _set(kwargs, "disable_compile", True)  # or Transformers compiles our forward again, without our pass
        extra = {key: item for key, item in kwargs.items() if key not in self.__signature__.parameters}
        config, _ = Generation(self._model).settings(kwargs.get("generation_config"), extra)
        placement = (self._model.device, self._model.dtype, torch.is_inference_mode_enabled())
        if obstacle := self._obstacle(config, kwargs, placement):
            message = f"generate() used Transformers' own loop and cache, because of {obstacle}"
            self._model.forward.backend.journal.add_note(Reason(Code.SLOW_PATH, message))
            result = self._original(**kwargs)
            self._model.forward.check_ranks(wait=True)
            return result
        if config.stop_strings and kwargs.get("tokenizer") is not None:  # a custom loop is given no tokenizer
            stop = StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList(
                [*(kwargs.get("stopping_criteria") or ()), stop]
            )
            _set(kwargs, "stop_strings", None)
        return self._sample(kwargs, placement)

    def _obstacle(self, config: Any, kwargs: dict[str, Any], placement: Any) -> str | None:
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
        if (
            self.replaced
            or model.config.is_encoder_decoder
            or not {"attention_mask", "input_ids"} <= set(inspect.signature(model.forward).parameters)
        ):
            return "the model's kind"
        if placement not in self._templates:
            self._templates[placement] = layer_templates(model)
        return None if self._templates[placement] else "the model's kind of cache"

    def _sample(self, kwargs: dict[str, Any], placement: Any) -> Any:
        used: list[tuple[Any, GrowingCache]] = []

        def new_cache(batch: int, capacity: int) -> GrowingCache:
            spare = self._take_spare(placement, batch, capacity)
            cache = spare or GrowingCache(self._templates[placement] or [], batch, capacity)
            used.append((placement, cache))
            return cache

        def loop(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Any:
            streamer = kwargs.get("streamer")
            return sample(
                model,
                input_ids,
                logits_processor,
                stopping_criteria,
                generation_config,
                streamer,
                new_cache,
                model_kwargs,
            )

        result = self._original(**kwargs | {"custom_generate": loop})
        self._spare = used
        return result

    def _take_spare(self, placement: Any, batch: int, capacity: int) -> GrowingCache | None:
        try:
            where, cache = self._spare.pop()
        except IndexError:
            return None
        if where != placement or cache.extent[0] != batch or not capacity <= cache.extent[1] <= 4 * capacity:
            return None
        cache.clear()
        return cache


def _set(kwargs: dict[str, Any], name: str, value: Any) -> None:
    """Transformers wants settings either as arguments or in a configuration, and warns about both."""
    if kwargs.get("generation_config") is None or name in kwargs:
        kwargs[name] = value
    if kwargs.get("generation_config") is not None:
        kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
        setattr(kwargs["generation_config"], name, value)
