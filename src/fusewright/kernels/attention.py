"""The launchers of the attention kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.decode import RopeAttentionSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.kernels.attention_tiles import (
    AttentionTile,
    choose_tile,
    join_warps,
    paged_tiles,
    split_count,
)
from fusewright.kernels.jit.attention import attention_kernel, join_kernel
from fusewright.kernels.jit.paged import paged_kernel
from fusewright.kernels.launch import dense_rows, launch_options, norm_options, on_device, power_of_two
from fusewright.kernels.rope import ASSERTING, head_options
from fusewright.target import Target


class _Op(NamedTuple):
    kv_heads: int
    group: int
    width: int
    span: int
    v_width: int
    v_span: int
    one_token: bool
    scale: float
    causal: bool
    softcap: float | None

    @classmethod
    def of(cls, spec: AttentionSpec, q: Tensor, v: Tensor, one_token: bool) -> "_Op":
        (_, heads, _, width), (_, kv_heads, _, v_width) = q.shape, v.shape
        span, v_span = (max(power_of_two(size), 16) for size in (width, v_width))
        sizes = (kv_heads, heads // kv_heads, width, span, v_width, v_span)
        return cls(*sizes, one_token, spec.scale, spec.causal, spec.softcap)

    def tile(self, masked: bool, itemsize: int, sequences: int, target: Target) -> AttentionTile:
        key_bytes, crowded = (self.span + self.v_span) * itemsize, sequences * self.kv_heads > target.cores
        return choose_tile(self.group, self.one_token, masked, key_bytes, crowded, target)


@contextlib.contextmanager
def _joined(out: Tensor, splits: int, op: _Op, target: Target) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Where a kernel launched inside stores its results. Those of several splits are joined afterwards."""
    with on_device(out):
        if splits == 1:
            yield out, None
            return
        partials = out.new_empty([out.numel() // op.v_width, splits, op.v_width], dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
        yield partials, log_sums
        span = power_of_two(splits)
        options = launch_options(target, join_warps(span * op.v_span))
        join_kernel[(len(partials),)](
            partials, log_sums, out, splits, op, span, target.overlaps_launches, **options
        )


def run_attention(
    spec: AttentionSpec,
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    *,
    tile: AttentionTile | None = None,
    splits: int | None = None,
    **step: Any,
) -> list[Tensor]:
    """`mask` is boolean, and the same for every head. `step` is for `run_rope_attention`."""
    (out,) = spec.allocate(q, k, v)
    if out.numel() == 0:
        return [out]
    batch, tokens, length = len(q), q.shape[2], v.shape[2]
    op = _Op.of(spec, q, v, tokens == 1)
    tile = tile or op.tile(mask is not None, q.itemsize, batch, target)
    blocks = -(-tokens * op.group // tile.rows)
    splits = splits or split_count(batch * op.kv_heads * blocks, length, target)
    mask_strides = (0, 0)
    if mask is not None:
        mask = dense_rows(mask.expand(-1, -1, -1, length)).expand(batch, 1, tokens, length).view(torch.uint8)
        mask_strides = (mask.stride(0) if batch > 1 else 0, mask.stride(2) if tokens > 1 else 0)
    q, k, v = dense_rows(q), dense_rows(k), dense_rows(v)
    with _joined(out, splits, op, target) as (partials, log_sums):
        attention_kernel[batch * op.kv_heads, blocks, splits](
            q,
            k,
            v,
            mask,
            None if sinks is None else sinks.contiguous(),
            partials,
            log_sums,
            *(tensor.stride()[:3] for tensor in (q, k, v)),
            *mask_strides,
            tokens,
            length,
            op,
            tile,
            **step,
            num_stages=tile.stages,
            **launch_options(target, tile.warps),
        )
    return [out]


def run_rope_attention(
    spec: RopeAttentionSpec, target: Target, *operands: Any, splits: int | None = None
) -> list[Tensor]:
    """A head's width is a power of two, from 16."""
    q, k, q_weight, k_weight, cos, sin, v, position, mask, sinks, k_cache, v_cache = operands
    new = tuple(dense_rows(tensor).expand(len(q), -1, -1, -1) for tensor in (k, v, cos, sin))
    step = {
        "new": new,
        "new_strides": tuple((*tensor.stride()[:2], 0) for tensor in new),
        "q_weight": q_weight if q_weight is None else q_weight.contiguous(),
        "k_weight": k_weight if k_weight is None else k_weight.contiguous(),
        "position": position,
        "HEAD": head_options(q, cos),
        "NORM": norm_options(spec.rope.norm, q_weight is not None),
    }
    return run_attention(
        spec.attention, target, q, k_cache, v_cache, mask, sinks, splits=splits, **step, **ASSERTING
    )


def run_paged_attention(
    spec: PagedAttentionSpec, target: Target, *operands: Any, splits: int | None = None
) -> list[Tensor]:
    """The caches' last dimension is contiguous."""
    q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks = operands
    (out,) = spec.allocate(*operands)
    if out.numel() == 0:
        return [out]
    tokens, sequences = q.shape[2], len(query_starts) - 1
    op = _Op.of(spec.dense, q, v, spec.one_token)
    tile, cache_tile = paged_tiles(op.tile(False, q.itemsize, sequences, target), spec, target)
    longest = min(pages.shape[-1] * spec.page, spec.window or 2**31)
    splits = splits or (split_count(tokens * op.kv_heads, longest, target) if spec.one_token else 1)
    new, pages = [dense_rows(tensor) for tensor in (q, k, v)], dense_rows(pages)
    with _joined(out, splits, op, target) as (partials, log_sums):
        paged_kernel[tokens * op.group // tile.rows + sequences + 1, op.kv_heads, splits](
            *new,
            k_cache,
            v_cache,
            query_starts.contiguous(),
            key_starts.contiguous(),
            pages,
            None if sinks is None else sinks.contiguous(),
            partials,
            log_sums,
            *((0, *tensor.stride()[1:3]) for tensor in new),
            k_cache.stride()[:2],
            v_cache.stride()[:2],
            pages.stride(0) if pages.dim() == 2 else None,
            tokens,
            sequences,
            op,
            tile,
            cache_tile,
            spec.page,
            spec.window,
            num_stages=tile.stages,
            **launch_options(target, tile.warps),
        )
    return [out]
