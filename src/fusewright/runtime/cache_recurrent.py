"""The cache layers with convolutions' inputs and recurrent states."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from fusewright.compat.cache import count_tokens, recurrent_parts
from fusewright.compat.dynamo import mark_varying
from fusewright.runtime.cache_layers import CacheLayer, Cursor, copy_given, has_keys


class RecurrentLayer(LinearAttentionLayer, CacheLayer):
    """The last inputs of short convolutions, and recurrent states. Zeros stand for a sequence's start.

    While verifying, each of these `parts` gives way to a history, with its value after each token of a step.
    """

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
        self.parts, self._states = recurrent_parts(self), self.recurrent_states
        self._conv_histories = {
            i: t.new_empty(0, *t.mT.shape) for i, t in self.conv_states.items() if t is not None
        }
        self._state_histories = {
            i: None if t is None else t.new_empty(0, *t.shape) for i, t in self._states.items()
        }
        tables = (self._conv_histories, self._state_histories)
        self.histories = tuple(t for table in tables for t in table.values() if t is not None)
        for tensor, history in zip(self.parts, self.histories, strict=True):
            mark_varying(tensor, [0])
            mark_varying(history, [0, 1])

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.parts

    def allocate(self, batch: int, capacity: int) -> None:
        for tensor in self.parts:
            tensor.resize_(batch, *tensor.shape[1:])

    def as_in_histories(self) -> list[Tensor]:
        """Views of `parts`. A history has each token's channels adjacent."""
        return [own.mT if index < len(self._conv_histories) else own for index, own in enumerate(self.parts)]

    def follow_cursor(self) -> None:
        """The model hands its state to our scan, which also takes a history."""
        self.recurrent_states = self._state_histories if self.cursor.verifying else self._states

    def can_repeat(self, query_len: int) -> bool:
        return not self.parts

    def export(self, stock: Any, length: int) -> None:
        for index in range(self.number_of_states):
            if (inputs := self.conv_states[index]) is not None:
                stock.update_conv_state(inputs, index)
            if (state := self.recurrent_states[index]) is not None:
                stock.update_recurrent_state(state, index)
        count_tokens(stock, length)

    def take_over(self, stock: Any, length: int) -> None:
        for own, given in ((self.conv_states, stock.conv_states), (self._states, stock.recurrent_states)):
            for index, held in own.items():
                if held is not None:
                    copy_given(held, given.get(index))

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        """Returns the inputs that were held and then the new ones, with each token's channels adjacent."""
        if self.cursor.verifying:
            return self._with_history(conv_states, self._conv_histories[state_idx])
        held: Any = self.conv_states[state_idx]
        joined = torch.cat([held.mT.to(conv_states.dtype), conv_states.mT], 1)
        real = 1 if conv_states.shape[2] == 1 else self.cursor.real.to(held.device)
        held.copy_(joined.index_select(1, real + torch.arange(held.shape[2], device=held.device)).mT)
        return joined.mT

    def _with_history(self, new: Tensor, history: Tensor) -> Tensor:
        joined = torch.cat([history.index_select(0, self.cursor.real - 1)[0].to(new.dtype), new.mT], 1)
        slots = torch.arange(new.shape[2], device=new.device)
        windows = slots[:, None] + torch.arange(1, history.shape[2] + 1, device=new.device)
        history.index_copy_(0, slots, joined[:, windows].transpose(0, 1).to(history.dtype))
        return joined.mT

    def increase_count(self, state_idx: int) -> None:
        """The cursor counts."""

    def get_seq_length(self) -> Any:
        return self.cursor.seen()


def hybrid(attention: Any, stock_kind: type) -> type[CacheLayer]:
    class HybridLayer(RecurrentLayer, attention):
        """Both kinds of state in one layer."""

        @staticmethod
        def replaces(stock: Any) -> bool:
            return (
                isinstance(stock, LinearAttentionLayer) and isinstance(stock, stock_kind) and has_keys(stock)
            )

        def __init__(self, stock: Any, cursor: Cursor) -> None:
            RecurrentLayer.__init__(self, stock, cursor)
            attention.__init__(self, stock, cursor)

        @property
        def state(self) -> tuple[Tensor, ...]:
            return *self.parts, self.keys, self.values

        def allocate(self, batch: int, capacity: int) -> None:
            RecurrentLayer.allocate(self, batch, capacity)
            attention.allocate(self, batch, capacity)

        def can_repeat(self, query_len: int) -> bool:
            return RecurrentLayer.can_repeat(self, query_len) and attention.can_repeat(self, query_len)

        def export(self, stock: Any, length: int) -> None:
            RecurrentLayer.export(self, stock, length)
            attention.export(self, stock, length)

        def take_over(self, stock: Any, length: int) -> None:
            RecurrentLayer.take_over(self, stock, length)
            attention.take_over(self, stock, length)

    return HybridLayer
