"""Transformers' continuous batching: its manager, and the layout of its paged cache."""

import contextlib
import copy
import inspect
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from transformers import ContinuousBatchingConfig, PreTrainedModel
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
)

from fusewright.compat.dynamo import without_giving_up
from fusewright.errors import ModelError

# Earlier releases update the cache inside the attention function, and lay it out otherwise.
IS_KNOWN_ENGINE = (
    "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
    and hasattr(ContinuousBatchingManager, "_get_batch_processor")
    and hasattr(ContinuousBatchingConfig, "page_size")
)
ENGINE_ARGUMENTS = (
    "attention_mask",
    "block_table",
    "cache",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "is_causal",
    "logits_indices",
    "logits_processor_args",
    "max_length_k",
    "max_length_q",
    "read_index",
    "write_index",
)
_POOLS: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()


def is_engine_call(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("cache"), PagedAttentionCache)


class MasklessCache(PagedAttentionCache):
    """A base for stand-ins. Models build no mask for a cache of this class."""

    def __init__(self) -> None:
        pass


@dataclass(frozen=True)
class CacheGroup:
    """Layers of one kind. The `i`th keeps its keys from `pool[2 * i * page]` on, its values a page later."""

    layers: tuple[int, ...]
    page: int
    window: int | None
    spare_slot: int  # takes the writes of padding
    pool: Tensor  # [slots, heads, width]
    key_starts: Tensor
    pages: Tensor  # a table, or a slot for each key
    write_slots: Tensor | None  # without them, each sequence has one token and the table gives its slot


def _pool_of(allocator: Any) -> Tensor:
    """The layout is checked once, since every step comes here."""
    if allocator not in _POOLS:
        planes = [plane for layer in allocator.layer_indices for plane in allocator._kv_token_views[layer]]
        pool, page = planes[0], allocator.tokens_per_page
        if any(plane.data_ptr() != pool[i * page].data_ptr() for i, plane in enumerate(planes)):
            raise ModelError(
                "this Transformers lays out its paged cache in a new way; set fuse_attention=false"
            )
        _POOLS[allocator] = pool
    return _POOLS[allocator]


