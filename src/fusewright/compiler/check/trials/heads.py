"""Inputs for the ops on attention heads. Their regions hold no reshape, so any sizes will do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.compiler.check.execute import traced_shape
from fusewright.compiler.check.trials.base import Noise, Trial, laid_out
from fusewright.compiler.check.trials.pages import scattered_sequences
from fusewright.compiler.graph.nodes import shape, static_size, value
from fusewright.compiler.plan.region import Region
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.decode import RopeAttentionSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.definitions.rope import RopeSpec
from fusewright.definitions.row import Norm

_BATCH, _TOKENS = 2, 19
_SHORT_CACHE, _LONG_CACHE = 150, 1100  # a long one is split between programs


def _capped(node: Node, limits: dict[int, int]) -> list[int]:
    """The traced shape, with each dimension in `limits` at its limit unless it is fixed and smaller."""
    sizes = traced_shape(node)
    for dim, limit in limits.items():
        sizes[dim] = min(static_size(shape(node)[dim]) or limit, limit)
    return sizes


def _trial(region: Region, data: dict[Node, Tensor], seed: int) -> Trial:
    return Trial.of(region, laid_out(data), seed)


def _lengths(cache: Node) -> list[int]:
    return sorted({_capped(cache, {2: limit})[2] for limit in (_SHORT_CACHE, _LONG_CACHE)})


def rope_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, RopeSpec)
    yield _trial(region, _rope_data(region, region.spec.norm, Noise(0), 2 * _TOKENS), 0)


def attention_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, AttentionSpec)
    q, k, v, mask, sinks = region.operands
    # Scores that reach the cap drown a sink, so they get a trial of their own.
    capped = [(_lengths(k)[0], region.spec.softcap / 2)] if region.spec.softcap else []
    for seed, (length, score_spread) in enumerate([(length, 2.0) for length in _lengths(k)] + capped):
        noise, sizes = Noise(seed), _capped(q, {0: _BATCH, 2: _TOKENS})
        data = {node: noise.normal(_capped(node, {0: _BATCH, 2: length})) for node in (k, v)}
        data[q] = noise.normal(sizes) * score_spread / (region.spec.scale * math.sqrt(sizes[3]))
        yield _trial(region, data | _score_data(mask, sinks, noise, length), seed)


def rope_attention_trials(region: Region) -> Iterator[Trial]:
    """Scores stay small, or the rounding of `q` would drown any fault."""
    assert isinstance(region.spec, RopeAttentionSpec)
    q, k, _, _, cos, sin, _, positions, mask, sinks, k_cache, _ = region.operands
    gentle = (2 * region.spec.attention.scale * math.sqrt(traced_shape(q)[3])) ** -0.5
    for seed, length in enumerate(_lengths(k_cache)):
        noise = Noise(seed)
        data = _rope_data(region, region.spec.rope.norm, noise, length) | _score_data(
            mask, sinks, noise, length
        )
        data |= {node: data[node] * gentle for node in (cos, sin, k_cache)}
        if region.spec.rope.norm is None:
            data |= {node: noise.normal(data[node].shape) for node in (q, k)}
        data[positions].fill_(length * 7 // 8)  # the last key that the mask allows
        yield _trial(region, data, seed)


def paged_attention_trials(region: Region) -> Iterator[Trial]:
    """The op's sizes need not be those traced, since its region is one node."""
    spec = region.spec
    assert isinstance(spec, PagedAttentionSpec)
    q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks = region.operands
    new = [1, 1, 0, 1] if spec.one_token else [_TOKENS, 1, 0, 2 * _TOKENS]
    for seed, score_spread in enumerate([2.0, spec.softcap / 2] if spec.softcap else [2.0]):
        noise, tokens = Noise(seed), sum(new) + 1
        layout = scattered_sequences(noise, new, [_SHORT_CACHE, 2 * _SHORT_CACHE, 0, 0], spec.page)
        data = {
            node: noise.normal([*traced_shape(node)[:2], tokens, traced_shape(node)[3]]) for node in (q, k, v)
        }
        data[q] *= score_spread / (spec.scale * math.sqrt(traced_shape(q)[3]))
        data |= {node: layout.cache(noise, traced_shape(node)[1:]) for node in (k_cache, v_cache)}
        data |= {query_starts: layout.query_starts, key_starts: layout.key_starts}
        data[pages] = layout.table if len(shape(pages)) == 2 else layout.slots
        yield _trial(region, data | _score_data(None, sinks, noise, 0), seed)


def _rope_data(region: Region, norm: Norm | None, noise: Noise, length: int) -> dict[Node, Tensor]:
    q, k, _, _, cos, sin, *writes = region.operands
    limits = {0: _BATCH, 2: _TOKENS}
    data = {node: noise.weight(traced_shape(node)) for node in region.parameters}
    for kind, node in enumerate((q, k)):
        sizes = _capped(node, {0: _BATCH, 1: _TOKENS} if region.transposed else limits)
        data[node] = noise.hard_rows(sizes, math.sqrt(norm.eps or 1e-6) if norm else 2**-4, kind)
    data |= {node: noise.normal(_capped(node, limits)).sin() for node in (cos, sin)}
    if writes:
        v, positions, *_, k_cache, v_cache = writes
        data[v] = noise.normal(_capped(v, limits))
        data |= {node: noise.normal(_capped(node, {0: _BATCH, 2: length})) for node in (k_cache, v_cache)}
        data[positions] = noise.normal(data[k_cache].shape[2:3]).argsort()[: data[v].shape[2]]
    return data


def _score_data(mask: Node | None, sinks: Node | None, noise: Noise, length: int) -> dict[Node, Tensor]:
    data = {} if sinks is None else {sinks: noise.normal(traced_shape(sinks)) + 5}
    if mask is not None:
        seen = _mask(noise, _capped(mask, {0: _BATCH, 2: _TOKENS, 3: length}))
        data[mask] = seen if value(mask).dtype == torch.bool else torch.where(seen, 0.0, -1e4)
    return data


def _mask(noise: Noise, sizes: list[int]) -> Tensor:
    """Padding on the left that differs between sequences, holes, and a dead end."""
    batch, _, tokens, length = sizes
    keys = torch.arange(length, device="cpu")
    first = torch.arange(batch, device="cpu").view(-1, 1, 1, 1) * (length // 5) + length // 9
    last = (length * 7 // 8 - torch.arange(tokens, device="cpu").flip(0).view(-1, 1)).maximum(first)
    return (keys >= first) & (keys <= last) & ((noise.normal(sizes) > -1) | (keys == first) | (keys == last))
