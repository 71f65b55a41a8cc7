"""Inputs for the ops on attention heads. Their regions hold no reshape, so any sizes will do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.compiler.check.execute import traced_shape
from fusewright.compiler.check.trials.base import Noise, Trial, in_layout_of
from fusewright.compiler.graph.nodes import shape, static_size, value
from fusewright.compiler.plan.region import Region
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.rope import RopeSpec

_BATCH, _TOKENS = 2, 19
_SHORT_CACHE, _LONG_CACHE = 150, 1100  # a long one is split between programs


def _capped(node: Node, limits: dict[int, int]) -> list[int]:
    """The traced shape, with each dimension in `limits` at its limit unless it is fixed and smaller."""
    sizes = traced_shape(node)
    for dim, limit in limits.items():
        sizes[dim] = min(static_size(shape(node)[dim]) or limit, limit)
    return sizes


def rope_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, RopeSpec)
    q, k, _, _, cos, sin, *cache_operands = region.operands
    noise, norm = Noise(0), region.spec.norm
    limits = {0: _BATCH, 2: _TOKENS}
    data = {node: noise.weight(traced_shape(node)) for node in region.parameters}
    for kind, node in enumerate((q, k)):
        sizes = _capped(node, {0: _BATCH, 1: _TOKENS} if region.transposed else limits)
        data[node] = noise.hard_rows(sizes, math.sqrt(norm.eps or 1e-6) if norm else 2**-4, kind)
    data |= {node: noise.normal(_capped(node, limits)).sin() for node in (cos, sin)}
    if cache_operands:
        v, positions, *caches = cache_operands
        data[v] = noise.normal(_capped(v, limits))
        data |= {node: noise.normal(_capped(node, {0: _BATCH, 2: 2 * _TOKENS})) for node in caches}
        data[positions] = noise.normal(data[caches[0]].shape[2:3]).argsort()[: data[v].shape[2]]
    yield Trial.of(region, {node: in_layout_of(value(node), item) for node, item in data.items()}, 0)


def attention_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, AttentionSpec)
    q, k, v, mask, sinks = region.operands
    lengths = dict.fromkeys(_capped(k, {2: limit})[2] for limit in (_SHORT_CACHE, _LONG_CACHE))
    for seed, length in enumerate(lengths):
        noise, sizes = Noise(seed), _capped(q, {0: _BATCH, 2: _TOKENS})
        spread = (
            (region.spec.softcap or 4.0) / 2 / (region.spec.scale * math.sqrt(sizes[3]))
        )  # reaches the cap
        data = {node: noise.normal(_capped(node, {0: _BATCH, 2: length})) for node in (k, v)}
        data[q] = noise.normal(sizes) * spread
        if mask is not None:
            seen = _mask(noise, _capped(mask, {0: _BATCH, 2: _TOKENS, 3: length}))
            data[mask] = seen if value(mask).dtype == torch.bool else torch.where(seen, 0.0, -1e4)
        if sinks is not None:
            data[sinks] = noise.normal(traced_shape(sinks)) + 5
        yield Trial.of(region, {node: in_layout_of(value(node), item) for node, item in data.items()}, seed)


def _mask(noise: Noise, sizes: list[int]) -> Tensor:
    """Padding on the left that differs between sequences, holes, and a dead end."""
    batch, _, tokens, length = sizes
    keys = torch.arange(length, device="cpu")
    first = torch.arange(batch, device="cpu").view(-1, 1, 1, 1) * (length // 5) + length // 9
    last = (length * 7 // 8 - torch.arange(tokens, device="cpu").flip(0).view(-1, 1)).maximum(first)
    return (keys >= first) & (keys <= last) & ((noise.normal(sizes) > -1) | (keys == first) | (keys == last))
