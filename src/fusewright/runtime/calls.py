"""Shapes one call of a language model, so that few compiled graphs serve all calls."""

import contextlib
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, StaticLayer
from transformers.modeling_outputs import CausalLMOutput

from fusewright.compat.cache import recurrent_parts
from fusewright.compat.capture import is_capturing
from fusewright.compat.dispatch import autocast_dtype
from fusewright.compat.dynamo import mark_varying
from fusewright.compat.transformers import attention_implementation, static_length
from fusewright.models.record import record_of
from fusewright.runtime import attention
from fusewright.runtime.cache import RunnerCache
from fusewright.runtime.cuda_graphs import Launch

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "labels", "token_type_ids")
HIDDEN_LAYERS = "fusewright_hidden_layers"  # with it, a step's `hidden_states` are these, side by side


@dataclass(frozen=True)
class Variant:
    """Calls that differ in any of this are compiled apart, each with its own allowance of recompiles."""

    phase: str
    traits: tuple[Any, ...] = ()


class ShapedForward:
    """A model's `forward`, called as it is compiled. On its own it runs eagerly, for checking that."""

    def __init__(self, model: nn.Module, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is a `forward` that was set on the model itself, as accelerate does."""
        self.replaced = replaced
        self.__uncompiled__ = replaced or types.MethodType(type(model).forward, model)
        self.__signature__ = inspect.signature(self.__uncompiled__)  # `generate` reads it
        self._model = model
        self.runners: dict[int, Any] = {}  # those that are serving a call, by the id of their cache

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = self._by_name(args, kwargs) if isinstance(self._model, PreTrainedModel) else None
        if named is None or not isinstance(tokens := tokens_of(named), Tensor) or tokens.dim() < 2:
            return self._run(Variant("graph"), self.__uncompiled__, args, kwargs)
        if runner := self.runners.get(id(cache_of(named))):
            return runner.run(named)
        return self._callers_step(_with_shaped_mask(self._model, named))

    def _callers_step(self, inputs: dict[str, Any]) -> Any:
        """A step on the caller's own cache, or on none."""
        return self.step(inputs)

    def step(
        self, inputs: dict[str, Any], launch: Launch | None = None, *, may_have_changed: bool = True
    ) -> Any:
        """`launch` runs the step's compiled code, if that is one graph on one GPU.

        `may_have_changed` is false if only known code has run since the model's outline was last read.
        """
        tokens, cache, mask = tokens_of(inputs), cache_of(inputs), inputs.get("attention_mask")
        batch, count = tokens.shape[:2]
        inputs = {
            name: _marked(item, name in _TOKEN_INPUTS, name == "position_ids")
            for name, item in inputs.items()
            if item is not None or name not in _TOKEN_INPUTS
        }
        for layer in getattr(cache, "layers", ()):
            if getattr(layer, "is_initialized", False) and not hasattr(layer, "max_cache_len"):
                _mark_cache_varying(layer.keys, layer.values)
        causal = count > 1 and isinstance(mask, Tensor) and mask.stride(-1) == 0
        modes = (torch.is_grad_enabled(), autocast_dtype(tokens.device))
        traits = (batch == 1, causal, type(cache), modes, frozenset(inputs))
        verifies = isinstance(cache, RunnerCache) and cache.cursor.verifying
        variant = Variant("decode" if count == 1 else "verify" if verifies else "prefill", traits)
        return self._run(
            variant, call_with_tied_sizes, (self.__uncompiled__, inputs), {}, launch, may_have_changed
        )

    def _run(
        self,
        variant: Variant,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        launch: Launch | None = None,
        may_have_changed: bool = True,
    ) -> Any:
        return function(*args, **kwargs)

    def foreign_code(self) -> str | None:
        """The name of a hook, layer or `forward` in the model whose effects are unknown."""
        return None

    def note_slow_path(self, why: str) -> None:
        """For the report."""

    def uncompiled(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def has_users_hooks(self) -> bool:
        return False

    def check_ranks(self, *, wait: bool) -> None:
        """Raise `CollectiveError` if one of this model's kernels has given up on a rank."""

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        parameters = list(self.__signature__.parameters.values())[: len(args)]
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in kwargs]
        if len(names) < len(args):
            return None
        named = dict(zip(names, args, strict=True)) | kwargs
        return {name: item for name, item in named.items() if item is not None or name not in _TOKEN_INPUTS}


def tokens_of(inputs: dict[str, Any]) -> Any:
    return inputs.get("input_ids", inputs.get("inputs_embeds"))


def cache_of(inputs: dict[str, Any]) -> Any:
    return next((item for item in inputs.values() if isinstance(item, Cache)), None)


def can_skip_mask(model: PreTrainedModel, mask: Any, count: int) -> bool:
    """Whether causal attention will do for the first `count` tokens. Reading the mask takes the host."""
    if attention_implementation(model) != attention.NAME or is_capturing():
        return False
    return mask is None or (isinstance(mask, Tensor) and mask.shape[1:] == (count,) and bool(mask.all()))


def _with_shaped_mask(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    tokens, cache, mask = tokens_of(inputs), cache_of(inputs), inputs.get("attention_mask")
    batch, count = tokens.shape[:2]
    if cache is None and mask is None:  # positions may then mark packed sequences
        causal = "position_ids" not in inputs and attention_implementation(model) == attention.NAME
    else:
        causal = (
            count > 1 and can_skip_mask(model, mask, count) and (cache is None or cache.get_seq_length() == 0)
        )
    if causal and count > 1:
        return inputs | {"attention_mask": attention.unpadded_mask(batch, count, tokens.device)}
    record, capacity = record_of(model), static_length(cache)
    takes_long_mask = record is not None and "generate" not in record.verdicts  # as its check has shown
    if capacity and takes_long_mask and isinstance(mask, Tensor) and mask.dim() == 2:
        return inputs | {"attention_mask": F.pad(mask, (0, max(capacity - mask.shape[1], 0)))}
    return inputs


def _marked(item: Any, varies: bool, is_positions: bool = False) -> Any:
    """The caller's own tensors are left unmarked. Multimodal positions have their axes in front."""
    if varies and isinstance(item, dict):  # a mask for each kind of layer
        return {key: _marked(mask, varies) for key, mask in item.items()}
    if not varies or not isinstance(item, Tensor) or item.requires_grad:
        return item
    tensor = item.detach()
    if is_positions and tensor.dim() == 3:
        mark_varying(tensor, (1, 2))
    else:
        mark_varying(tensor, (0, 2, 3) if tensor.dim() == 4 else range(min(tensor.dim(), 2)))
    return tensor


def _mark_cache_varying(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dim() == 4:
            mark_varying(tensor, (0, 2))


def call_with_tied_sizes(forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Traced. Comparing two varying sizes that are equal makes them one symbol, which compiles sooner.

    It also proves the mask's indices in range, a test that torch 2.11 miscompiles on a CPU.
    """
    caches = [item for item in kwargs.values() if isinstance(item, Cache)]
    layers = [
        layer for cache in caches for layer in getattr(cache, "layers", ()) if isinstance(layer, StaticLayer)
    ]
    stored = [tensor for layer in layers if layer.is_initialized for tensor in (layer.keys, layer.values)]
    given = {name: kwargs[name] for name in _TOKEN_INPUTS if isinstance(kwargs.get(name), Tensor)}
    mask_length = [given["attention_mask"].shape[-1]] if stored and "attention_mask" in given else []
    recurrent = [
        x for cache in caches for layer in getattr(cache, "layers", ()) for x in recurrent_parts(layer)
    ]
    by_sequence = [x for name, x in given.items() if name != "position_ids" or x.dim() == 2]
    histories = [
        x
        for cache in caches
        if isinstance(cache, RunnerCache) and cache.cursor.verifying
        for x in cache.histories
    ]
    batches = [tensor.shape[0] for tensor in (*by_sequence, *stored, *(() if histories else recurrent))]
    _tie(batches + [history.shape[1] for history in histories])
    _tie([history.shape[0] for history in histories])
    for slides in (False, True):  # a window and the capacity are equal only until the cache outgrows it
        own = [layer for layer in layers if layer.is_initialized and layer.is_sliding == slides]
        lengths = [tensor.shape[2] for layer in own for tensor in (layer.keys, layer.values)]
        _tie(lengths if slides else lengths + mask_length)
    if HIDDEN_LAYERS not in kwargs:
        return forward(**kwargs)
    output = forward(**{name: item for name, item in kwargs.items() if name != HIDDEN_LAYERS})
    hidden: Any = torch.cat([output.hidden_states[index] for index in kwargs[HIDDEN_LAYERS]], -1)
    return CausalLMOutput(logits=output.logits, hidden_states=hidden)


def _tie(sizes: list[int]) -> list[int]:
    return [size for size in sizes[1:] if size == sizes[0]]
