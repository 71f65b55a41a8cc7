"""The state of one layer in the runner's cache. A new kind is one `CacheLayer`, listed in `KINDS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticLayer,
)

from fusewright.compat.cache import (
    DynamicCompressedLayer,
    StaticCompressedLayer,
    count_tokens,
    is_dummy,
    recurrent_parts,
)
from fusewright.compat.dynamo import mark_varying


@dataclass
class Cursor:
    """Where all layers are in their sequences."""

    slots: Tensor  # one for each token of the running step
    real: Tensor  # [1]: how many of them are not padding, in a step of several
    extent: Tensor  # [capacity, 0]
    length: int = 0  # the tokens before it
    in_step: bool = False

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
        return type(stock) in (DynamicLayer, DynamicSlidingWindowLayer) and _has_keys(stock)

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
    """A sliding window as a ring: position `p` has slot `p % size`. It needs our mask hook."""

    is_sliding = True

    @staticmethod
    def replaces(stock: Any) -> bool:
        return type(stock) is DynamicSlidingWindowLayer and _has_keys(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        KVLayer.__init__(self, stock, cursor)
        self.sliding_window = stock.sliding_window

    def allocate(self, batch: int, capacity: int) -> None:
        KVLayer.allocate(self, batch, min(capacity, self.sliding_window))

    def can_repeat(self, query_len: int) -> bool:
        return query_len == 1

    def export(self, stock: Any, length: int) -> None:
        slots = (
            torch.arange(max(length - self.sliding_window + 1, 0), length, device=self.device)
            % self.max_cache_len
        )
        stock.update(self.keys[:, :, slots], self.values[:, :, slots])
        stock.cumulative_length = length

    def ring(self) -> Ring:
        """For the keys that `update` will return."""
        slots, size = self.cursor.slots, self.keys.shape[2]
        if slots.shape[0] == 1:
            return Ring(self.cursor.seen(), _in_slots(slots, size))
        return Ring(self.cursor.seen(), slots[:1] + torch.arange(-size, slots.shape[0], device=slots.device))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Several tokens would overwrite keys that the first of them needs, so they attend to a copy."""
        start, size = self.cursor.slots[:1].to(self.device), self.keys.shape[2]
        if keys.shape[2] == 1:
            return self._write(start % size, keys, values)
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
        return type(stock) is DynamicCompressedLayer and _has_keys(stock)

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        KVLayer.__init__(self, stock, cursor)
        self.compressed_states = {
            name: t.new_empty(0, 0, t.shape[2]) for name, t in stock.compressed_states.items()
        }
        self.compression_tails = {
            name: t.new_empty(0, *t.shape[1:]) for name, t in stock.compression_tails.items()
        }
        self.record_past, self.needs_mask = False, bool(self.compression_tails)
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

    def _groups(self, name: str, tokens: int) -> int:
        return (
            -(-tokens // self.compression_tails[name].shape[1]) if name in self.compression_tails else tokens
        )


def _in_slots(newest: Tensor, size: int) -> Tensor:
    """The position that each slot of a ring holds."""
    return newest - (newest + size - torch.arange(size, device=newest.device)) % size


def _has_keys(stock: Any) -> bool:
    return bool(
        getattr(stock, "is_initialized", False)
        and stock.keys is not None
        and stock.keys.dim() == stock.values.dim() == 4
    )


class RecurrentLayer(LinearAttentionLayer, CacheLayer):
    """The last inputs of short convolutions, and recurrent states. Zeros stand for a sequence's start."""

    @staticmethod
    def replaces(stock: Any) -> bool:
        return type(stock) is LinearAttentionLayer

    def __init__(self, stock: Any, cursor: Cursor) -> None:
        LinearAttentionLayer.__init__(self, stock.number_of_states)
        self.cursor, self.conv_kernel_size = cursor, dict(stock.conv_kernel_size)
        self.has_previous_state = dict.fromkeys(stock.has_previous_state, True)
        self.conv_states, self.recurrent_states = (
            {index: None if t is None else t.new_empty(0, *t.shape[1:]) for index, t in states.items()}
            for states in (stock.conv_states, stock.recurrent_states)
        )
        self.is_conv_states_initialized = dict(stock.is_conv_states_initialized)
        self.is_recurrent_states_initialized = dict(stock.is_recurrent_states_initialized)
        for tensor in recurrent_parts(self):
            mark_varying(tensor, [0])

    @property
    def state(self) -> tuple[Tensor, ...]:
        return recurrent_parts(self)

    def allocate(self, batch: int, capacity: int) -> None:
        for tensor in recurrent_parts(self):
            tensor.resize_(batch, *tensor.shape[1:])

    def can_repeat(self, query_len: int) -> bool:
        return not recurrent_parts(self)

    def export(self, stock: Any, length: int) -> None:
        for index in range(self.number_of_states):
            if (inputs := self.conv_states[index]) is not None:
                stock.update_conv_state(inputs, index)
            if (state := self.recurrent_states[index]) is not None:
                stock.update_recurrent_state(state, index)
        count_tokens(stock, length)

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        """Returns the inputs that were held and then the new ones, with each token's channels adjacent."""
        held: Any = self.conv_states[state_idx]
        joined = torch.cat([held.mT.to(conv_states.dtype), conv_states.mT], 1)
        real = 1 if conv_states.shape[2] == 1 else self.cursor.real.to(held.device)
        held.copy_(joined.index_select(1, real + torch.arange(held.shape[2], device=held.device)).mT)
        return joined.mT

    def increase_count(self, state_idx: int) -> None:
        """The cursor counts."""

    def get_seq_length(self) -> Any:
        return self.cursor.seen()


def _hybrid(attention: Any, stock_kind: type) -> type[CacheLayer]:
    class HybridLayer(RecurrentLayer, attention):
        """Both kinds of state in one layer."""

        @staticmethod
        def replaces(stock: Any) -> bool:
            return (
                isinstance(stock, LinearAttentionLayer) and isinstance(stock, stock_kind) and _has_keys(stock)
            )

        def __init__(self, stock: Any, cursor: Cursor) -> None:
            RecurrentLayer.__init__(self, stock, cursor)
            attention.__init__(self, stock, cursor)

        @property
        def state(self) -> tuple[Tensor, ...]:
            return *recurrent_parts(self), self.keys, self.values

        def allocate(self, batch: int, capacity: int) -> None:
            RecurrentLayer.allocate(self, batch, capacity)
            attention.allocate(self, batch, capacity)

        def can_repeat(self, query_len: int) -> bool:
            return RecurrentLayer.can_repeat(self, query_len) and attention.can_repeat(self, query_len)

        def export(self, stock: Any, length: int) -> None:
            RecurrentLayer.export(self, stock, length)
            attention.export(self, stock, length)

    return HybridLayer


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

    def update(self, keys: None, values: None, *args: Any, **kwargs: Any) -> tuple[None, None]:
        return keys, values

    def get_max_length(self) -> int:
        return -1


RINGS = (WindowLayer, _hybrid(WindowLayer, DynamicSlidingWindowLayer))
KINDS: tuple[type[CacheLayer], ...] = (
    *RINGS,
    KVLayer,
    IndexedLayer,
    RecurrentLayer,
    _hybrid(KVLayer, DynamicLayer),
    EmptyLayer,
)
