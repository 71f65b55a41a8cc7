"""The KV cache that `generate` decodes into: static for CUDA graphs, and doubled when it fills."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from fusewright.compat.transformers import CACHE_ARGUMENT, FixedLayer, is_plain_layer
from fusewright.models.record import record_of
from fusewright.models.running.calls import mark_cache_varying
from fusewright.models.weights.survey import sample_tokens, undisturbed

_STEP = 256
_FIRST_ROOM = 512  # new tokens to allocate for at first, since `max_length` is often far above the need

Templates = list[tuple[Tensor, Tensor]]  # each layer's keys and values, with no tokens


def layer_templates(model: PreTrainedModel) -> Templates | None:
    """From a trial run. `None` if the model's cache holds more than keys and values."""
    tokens, cache = sample_tokens(model), DynamicCache(config=model.config)
    if tokens is None:
        return None
    with undisturbed(model):
        model.forward.__uncompiled__(input_ids=tokens, use_cache=True, **{CACHE_ARGUMENT: cache})
    if not cache.layers or not all(map(is_plain_layer, cache.layers)):
        return None
    templates = [(layer.keys[:, :, :0].clone(), layer.values[:, :, :0].clone()) for layer in cache.layers]
    record = record_of(model)
    skipped = record.skipped_layers if record else ()
    # Layers that store nothing share one entry, since each tensor of the cache takes time to trace.
    templates = [templates[skipped[0] if index in skipped else index] for index in range(len(templates))]
    return templates if all(tensor.dim() == 4 for pair in templates for tensor in pair) else None


def first_capacity(prompt: int, new_tokens: int) -> int:
    return _rounded(prompt + min(new_tokens, _FIRST_ROOM))


def _rounded(length: int) -> int:
    return -(-length // _STEP) * _STEP


def _zeros_like(template: Tensor, batch: int, capacity: int) -> Tensor:
    tensor = template.new_zeros(batch, template.shape[1], capacity, template.shape[3])
    mark_cache_varying(tensor)
    return tensor


class GrowingCache(Cache):
    """Sliding-window layers keep all their tokens too, and the mask does the sliding."""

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
