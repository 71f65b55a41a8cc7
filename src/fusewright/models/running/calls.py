"""Shapes one call of a language model, so that few compiled graphs serve all calls."""

import contextlib
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, StaticLayer

from fusewright.compat.capture import stream_id
from fusewright.compat.dispatch import autocast_dtype
from fusewright.compat.dynamo import mark_varying
from fusewright.compat.transformers import CACHE_ARGUMENT, attention_implementation, static_length
from fusewright.models.record import record_of
from fusewright.models.running import attention
from fusewright.models.running.cache import GrowingCache
from fusewright.models.running.replay import is_capturing

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "labels", "token_type_ids")
_MOST_BUFFERS = 64


@dataclass(frozen=True)
class Variant:
    """Calls that differ in any of this are compiled apart, each with its own allowance of recompiles."""

    phase: str
    replayed: bool = False
    traits: tuple[Any, ...] = ()


class ShapedForward:
    """A model's `forward`, called as it is compiled. On its own it runs eagerly, for checking that."""

    def __init__(self, model: nn.Module, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is a `forward` that was set on the model itself, as accelerate does."""
        self.replaced = replaced
        self.__uncompiled__ = replaced or types.MethodType(type(model).forward, model)
        self.__signature__ = inspect.signature(self.__uncompiled__)  # `generate` reads it
        self._model, self._shaper = model, CallShaper()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._model, PreTrainedModel) or (named := self._by_name(args, kwargs)) is None:
            return self._run(Variant("graph"), self.__uncompiled__, args, kwargs)
        variant, named = self._shaper.shape(self._model, named)
        cache = named.get(CACHE_ARGUMENT)
        with cache.in_forward() if isinstance(cache, GrowingCache) else contextlib.nullcontext():
            return self._step(variant, named)

    def _step(self, variant: Variant, named: dict[str, Any]) -> Any:
        return self._run(variant, call_with_tied_sizes, (self.__uncompiled__, named), {})

    def _run(
        self, variant: Variant, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return function(*args, **kwargs)

    def looping(self, cache: GrowingCache, callbacks: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Inside, only `callbacks` run between steps on `cache`, whose tensors move only when it grows."""
        return contextlib.nullcontext()

    def has_users_hooks(self) -> bool:
        return False

    def check_ranks(self, *, wait: bool) -> None:
        """Raise `CollectiveError` if one of this model's kernels has given up on a rank."""

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        parameters = list(self.__signature__.parameters.values())[: len(args)]
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in kwargs]
        return dict(zip(names, args, strict=True)) | kwargs if len(names) == len(args) else None


class CallShaper:
    def __init__(self) -> None:
        self._buffers: OrderedDict[Any, Tensor] = OrderedDict()

    def shape(self, model: PreTrainedModel, kwargs: dict[str, Any]) -> tuple[Variant, dict[str, Any]]:
        """An equivalent call. The caller's own tensors are left unmarked."""
        kwargs = {
            name: item for name, item in kwargs.items() if item is not None or name not in _TOKEN_INPUTS
        }
        tokens = kwargs.get("input_ids", kwargs.get("inputs_embeds"))
        if not isinstance(tokens, Tensor) or tokens.dim() < 2:
            return Variant("graph"), kwargs
        batch, count = tokens.shape[:2]
        cache = next((item for item in kwargs.values() if isinstance(item, Cache)), None)
        length = None if cache is None else static_length(cache)
        mask: Any = kwargs.get("attention_mask")
        unpadded = count > 1 and _starts_unpadded(model, kwargs, cache, count)
        if unpadded:
            kwargs["attention_mask"] = attention.unpadded_mask(batch, count, tokens.device)
        elif length and _can_pad(model, cache, mask) and mask.shape[1] < length:
            kwargs["attention_mask"] = F.pad(mask, (0, length - mask.shape[1]))
        replayed = count == 1 and length is not None and tokens.is_cuda and not torch.is_grad_enabled()
        stream = stream_id(tokens.device) if replayed and not is_capturing() else None
        kwargs = {
            name: self._adapted(name, name in _TOKEN_INPUTS, item, stream) for name, item in kwargs.items()
        }
        for layer in getattr(cache, "layers", ()) if length is None else ():
            if getattr(layer, "is_initialized", False) and not hasattr(layer, "max_cache_len"):
                _mark_cache_varying(layer.keys, layer.values)
        modes = (torch.is_grad_enabled(), autocast_dtype(tokens.device))
        traits = (batch == 1, unpadded, type(cache), modes, frozenset(kwargs))
        return Variant("decode" if count == 1 else "prefill", replayed, traits), kwargs

    def _adapted(self, name: Any, varies: bool, item: Any, stream: int | None) -> Any:
        """With a `stream`, its tensors are staged."""
        if varies and isinstance(item, dict):  # a mask for each kind of layer
            return {key: self._adapted((name, key), varies, mask, stream) for key, mask in item.items()}
        if not isinstance(item, Tensor) or item.requires_grad:
            return item
        tensor = self._staged((name, stream), item) if stream is not None and item.is_cuda else item.detach()
        if varies:
            mark_varying(tensor, (0, 2, 3) if tensor.dim() == 4 else range(min(tensor.dim(), 2)))
        return tensor

    def _staged(self, name: Any, tensor: Tensor) -> Tensor:
        """A copy at an address that stays the same from step to step. Each stream has its own."""
        key = (name, tensor.shape, tensor.dtype, tensor.device, torch.is_inference_mode_enabled())
        if key not in self._buffers:
            self._buffers[key] = tensor.new_empty(tensor.shape)
            if len(self._buffers) > _MOST_BUFFERS:
                self._buffers.popitem(last=False)
        self._buffers.move_to_end(key)
        return self._buffers[key].copy_(tensor)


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
    _tie([tensor.shape[0] for tensor in (*given.values(), *stored)])
    _tie([tensor.shape[2] for tensor in stored] + mask_length)
    return forward(**kwargs)


def _tie(sizes: list[int]) -> list[int]:
    return [size for size in sizes[1:] if size == sizes[0]]


def _mark_cache_varying(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.dim() == 4:
            mark_varying(tensor, (0, 2))


def _can_pad(model: PreTrainedModel, cache: Cache | None, mask: Any) -> bool:
    """Whether the model has been seen to take a mask as long as its static cache."""
    record = record_of(model)
    is_checked = isinstance(cache, GrowingCache) or (record is not None and "generate" not in record.verdicts)
    return is_checked and isinstance(mask, Tensor) and mask.dim() == 2


def _starts_unpadded(model: PreTrainedModel, kwargs: dict[str, Any], cache: Cache | None, count: int) -> bool:
    """Whether plain causal attention will do. A graph cannot ask, since that takes reading the mask."""
    if attention_implementation(model) != attention.NAME:
        return False
    mask = kwargs.get("attention_mask")
    if mask is None and cache is None:
        return kwargs.get("position_ids") is None  # positions may mark packed sequences
    if is_capturing() or (cache is not None and cache.get_seq_length() != 0):
        return False
    return mask is None or (isinstance(mask, Tensor) and mask.shape[1:] == (count,) and bool(mask.all()))
