"""One step of continuous batching as one graph.

The graph only reads the paged cache, and returns the new keys and values for one write afterwards. All
layers' caches overlap in one tensor, and a graph that wrote to it might copy it whole.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright import ops
from fusewright.compat.batching import (
    ENGINE_ARGUMENTS,
    CacheGroup,
    MasklessCache,
    cache_groups,
    cu_seqlens_q_of,
)
from fusewright.compat.dynamo import mark_varying
from fusewright.runtime.attention import PAGED
from fusewright.runtime.calls import Variant

Run = Callable[[Variant, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def run_step(forward: Callable[..., Any], kwargs: dict[str, Any], run: Run) -> Any:
    """`run(variant, function, args, kwargs)` calls the function, compiled or not."""
    given = {name: item for name, item in kwargs.items() if name not in ENGINE_ARGUMENTS}
    tokens, kept = given["input_ids"].shape[1], given.get("logits_to_keep")
    lone_row = isinstance(kept, Tensor) and len(kept) == 1 and tokens > 1
    if lone_row:  # a size of one would compile anew
        given["logits_to_keep"] = given["logits_to_keep"].repeat(2)
    given = {name: _varying(item, -1) if isinstance(item, Tensor) else item for name, item in given.items()}
    groups = [_with_varying_sizes(group) for group in cache_groups(kwargs)]
    decode = kwargs["max_length_q"] == 1
    traits = (tokens == 1, groups[0].write_slots is None, groups[0].page, torch.is_grad_enabled())
    variant = Variant("paged_decode" if decode else "paged_prefill", traits=traits)
    starts = _varying(cu_seqlens_q_of(kwargs), 0)
    order = None  # one token's keys are dense as they come
    if tokens > 1:
        order = torch.arange(tokens, device=starts.device)
        mark_varying(order, [0])
    output, writes = run(variant, _step, (forward, given, starts, order, groups, decode), {})
    for group, (slots, rows) in zip(groups, writes, strict=True):
        group.pool.index_copy_(0, slots, rows)
    if lone_row:
        output.logits = output.logits[:, :1]
    return output


def _varying(tensor: Tensor, *dims: int) -> Tensor:
    """A copy, since the graph would be guarded on a view's offset in the engine's buffers."""
    own = tensor.clone(memory_format=torch.contiguous_format)
    mark_varying(own, [dim % own.dim() for dim in dims])
    return own


def _with_varying_sizes(group: CacheGroup) -> CacheGroup:
    pool = group.pool.detach()
    mark_varying(pool, [0])
    return replace(
        group,
        pool=pool,
        cu_seqlens_k=_varying(group.cu_seqlens_k, 0),
        pages=_varying(group.pages, 0, -1),
        write_slots=None if group.write_slots is None else _varying(group.write_slots, 0),
    )


class _Step(MasklessCache):
    """Stands in for the engine's cache. It keeps what the layers store, and gives them their attention."""

    def __init__(
        self, cu_seqlens_q: Tensor, order: Tensor | None, groups: list[CacheGroup], decode: bool
    ) -> None:
        self._order = order
        self._cu_seqlens_q, self._groups, self._decode = cu_seqlens_q, groups, decode
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, k: Tensor, v: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        k, v = self.stored[layer_idx] = self._own_copy(k), self._own_copy(v)
        kwargs[PAGED] = partial(self._attend, layer_idx)
        return k, v

    def _own_copy(self, heads: Tensor) -> Tensor:
        """Written as to a cache, so that RoPE's kernel copies the values out of the merged projection."""
        return (
            heads if self._order is None else heads.new_empty(heads.shape).index_copy_(2, self._order, heads)
        )

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        group = next(group for group in self._groups if layer in group.layers)
        # Views of one length make all layers' sites equal, so that they share a check.
        length = group.pool.shape[0] - (2 * len(group.layers) - 1) * group.page
        first = 2 * group.layers.index(layer) * group.page
        k_cache, v_cache = (group.pool.narrow(0, start, length) for start in (first, first + group.page))
        page = group.page if group.pages.dim() == 2 else 1
        indices = (self._cu_seqlens_q, group.cu_seqlens_k, group.pages)
        options |= {"page": page, "window": group.window, "one_token": self._decode}
        return ops.paged_attention(q, k, v, k_cache, v_cache, *indices, **options)


def _step(
    forward: Callable[..., Any],
    given: dict[str, Any],
    cu_seqlens_q: Tensor,
    order: Tensor | None,
    groups: list[CacheGroup],
    decode: bool,
) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    step, writes = _Step(cu_seqlens_q, order, groups, decode), []
    output = forward(**given, cache=step)
    for group in groups:
        rows = [heads[0].transpose(0, 1) for layer in group.layers for heads in step.stored[layer]]
        slots = _next_slots(group, cu_seqlens_q) if group.write_slots is None else group.write_slots
        planes = torch.arange(len(rows), device=slots.device)[:, None] * group.page
        writes.append(((planes + slots).flatten(), torch.cat(rows)))
    return output, writes


def _next_slots(group: CacheGroup, cu_seqlens_q: Tensor) -> Tensor:
    place = (group.cu_seqlens_k[1:] - group.cu_seqlens_k[:-1] - 1).clamp(min=0).long()
    pages = group.pages.gather(1, place[:, None] // group.page)[:, 0].long()
    is_real = cu_seqlens_q[1:] > cu_seqlens_q[:-1]
    return torch.where(is_real, pages * group.page + place % group.page, group.spare_slot)
