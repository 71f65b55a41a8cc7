"""The cache that the runner decodes into. A new kind of state is one `CacheLayer`, listed in `_KINDS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from fusewright.compat.dynamo import mark_varying
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.errors import first_line
from fusewright.models.probe import probe_tokens, probing, replica
from fusewright.models.record import record_of
from fusewright.runtime.shapes import MAX_CAUSAL_TOKENS


class UnsupportedCache(Exception):
    """The model's cache holds state that no `CacheLayer` takes."""


@dataclass
class Cursor:
    """Where all layers are in their sequences."""

    slots: Tensor  # one for each token of the running step
    length: int = 0  # the tokens before it
    in_step: bool = False


class CacheLayer(ABC):
    """One layer's state. Its tensors are resized in place, so graphs of several shapes can share them."""

    @staticmethod
    @abstractmethod
    def replaces(stock: Any) -> bool:
        """Whether it can stand for this filled layer of Transformers' cache."""

    @abstractmethod
    def __init__(self, stock: Any, cursor: Cursor) -> None:
        """With the sizes, dtypes and device of `stock`, and no memory yet."""

    @property
    @abstractmethod
    def state(self) -> tuple[Tensor, ...]:
        """Zeroing these resets the layer."""

    @abstractmethod
    def allocate(self, batch: int, capacity: int) -> None:
        """Leaves the contents undefined."""

    @abstractmethod
    def grow(self, capacity: int) -> None:
        """Keeps the contents."""

    @abstractmethod
    def rollback(self, length: int) -> None:
        """Forget the last step's tokens from `length` on."""

    @abstractmethod
    def export(self, cache: DynamicCache, index: int, length: int) -> None:
        """Copy the first `length` tokens into that layer of Transformers' cache."""


class KVLayer(StaticLayer, CacheLayer):
    """Keys and values of `[batch, heads, capacity, head_dim]`. A sliding window is left to the mask."""

    @staticmethod
    def replaces(stock: Any) -> bool:
        is_filled = type(stock) in (DynamicLayer, DynamicSlidingWindowLayer) and stock.is_initialized
        return bool(is_filled and stock.keys.dim() == stock.values.dim() == 4)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        StaticLayer.__init__(self, 0)
        self.keys, self.values = (
            t.new_empty(0, t.shape[1], 0, t.shape[3]) for t in (stock.keys, stock.values)
        )
        self.cursor, self.device, self.is_initialized = cursor, self.keys.device, True
        for tensor in self.state:
            mark_varying(tensor, (0, 2))

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.keys, self.values

    def allocate(self, batch: int, capacity: int) -> None:
        self.max_cache_len = capacity
        for tensor in self.state:
            _, heads, _, head_dim = tensor.shape
            tensor.resize_(batch, heads, capacity, head_dim)

    def grow(self, capacity: int) -> None:
        contents = [tensor.clone() for tensor in self.state]
        self.allocate(len(self.keys), capacity)
        for tensor, kept in zip(self.state, contents, strict=True):
            tensor.zero_()[:, :, : kept.shape[2]] = kept

    def rollback(self, length: int) -> None:
        """The mask hides later slots until a step overwrites them."""

    def export(self, cache: DynamicCache, index: int, length: int) -> None:
        cache.update(self.keys[:, :, :length], self.values[:, :, :length], index)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Under autocast, a layer may store a wider type than it is given."""
        slots = self.cursor.slots
        slots = slots if slots.device == self.keys.device else slots.to(self.keys.device)
        self.keys.index_copy_(2, slots, keys.to(self.keys.dtype))
        self.values.index_copy_(2, slots, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        """In a step it is a tensor, so that one graph serves every position."""
        return self.cursor.slots[0].clone() if self.cursor.in_step else self.cursor.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


_KINDS: tuple[type[CacheLayer], ...] = (KVLayer,)
CacheLayout = list[tuple[type[CacheLayer], Any]]  # each layer's kind, and the stock layer that it replaces


def cache_layout(model: PreTrainedModel, *, whole: bool = True) -> CacheLayout:
    """From a probe. Unless it is `whole`, the model may lack the last layers of its configuration."""
    try:
        with replica(model) as copy, probing():
            output = copy(input_ids=probe_tokens(copy), use_cache=True, return_dict=True)
    except Exception as error:  # any model may refuse the made-up input
        raise UnsupportedCache(f"the model raised {first_line(error)!r} on a call of two tokens") from error
    cache = output.get(CACHE_ARGUMENT)
    if type(cache) is not DynamicCache:
        raise UnsupportedCache(
            "the model has no cache" if cache is None else f"its cache is a {type(cache).__name__}"
        )
    while not whole and len(cache.layers) > 1 and getattr(cache.layers[-1], "is_initialized", None) is False:
        cache.layers.pop()
    layout = []
    for index, layer in enumerate(cache.layers or [None]):
        if (kind := next((kind for kind in _KINDS if kind.replaces(layer)), None)) is None:
            raise UnsupportedCache(
                f"layer {index} has a {type(layer).__name__} cache, which is not supported"
            )
        layout.append((kind, layer))
    record = record_of(model)
    skipped = record.skipped_layers if record else ()
    # Layers that store nothing share one entry, since each tensor of the cache takes time to trace.
    return [layout[skipped[0] if index in skipped else index] for index in range(len(layout))]


class RunnerCache(Cache):
    layers: list[Any]

    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        self.cursor = Cursor(torch.empty(MAX_CAUSAL_TOKENS, dtype=torch.int64, device=device))
        mark_varying(self.cursor.slots, [0])
        self.batch = self.capacity = 0
        made = {id(stock): kind(stock, self.cursor) for kind, stock in layout}
        self._distinct = list(made.values())
        super().__init__(layers=[made[id(stock)] for _, stock in layout])

    @property
    def is_compileable(self) -> bool:
        """In a step this keeps a lone token's mask, which hides the empty slots.

        Outside, it would have `generate` build the mask on its own, outside the graph.
        """
        return self.cursor.in_step

    def allocate(self, batch: int, capacity: int) -> None:
        self.batch, self.capacity = batch, capacity
        for layer in self._distinct:
            layer.allocate(batch, capacity)
        self.reset()

    def reset(self) -> None:
        """A masked slot is still multiplied by zero, so it must not hold NaN."""
        self.cursor.length, self.cursor.in_step = 0, False
        torch._foreach_zero_([tensor for layer in self._distinct for tensor in layer.state])

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for layer in self._distinct:
            layer.grow(capacity)

    def begin_step(self, query_len: int) -> None:
        cursor = self.cursor
        torch.arange(cursor.length, cursor.length + query_len, out=cursor.slots.resize_(query_len))
        cursor.in_step = True

    def end_step(self) -> None:
        self.cursor.length, self.cursor.in_step = self.cursor.length + len(self.cursor.slots), False

    def rollback(self, length: int) -> None:
        self.cursor.length = length
        for layer in self._distinct:
            layer.rollback(length)

    def export(self, config: Any, length: int) -> DynamicCache:
        """A copy of the first `length` tokens, as `generate` would have returned them."""
        cache = DynamicCache(config=config)
        for index, layer in enumerate(self.layers):
            layer.export(cache, index, length)
        return cache
