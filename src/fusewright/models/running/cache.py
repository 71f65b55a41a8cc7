"""The KV cache that `generate` decodes into: static for CUDA graphs, and doubled when it fills."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from fusewright.compat.dynamo import mark_varying
from fusewright.compat.transformers import CACHE_ARGUMENT, FixedLayer, is_plain_layer
from fusewright.errors import first_line
from fusewright.models.probe import probe_tokens, probing, replica
from fusewright.models.record import record_of

_STEP = 256
_FIRST_ROOM = 512  # new tokens to allocate for at first, since `max_length` is often far above the need

Templates = list[tuple[Tensor, Tensor]]  # each layer's keys and values, with no tokens


class UnsupportedCache(Exception):
    """The model's cache holds more, or other things, than keys and values."""


def layer_templates(model: PreTrainedModel, *, whole: bool = True) -> Templates:
    """From a probe. Unless it is `whole`, the model may lack the last layers of its configuration."""
    twin = replica(model)
    try:
        with probing():
            output = twin(input_ids=probe_tokens(twin), use_cache=True, return_dict=True)
    except Exception as error:  # any model may refuse the made-up input
        raise UnsupportedCache(f"the model raised {first_line(error)!r} on a call of two tokens") from error
    cache = output.get(CACHE_ARGUMENT)
    if type(cache) is not DynamicCache:
        raise UnsupportedCache(
            "the model has no cache" if cache is None else f"its cache is a {type(cache).__name__}"
        )
    while not whole and len(cache.layers) > 1 and getattr(cache.layers[-1], "is_initialized", None) is False:
        cache.layers.pop()
    for index, layer in enumerate(cache.layers or [None]):
        if not is_plain_layer(layer):
            raise UnsupportedCache(
                f"layer {index} does not cache just keys and values ({type(layer).__name__})"
            )
    templates = [(layer.keys[:, :, :0].clone(), layer.values[:, :, :0].clone()) for layer in cache.layers]
    record = record_of(model)
    skipped = record.skipped_layers if record else ()
    # Layers that store nothing share one entry, since each tensor of the cache takes time to trace.
    return [templates[skipped[0] if index in skipped else index] for index in range(len(templates))]


def first_capacity(prompt: int, new_tokens: int) -> int:
    return _rounded(prompt + min(new_tokens, _FIRST_ROOM))


def _rounded(length: int) -> int:
    return -(-length // _STEP) * _STEP


def _zeros_like(template: Tensor, batch: int, capacity: int) -> Tensor:
    tensor = template.new_zeros(batch, template.shape[1], capacity, template.shape[3])
    mark_varying(tensor, (0, 2))
    return tensor


class GrowingCache(Cache):
    """Sliding-window layers keep all their tokens too, and the mask does the sliding."""

    # True within a `forward`, where it keeps the mask of a lone token, which hides the empty slots.
    # Outside, it would have `generate` build the mask outside the graph, at every step.
    is_compileable = False

    def __init__(self, templates: Templates, batch: int, capacity: int) -> None:
        distinct = {id(pair): pair for pair in templates}
        made = {
            key: FixedLayer(*(_zeros_like(t, batch, capacity) for t in pair))
            for key, pair in distinct.items()
        }
        super().__init__(layers=[made[id(pair)] for pair in templates])

    @property
    def extent(self) -> tuple[int, int]:
        """The batch size and the capacity."""
        keys = self.layers[0].keys
        return keys.shape[0], keys.shape[2]

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        self.is_compileable = True
        try:
            yield
        finally:
            self.is_compileable = False

    def clear(self) -> None:
        torch._foreach_zero_(
            [t for layer in self.layers for t in (layer.keys, layer.values, layer.cumulative_length)]
        )

    def make_room(self, needed: int, at_most: int) -> None:
        batch, capacity = self.extent
        if needed <= capacity:
            return
        larger = _rounded(max(needed, min(2 * capacity, at_most)))
        for layer in self.layers:
            for name in ("keys", "values"):
                grown = _zeros_like(getattr(layer, name), batch, larger)
                grown[:, :, :capacity] = getattr(layer, name)
                setattr(layer, name, grown)
            layer.max_cache_len = larger

    def as_dynamic(self, config: Any, length: int) -> DynamicCache:
        """A copy of the first `length` tokens, as `generate` would have returned them."""
        cache = DynamicCache(config=config)
        for index, layer in enumerate(self.layers):
            cache.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)
        return cache
