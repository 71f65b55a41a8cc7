"""Transformers' continuous batching: its manager, and the layout of its paged cache."""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig

from fusewright.compat.private import moved, private
from fusewright.errors import ModelError

ContinuousBatchingManager: Any = private("generation.continuous_batching:ContinuousBatchingManager")
PagedAttentionCache: Any = private("generation.continuous_batching:PagedAttentionCache")
initialization: Any = private("generation.continuous_batching.initialization:")
MOVED = moved(ContinuousBatchingManager, PagedAttentionCache, initialization)
# Earlier releases update the cache inside the attention function, and lay it out otherwise.
IS_KNOWN_ENGINE = (
    not MOVED
    and "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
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
    pool: Tensor  # [slots, heads, head_dim]
    cu_seqlens_k: Tensor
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


class PageNumbers:
    """Stands in for an allocator's `get_read_indices`, whose slot for each key takes longer than a decode."""

    def __init__(self, allocator: Any) -> None:
        self._allocator = weakref.proxy(allocator)

    def __call__(self, request_id: str, past_length: int, query_length: int) -> list[int]:
        page, blocks = self._allocator.tokens_per_page, self._allocator.block_table[request_id]
        pages_in_block = self._allocator.block_physical_stride // page
        return [block * pages_in_block for block in blocks[: -(-(past_length + query_length) // page)]]


def _as_table(numbers: Tensor, cu_seqlens_k: Tensor, page: int, most_keys: int) -> Tensor:
    """A row for each sequence's page numbers. What follows them in the row is never read."""
    counts = (cu_seqlens_k.diff() + page - 1) // page
    columns = torch.arange(most_keys // page + 2, device=numbers.device)  # a size of one would compile anew
    return numbers[((counts.cumsum(0) - counts)[:, None] + columns).clamp(max=len(numbers) - 1)].int()


def cu_seqlens_q_of(kwargs: dict[str, Any]) -> Tensor:
    return _never_alone(kwargs["cu_seq_lens_q"], kwargs)


def _never_alone(starts: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """A lone prompt is followed by an empty sequence, since a table of one row would compile anew."""
    return torch.cat([starts, starts[-1:]]) if len(starts) == 2 and kwargs["max_length_q"] > 1 else starts


def cache_groups(kwargs: dict[str, Any]) -> list[CacheGroup]:
    groups, table = [], kwargs.get("block_table")
    for kind, allocator in kwargs["cache"].cache_allocators.items():
        layers, page = tuple(allocator.layer_indices), allocator.tokens_per_page
        pool, index = _pool_of(allocator), allocator.index
        cu_seqlens_k = _never_alone(kwargs["cu_seq_lens_k"][kind], kwargs)
        if table is None:
            writes, reads = kwargs["write_index"][index], kwargs["read_index"][index]
            pages = reads if len(reads) else writes  # never read then, and an empty one would recompile
            if isinstance(allocator.get_read_indices, PageNumbers):
                pages = _as_table(pages, cu_seqlens_k, page, kwargs["max_length_k"][kind])
        else:
            writes, pages = None, table[index]
        window = getattr(allocator, "sliding_window", None)
        groups.append(
            CacheGroup(layers, page, window, allocator.write_trash_index, pool, cu_seqlens_k, pages, writes)
        )
    return groups
