"""Runs a model's steps on one cache: prefill in buckets and chunks, and decode, under CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from fusewright.compat.transformers import CACHE_ARGUMENT, max_positions
from fusewright.models.modules import foreign_code
from fusewright.runtime.cache import CacheLayout, RunnerCache
from fusewright.runtime.calls import HIDDEN_LAYERS, can_skip_mask, tokens_of
from fusewright.runtime.cuda_graphs import Launch, StepGraphs
from fusewright.runtime.media import has_media, without_media_layout
from fusewright.runtime.recurrent import REAL_TOKENS
from fusewright.runtime.shapes import (
    MAX_STEP_TOKENS,
    StepShape,
    chunk_size,
    conversation_capacity,
    first_capacity,
    grown_capacity,
    query_bucket,
)

_PER_TOKEN = ("input_ids", "position_ids")
_MEDIA_RUN_EAGERLY = (
    "a prompt with an image, a video or audio is prefilled uncompiled; its decode is not affected"
)


class ModelRunner:
    """Owns a cache, and the graphs that were captured on it. It serves one `generate` call at a time."""

    def __init__(
        self,
        model: PreTrainedModel,
        layout: CacheLayout,
        graphs: StepGraphs | None,
        *,
        chunks: bool,
        pads: bool,
        capacity_for: Callable[[int, int, int], int] = first_capacity,
    ) -> None:
        """`chunks` and `pads` are for a model in which no token's result depends on later tokens."""
        self.cache, self.graphs = RunnerCache(layout, model.device), graphs
        self._model, self._chunks, self._pads, self._capacity_for = model, chunks, pads, capacity_for
        self._unmasked = torch.ones((), dtype=torch.bool, device=model.device)
        self.hidden_layers: tuple[int, ...] = ()  # whose states each step also returns
        self.hidden_states: list[Tensor] = []  # of the steps whose position the host knows
        self.is_placed = False  # the caller has put each step's slots into the cursor

    @contextlib.contextmanager
    def serving(
        self, batch: int, prompt_len: int, max_length: int, callbacks: list[Any], *, continues: bool = False
    ) -> Iterator[None]:
        """Inside, a call of the model on `self.cache` comes to `run`. Only `callbacks` run between them."""
        self._expire()
        capacity_for = conversation_capacity if continues else self._capacity_for
        # First, so that the GPU clears the cache while the host does the rest.
        self.cache.allocate(batch, capacity_for(batch, prompt_len, max_length - prompt_len))
        self._forward, self._max_length = self._model.forward, max_length
        self._max_positions = max_positions(self._model)
        in_model = self._forward.foreign_code()
        self.has_foreign_model = in_model is not None
        self._splits, self.foreign = self._chunks and not in_model, in_model or foreign_code(callbacks)
        if self.foreign and self.graphs:
            cost = "runs prefill without CUDA graphs, and " if in_model else ""
            why = f"generate() {cost}checks the model again at every step, since {self.foreign} may change it"
            self._forward.note_slow_path(why)
        try:
            self._forward.runners[id(self.cache)] = self
            yield
        finally:
            self._forward.runners.pop(id(self.cache), None)
            self.hidden_layers, self.hidden_states, self.is_placed = (), [], False
            self._expire()

    def run(self, inputs: dict[str, Any]) -> Any:
        """One call of the model's `forward`, as one step or several."""
        inputs = {name: item for name, item in inputs.items() if name != CACHE_ARGUMENT}
        batch, count = tokens_of(inputs).shape[:2]
        if self.hidden_layers:
            inputs["output_hidden_states"] = True
        if self.is_placed:
            return self._placed_step(inputs, count)
        if has_media(inputs):
            self._forward.note_slow_path(_MEDIA_RUN_EAGERLY)
            with self._forward.uncompiled():
                return self._step(inputs, count, count, graphed=False)
        inputs = without_media_layout(inputs)
        if count == 1 or not self._can_split(inputs, count):
            return self._step(inputs, count, count, graphed=count == 1)
        cached, start, mask = self.cache.cursor.length, 0, inputs["attention_mask"]
        while start < count:
            is_long = start == cached == 0 and count > chunk_size(batch) and not self.cache.needs_mask
            real = min(chunk_size(batch, is_long and can_skip_mask(self._model, mask, count)), count - start)
            graphed = batch * real <= MAX_STEP_TOKENS
            query_len = self._query_len(real) if graphed else real
            chunk = {
                name: extended(inputs[name][..., start : start + real], query_len) for name in _PER_TOKEN
            }
            chunk["attention_mask"] = mask[:, : cached + start + real]
            if query_len > 1:
                chunk["logits_to_keep"] = inputs["input_ids"].new_full([1], real - 1)
            output = self._step(inputs | chunk, real, query_len, graphed=graphed)
            start += real
        return output

    def _can_split(self, inputs: dict[str, Any], count: int) -> bool:
        """Only plain text, and within the model's positions, past which RoPE may scale with the length."""
        tensors = {name: x for name, x in inputs.items() if not isinstance(x, int | float | str | None)}
        length = self.cache.cursor.length + count
        return (
            self._splits
            and tensors.keys() == {*_PER_TOKEN, "attention_mask"}
            and inputs.get("logits_to_keep") == 1
            and tensors["position_ids"].shape[-1] == count
            and getattr(tensors["attention_mask"], "shape", ())[1:] == (length,)
            and length <= self._max_positions
        )

    def _query_len(self, real: int) -> int:
        fits = self.cache.cursor.length + query_bucket(real) <= self._max_positions
        return query_bucket(real) if self._pads and fits else real

    def _step(self, inputs: dict[str, Any], real: int, query_len: int, *, graphed: bool) -> Any:
        """Padding follows the `real` tokens, which do not attend to it. It enters no layer's state."""
        cache, start, mask = self.cache, self.cache.cursor.length, inputs.get("attention_mask")
        self.reserve(start + query_len)
        causal = (
            start == 0 and query_len > 1 and not cache.needs_mask and can_skip_mask(self._model, mask, real)
        )
        if causal:
            inputs = inputs | {"attention_mask": None}
        elif isinstance(mask, Tensor) and mask.dim() == 2:
            inputs = inputs | {"attention_mask": self._lengthened(mask, query_len)}
        shape = StepShape(cache.batch, query_len, cache.capacity, causal, False, self.hidden_layers)
        cache.begin_step(query_len, real)
        can_undo = start == 0 or cache.can_repeat(query_len)
        output = self._replayed(shape, inputs, can_undo) if graphed else self._guarded_step(shape, inputs)
        cache.end_step(real)
        if self.hidden_layers:
            self.hidden_states.append(output.hidden_states[:, :real])
        return output

    def reserve(self, slots: int) -> None:
        if slots > self.cache.capacity:
            self._expire()
            self.cache.grow(grown_capacity(self.cache.capacity, slots, self._max_length))

    def in_decode_buffers(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copies, where possible in the tensors that the graph of a decode step reads."""
        shape = StepShape(self.cache.batch, 1, self.cache.capacity)
        held = self.graphs.buffers_like(shape, inputs) if self.graphs else {}
        return {name: held.get(name, torch.empty_like(x)).copy_(x) for name, x in inputs.items()}

    def _placed_step(self, inputs: dict[str, Any], query_len: int) -> Any:
        cache, cursor = self.cache, self.cache.cursor
        shape = StepShape(cache.batch, query_len, cache.capacity, False, cursor.verifying, self.hidden_layers)
        cursor.in_step = True
        output = self._replayed(shape, inputs, cache.can_repeat(query_len))
        cursor.in_step = False
        return output

    def _replayed(self, shape: StepShape, inputs: dict[str, Any], can_undo: bool) -> Any:
        """Under a CUDA graph, if there are any."""
        step = functools.partial(self._guarded_step, shape)
        if not self.graphs:
            return step(inputs)
        undo = functools.partial(self._undo, shape.query_len) if can_undo else None
        return self.graphs.run(shape, inputs, step, pure=self.foreign is None, undo=undo)

    def _lengthened(self, mask: Tensor, query_len: int) -> Tensor:
        """To one size for all steps of a shape. Recurrent layers take a mask's end for the step's tokens."""
        cache, start = self.cache, self.cache.cursor.length
        padded = F.pad(mask, (0, max(cache.capacity - mask.shape[1], 0)))
        if not cache.is_recurrent or query_len == 1:
            return padded
        # Without graphs any size will do, and on a CPU torch 2.11 miscompiles a mask longer than the cache.
        return torch.cat([padded, padded[:, start : start + query_len]], 1) if self._pads else mask

    def _undo(self, query_len: int) -> bool:
        if needed := not self.cache.can_repeat(query_len):
            self.cache.clear()
        return needed

    def _guarded_step(self, shape: StepShape, inputs: dict[str, Any], launch: Launch | None = None) -> Any:
        if shape.causal:
            inputs = inputs | {"attention_mask": self._unmasked.expand(shape.batch, shape.query_len)}
        if self.cache.is_recurrent and (self._pads or shape.verifies) and shape.query_len > 1:
            inputs = inputs | {REAL_TOKENS: self.cache.cursor.real}
        if shape.hidden_layers:
            inputs = inputs | {HIDDEN_LAYERS: shape.hidden_layers}
        return self._forward.step(
            inputs | {CACHE_ARGUMENT: self.cache}, launch, may_have_changed=self.foreign is not None
        )

    def _expire(self) -> None:
        if self.graphs:
            self.graphs.expire()


def extended(tensor: Tensor, length: int) -> Tensor:
    """By its last entry. The pad token's row may be zero, which some FP8 layers turn into NaN."""
    if (missing := length - tensor.shape[-1]) == 0:
        return tensor
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], missing)], -1)
