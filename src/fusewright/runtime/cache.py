"""The cache that the runner decodes into."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer

from fusewright.compat.cache import recurrent_parts, self_attention_part
from fusewright.compat.dynamo import mark_varying
from fusewright.compat.transformers import CACHE_ARGUMENT, max_positions
from fusewright.errors import first_line
from fusewright.models.probe import probe_tokens, probing, replica
from fusewright.models.record import record_of
from fusewright.runtime.cache_layers import CacheLayer, Cursor, EmptyLayer, IndexedLayer, KVLayer, WindowLayer
from fusewright.runtime.cache_recurrent import RecurrentLayer, hybrid
from fusewright.runtime.shapes import MAX_CAUSAL_TOKENS

RINGS = (WindowLayer, hybrid(WindowLayer, DynamicSlidingWindowLayer))
KINDS: tuple[type[CacheLayer], ...] = (
    *RINGS,
    KVLayer,
    IndexedLayer,
    RecurrentLayer,
    hybrid(KVLayer, DynamicLayer),
    EmptyLayer,
)


class UnsupportedCache(Exception):
    """The model's cache holds state that no `CacheLayer` takes."""


CacheLayout = list[tuple[type[CacheLayer], Any]]  # each layer's kind, and the stock layer that it replaces


def cache_layout(model: PreTrainedModel, *, whole: bool = True, rings: bool = False) -> CacheLayout:
    """From a probe. Unless it is `whole`, the model may lack the last layers of its configuration.

    With `rings`, sliding layers keep only their window.
    """
    try:
        with replica(model) as copy, probing():
            output = copy(input_ids=probe_tokens(copy), use_cache=True, return_dict=True)
    except Exception as error:  # any model may refuse the made-up input
        raise UnsupportedCache(f"the model raised {first_line(error)!r} on a call of two tokens") from error
    cache = self_attention_part(output.get(CACHE_ARGUMENT))
    if type(cache) is not DynamicCache:
        raise UnsupportedCache(
            "the model has no cache" if cache is None else f"its cache is a {type(cache).__name__}"
        )
    while not whole and len(cache.layers) > 1 and _is_unused(cache.layers[-1]):
        cache.layers.pop()
    layout = []
    for index, layer in enumerate(cache.layers or [None]):
        slides = rings and getattr(layer, "sliding_window", 0) < max_positions(model)
        if (
            kind := next((k for k in KINDS if (slides or k not in RINGS) and k.replaces(layer)), None)
        ) is None:
            raise UnsupportedCache(
                f"layer {index} has a {type(layer).__name__} cache, which is not supported"
            )
        layout.append((kind, layer))
    record = record_of(model)
    skipped = record.skipped_layers if record else ()
    # Layers that store nothing share one entry, since each tensor of the cache takes time to trace.
    first: dict[Any, Any] = {}
    return [first.setdefault(own[0], own) if index in skipped else own for index, own in enumerate(layout)]


def _is_unused(layer: Any) -> bool:
    return getattr(layer, "keys", None) is None and not recurrent_parts(layer)


class RunnerCache(Cache):
    layers: list[Any]

    def __init__(self, layout: CacheLayout, device: torch.device) -> None:
        slots = torch.empty(MAX_CAUSAL_TOKENS, dtype=torch.int64, device=device)
        self.cursor = Cursor(slots, slots.new_ones(1), slots.new_empty(0, 0))
        for tensor in (slots, self.cursor.extent):
            mark_varying(tensor, [0])
        self.is_recurrent = any(recurrent_parts(stock) for _, stock in layout)
        self.batch = self.capacity = 0
        made = {id(stock): kind(stock, self.cursor) for kind, stock in layout}
        self._distinct = list(made.values())
        self.needs_mask = any(layer.needs_mask for layer in self._distinct)
        self.can_roll_back = all(layer.can_roll_back for layer in self._distinct)
        self._recurrent = [layer for layer in self._distinct if isinstance(layer, RecurrentLayer)]
        self.histories = [tensor for layer in self._recurrent for tensor in layer.histories]
        self._kinds = list({(type(layer), len(layer.state)): layer for layer in self._distinct}.values())
        super().__init__(layers=[made[id(stock)] for _, stock in layout])

    @property
    def is_compileable(self) -> bool:
        """In a step this keeps a lone token's mask, which hides the empty slots.

        Outside, it would have `generate` build the mask on its own, outside the graph.
        """
        return self.cursor.in_step

    def allocate(self, batch: int, capacity: int) -> None:
        self.batch, self.capacity = batch, capacity
        self.cursor.extent.resize_(capacity, 0)
        for layer in self._distinct:
            layer.allocate(batch, capacity)
        self.reset()

    def reset(self) -> None:
        """A masked slot is still multiplied by zero, so it must not hold NaN."""
        self.cursor.length, self.cursor.in_step = 0, False
        self.set_verifying(False)
        self.clear()

    def recurrent_states(self) -> list[Tensor]:
        """One for each of `histories`, with the shape of its slots."""
        return [tensor for layer in self._recurrent for tensor in layer.as_in_histories()]

    def set_verifying(self, verifying: bool) -> None:
        self.cursor.verifying = verifying
        for layer in self._recurrent:
            layer.follow_cursor()

    @property
    def state(self) -> list[Tensor]:
        return [tensor for layer in self._distinct for tensor in layer.state]

    def clear(self) -> None:
        torch._foreach_zero_(self.state)

    def can_repeat(self, query_len: int) -> bool:
        return all(layer.can_repeat(query_len) for layer in self._kinds)

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        self.cursor.extent.resize_(capacity, 0)
        for layer in self._distinct:
            layer.grow(self.batch, capacity)

    def begin_step(self, query_len: int, real: int) -> None:
        """Padding follows the `real` tokens."""
        cursor = self.cursor
        torch.arange(cursor.length, cursor.length + query_len, out=cursor.slots.resize_(query_len))
        if query_len > 1 and not self.can_repeat(query_len):
            cursor.real.fill_(real)
        cursor.in_step = True

    def end_step(self, real: int) -> None:
        self.cursor.length, self.cursor.in_step = self.cursor.length + real, False

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.cursor.seen()

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        return layer.ring() if isinstance(layer, WindowLayer) else self.cursor.seen()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        full = next((own for own in self.layers if isinstance(own, KVLayer) and not own.is_sliding), None)
        return (self.cursor.extent.shape[0] if full is None else full.keys.shape[2]), 0
