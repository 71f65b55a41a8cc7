"""The state of one layer in the runner's cache. A new kind is one `CacheLayer`, listed in `cache.KINDS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
)

from fusewright.compat.cache import (
    DynamicCompressedLayer,
    StaticCompressedLayer,
    is_dummy,
)
from fusewright.compat.dynamo import mark_varying
from fusewright.runtime.shapes import MAX_DRAFT_STEP


@dataclass
class Cursor:
    """Where all layers are in their sequences."""

    slots: Tensor  # one for each token of the running step
    real: Tensor  # [1]: how many of them are not padding; while `verifying`, how many of the last step's stay
    extent: Tensor  # [capacity, 0]
    length: int = 0  # the tokens before it
    in_step: bool = False
    verifying: bool = False  # steps may be rolled back

    def seen(self) -> Any:
        """In a step it is a tensor, so that one graph serves every position."""
        return self.slots[0].clone() if self.in_step else self.length


class Ring(NamedTuple):
    """Stands for the first query's position, where a layer's keys are not at theirs."""

    start: Tensor
    positions: Tensor  # of the keys; negative where there is none


class CacheLayer(ABC):
    """One layer's state. Its tensors are resized in place, so graphs of several shapes can share them."""

    needs_mask = False  # only the attention mask keeps a step's padding out of its state
    can_roll_back = True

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
    def export(self, stock: Any, length: int) -> None:
        """Copy the state after `length` tokens into this empty layer of Transformers' cache."""

    @abstractmethod
    def take_over(self, stock: Any, length: int) -> None:
        """The reverse of `export`, into a layer that has been reset."""

    def can_repeat(self, query_len: int) -> bool:
        """Whether running a step twice leaves what running it once does, and `export` can leave it out."""
        return True

    def grow(self, batch: int, capacity: int) -> None:
        """Keeps the contents."""
        contents = [tensor.clone() for tensor in self.state]
        self.allocate(batch, capacity)
        for tensor, kept in zip(self.state, contents, strict=True):
            tensor.zero_()[tuple(map(slice, kept.shape))] = kept