class _PageNumbers:
    """Stands in for an allocator's `get_read_indices`, whose slot for each key takes longer than a decode."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = weakref.proxy(allocator)

    def __call__(self, request_id: str, past_length: int, query_length: int) -> list[int]:
        page, blocks = self._allocator.tokens_per_page, self._allocator.block_table[request_id]
        pages_in_block = self._allocator.block_physical_stride // page
        return [block * pages_in_block for block in blocks[: -(-(past_length + query_length) // page)]]


def _as_table(numbers: Tensor, key_starts: Tensor, page: int, most_keys: int) -> Tensor:
    """A row for each sequence's page numbers. What follows them in the row is never read."""
    counts = (key_starts.diff() + page - 1) // page
    columns = torch.arange(most_keys // page + 2, device=numbers.device)  # a size of one would compile anew
    return numbers[((counts.cumsum(0) - counts)[:, None] + columns).clamp(max=len(numbers) - 1)].int()


def query_starts_of(kwargs: dict[str, Any]) -> Tensor:
    return _never_alone(kwargs["cu_seq_lens_q"], kwargs)


def _never_alone(starts: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """A lone prompt is followed by an empty sequence, since a table of one row would compile anew."""
    return torch.cat([starts, starts[-1:]]) if len(starts) == 2 and kwargs["max_length_q"] > 1 else starts


def cache_groups(kwargs: dict[str, Any]) -> list[CacheGroup]:
    groups, table = [], kwargs.get("block_table")
    for kind, allocator in kwargs["cache"].cache_allocators.items():
        layers, page = tuple(allocator.layer_indices), allocator.tokens_per_page
        pool, index = _pool_of(allocator), allocator.index
        key_starts = _never_alone(kwargs["cu_seq_lens_k"][kind], kwargs)
        if table is None:
            writes, reads = kwargs["write_index"][index], kwargs["read_index"][index]
            pages = reads if len(reads) else writes  # never read then, and an empty one would recompile
            if isinstance(allocator.get_read_indices, _PageNumbers):
                pages = _as_table(pages, key_starts, page, kwargs["max_length_k"][kind])
        else:
            writes, pages = None, table[index]
        window = getattr(allocator, "sliding_window", None)
        groups.append(
            CacheGroup(layers, page, window, allocator.write_trash_index, pool, key_starts, pages, writes)
        )
    return groups


class Manager(ContinuousBatchingManager):
    """The stock manager, with the model's attention set to `attention` for as long as it runs."""

    def __init__(self, model: PreTrainedModel, attention: str, **settings: Any) -> None:
        self._attention = attention
        self._uncompiled = getattr(model.forward, "uncompiled", contextlib.nullcontext)
        super().__init__(model=model, **settings)

    def switch_to_cb_friendly_attn(self, model: PreTrainedModel, *options: Any) -> None:
        before = self._original_attn_impl or model.config._attn_implementation  # type: ignore[has-type]
        model.set_attn_implementation(self._attention)
        self._finish_switch(model, *options)
        self._original_attn_impl = before

    def _finish_switch(self, model: PreTrainedModel, *options: Any) -> None:
        super().switch_to_cb_friendly_attn(model, *options)

    def _get_batch_processor(self) -> Any:
        """This sizes the cache by trial runs, which hook the model and measure its memory."""
        with self._uncompiled():
            return super()._get_batch_processor()


class PagedManager(Manager):
    """Treats `attention` as the engine treats flash attention: no masks, a block table and CUDA graphs."""

    def __init__(self, model: PreTrainedModel, attention: str, capturable: bool, **settings: Any) -> None:
        asked = copy.deepcopy(settings["continuous_batching_config"])
        if asked.use_cuda_graph is None:
            asked.use_cuda_graph = capturable
        if not asked.kv_padding_interval_size:  # padded keys cost nothing here, and each size takes a graph
            asked.kv_padding_interval_size = 2**31
        if asked.use_async_batching is None:
            asked.use_async_batching = capturable and any(asked.cuda_graph_booleans)
        settings["continuous_batching_config"] = replace(asked, max_blocks_per_request=0)
        super().__init__(model, attention, **settings)
        initialization.resolve_using_hints(asked, settings["workload_hints"])
        initialization.resolve_without_hints(asked)
        self.continuous_batching_config.max_blocks_per_request = asked.max_blocks_per_request
        # Without a card, a CUDA build of torch 2.11 leaves its device guard to the first thread that traces,
        # and crashes once that has ended, as the engine's does.
        with FakeTensorMode():
            pass

    def _finish_switch(self, model: PreTrainedModel, *options: Any) -> None:
        """The engine would refuse an attention that it does not know."""

    def _get_batch_processor(self) -> Any:
        processor = super()._get_batch_processor()
        for allocator in processor.cache.cache_allocators.values():
            if allocator.supports_block_table:
                allocator.get_read_indices = _PageNumbers(allocator)
        return processor


def warm_up_stock(manager: Any) -> None:
    """Has a stock engine compile as well as it can, now and in its own thread, which has its own settings."""
    manager._run_generation_loop = without_giving_up()(manager._run_generation_loop)
    with without_giving_up():
        if IS_KNOWN_ENGINE:  # Inductor tunes for the first size that it sees, which would be one request
            manager.batch_processor = manager._get_batch_processor()
            most = manager.continuous_batching_config.max_requests_per_batch
            manager.batch_processor.model_runner.run_one_warmup(manager.model, most, None)
        manager.warmup()


def has_kept_manager(model: PreTrainedModel) -> bool:
    return getattr(model, "_cached_continuous_batching_manager", None) is not None


def manager_settings(
    model: PreTrainedModel,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> dict[str, Any]:
    """The arguments of `init_continuous_batching`, with its defaults."""
    generation = copy.deepcopy(generation_config or model.generation_config)
    if generation.eos_token_id is None:
        generation.eos_token_id = -1
    batching = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    return {
        "generation_config": generation,
        "continuous_batching_config": batching or ContinuousBatchingConfig(),
        "workload_hints": workload_hints,
    }