class KVLayer(StaticLayer, CacheLayer):
    """Keys and values of `[batch, heads, capacity, head_dim]`, or MLA's latent and RoPE key."""

    @staticmethod
    def replaces(stock: Any) -> bool:
        return type(stock) in (DynamicLayer, DynamicSlidingWindowLayer) and has_keys(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        StaticLayer.__init__(self, 0)
        self.keys, self.values = (
            t.new_empty(0, t.shape[1], 0, t.shape[3]) for t in (stock.keys, stock.values)
        )
        self.cursor, self.device, self.is_initialized = cursor, self.keys.device, True
        for tensor in (self.keys, self.values):
            mark_varying(tensor, (0, 2))

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.keys, self.values

    def allocate(self, batch: int, capacity: int) -> None:
        self.max_cache_len = capacity
        for tensor in (self.keys, self.values):
            _, heads, _, head_dim = tensor.shape
            tensor.resize_(batch, heads, capacity, head_dim)

    def export(self, stock: Any, length: int) -> None:
        stock.update(self.keys[:, :, :length], self.values[:, :, :length])

    def take_over(self, stock: Any, length: int) -> None:
        """A sliding layer of Transformers' holds only its last tokens."""
        count = stock.keys.shape[2]
        for held, given in ((self.keys, stock.keys), (self.values, stock.values)):
            copy_given(held[:, :, length - count : length], given)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._write(self.cursor.slots, keys, values)

    def _write(self, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Under autocast, a layer may store a wider type than it is given."""
        slots = slots if slots.device == self.keys.device else slots.to(self.keys.device)
        self.keys.index_copy_(2, slots, keys.to(self.keys.dtype))
        self.values.index_copy_(2, slots, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.cursor.seen()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0


class WindowLayer(KVLayer):
    """A sliding window as a ring: position `p` has slot `p % size`. It needs our mask hook.

    It has room for a draft beside its window, so what a draft overwrites no token needs again.
    """

    is_sliding = True

    @staticmethod
    def replaces(stock: Any) -> bool:
        return type(stock) is DynamicSlidingWindowLayer and has_keys(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        KVLayer.__init__(self, stock, cursor)
        self.sliding_window = stock.sliding_window

    def allocate(self, batch: int, capacity: int) -> None:
        KVLayer.allocate(self, batch, min(capacity, self.sliding_window + MAX_DRAFT_STEP))

    def can_repeat(self, query_len: int) -> bool:
        return query_len == 1 or self.cursor.verifying

    def export(self, stock: Any, length: int) -> None:
        slots = (
            torch.arange(max(length - self.sliding_window + 1, 0), length, device=self.device)
            % self.max_cache_len
        )
        stock.update(self.keys[:, :, slots], self.values[:, :, slots])
        stock.cumulative_length = length

    def take_over(self, stock: Any, length: int) -> None:
        size, count = self.max_cache_len, stock.keys.shape[2]
        for held, given in ((self.keys, stock.keys), (self.values, stock.values)):
            copy_given(held[:, :, :count], given)
            held.copy_(held.roll((length - count) % size, 2))

    def ring(self) -> Ring:
        """For the keys that `update` will return."""
        slots, size = self.cursor.slots, self.keys.shape[2]
        if slots.shape[0] == 1 or self.cursor.verifying:
            return Ring(self.cursor.seen(), _in_slots(slots[-1:], size))
        return Ring(self.cursor.seen(), slots[:1] + torch.arange(-size, slots.shape[0], device=slots.device))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """A prompt's tokens would overwrite keys that the first of them needs, so they attend to a copy."""
        start, size = self.cursor.slots[:1].to(self.device), self.keys.shape[2]
        if keys.shape[2] == 1 or self.cursor.verifying:
            return self._write(self.cursor.slots % size, keys, values)
        in_order = (start + torch.arange(size, device=self.device)) % size
        kept = _in_slots(start + self.cursor.real.to(self.device) - 1, size) - start + size
        joined = []
        for held, new in ((self.keys, keys), (self.values, values)):
            joined.append(torch.cat([held.index_select(2, in_order), new.to(held.dtype)], 2))
            held.copy_(joined[-1].index_select(2, kept))
        return joined[0], joined[1]


class IndexedLayer(KVLayer, StaticCompressedLayer):
    """With the keys of sparse attention's indexer: one for each group of tokens, and the unfinished group."""

    @staticmethod
    def replaces(stock: Any) -> bool:
        return type(stock) is DynamicCompressedLayer and has_keys(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        KVLayer.__init__(self, stock, cursor)
        self.compressed_states = {
            name: t.new_empty(0, 0, t.shape[2]) for name, t in stock.compressed_states.items()
        }
        self.compression_tails = {
            name: t.new_empty(0, *t.shape[1:]) for name, t in stock.compression_tails.items()
        }
        self.record_past, self.needs_mask = False, bool(self.compression_tails)
        self.can_roll_back = not self.compression_tails
        for tensors, dims in ((self.compressed_states, (0, 1)), (self.compression_tails, (0,))):
            for tensor in tensors.values():
                mark_varying(tensor, dims)

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.keys, self.values, *self.compressed_states.values(), *self.compression_tails.values()

    def allocate(self, batch: int, capacity: int) -> None:
        KVLayer.allocate(self, batch, capacity)
        for name, tensor in self.compressed_states.items():
            tensor.resize_(batch, self._groups(name, capacity), tensor.shape[2])
        for tensor in self.compression_tails.values():
            tensor.resize_(batch, *tensor.shape[1:])

    def can_repeat(self, query_len: int) -> bool:
        return not self.compression_tails

    def export(self, stock: Any, length: int) -> None:
        KVLayer.export(self, stock, length)
        stock.compression_tails = {name: tail.clone() for name, tail in self.compression_tails.items()}
        for name, tensor in self.compressed_states.items():
            stock.compressed_states[name] = tensor[:, : self._groups(name, length)].clone()

    def take_over(self, stock: Any, length: int) -> None:
        KVLayer.take_over(self, stock, length)
        for name, tail in self.compression_tails.items():
            copy_given(tail, stock.compression_tails[name])
        for name, tensor in self.compressed_states.items():
            copy_given(tensor[:, : self._groups(name, length)], stock.compressed_states[name])

    def _groups(self, name: str, tokens: int) -> int:
        return (
            -(-tokens // self.compression_tails[name].shape[1]) if name in self.compression_tails else tokens
        )


def _in_slots(newest: Tensor, size: int) -> Tensor:
    """The position that each slot of a ring holds."""
    return newest - (newest + size - torch.arange(size, device=newest.device)) % size


def copy_given(held: Tensor, given: Tensor | None) -> None:
    if given is None or given.shape != held.shape:
        found = "nothing" if given is None else list(given.shape)
        raise ValueError(f"it holds {found} where this model and batch need {list(held.shape)}")
    held.copy_(given)


def has_keys(stock: Any) -> bool:
    return bool(
        getattr(stock, "is_initialized", False)
        and stock.keys is not None
        and stock.keys.dim() == stock.values.dim() == 4
    )


class EmptyLayer(CacheLayer):
    """For a layer that stores nothing, such as one that reads another's keys and values."""

    is_initialized, supports_early_init = True, False
    keys = values = None

    @staticmethod
    def replaces(stock: Any) -> bool:
        return is_dummy(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        self.cursor = cursor

    @property
    def state(self) -> tuple[Tensor, ...]:
        return ()

    def allocate(self, batch: int, capacity: int) -> None:
        pass

    def export(self, stock: Any, length: int) -> None:
        pass

    def take_over(self, stock: Any, length: int) -> None:
        pass

    def update(self, keys: None, values: None, *args: Any, **kwargs: Any) -> tuple[None, None]:
        return keys, values

    def get_max_length(self) -> int:
        return -1
