"""Test inputs for paged attention: sequences whose keys are scattered over the pages of a cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from fusewright.graph.nodes import shape
from fusewright.ops.attn.inputs import SHORT_CACHE, score_data
from fusewright.ops.inputs import CheckCase, Example, Examples, Noise, SpecAndOperands, laid_out, traced_shape
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from fusewright.ops.region import Region
from fusewright.ops.rotary.inputs import TOKENS, example_heads


@dataclass(frozen=True)
class Scattered:
    query_starts: Tensor
    key_starts: Tensor
    table: Tensor  # a row of pages for each sequence
    slots: Tensor  # the same, key by key; a new key's entry is a slot that holds nothing
    filled: Tensor  # for each slot of the cache

    def cache(self, noise: Noise, head_sizes: Sequence[int]) -> Tensor:
        """A slot that holds no key holds NaN."""
        data = noise.normal([len(self.filled), *head_sizes])
        return data.masked_fill_(~self.filled[:, None, None], math.nan)


def scattered_sequences(noise: Noise, new: list[int], cached: list[int], page: int) -> Scattered:
    """`new` and `cached` count each sequence's tokens."""
    totals = [fresh + old for fresh, old in zip(new, cached, strict=True)]
    width = max(totals) // page + 1
    table = noise.normal([len(new) * width]).argsort().view(len(new), width)
    places = (table[:, :, None] * page + torch.arange(page, device="cpu")).flatten(1)
    filled = torch.zeros(places.numel(), dtype=torch.bool, device="cpu")
    for row, count in zip(places, cached, strict=True):
        filled[row[:count]] = True
    slots = torch.cat([row[:count] for row, count in zip(places, totals, strict=True)])
    starts = (torch.tensor([0, *accumulate(own)], dtype=torch.int32, device="cpu") for own in (new, totals))
    query_starts, key_starts = starts
    return Scattered(query_starts, key_starts, table.int(), slots, filled)


def paged_attention_inputs(region: Region) -> Iterator[CheckCase]:
    """The op's sizes need not be those traced, since its region is one node."""
    spec = region.spec
    assert isinstance(spec, PagedAttentionSpec)
    q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks = region.operands
    new = [1, 1, 0, 1] if spec.one_token else [TOKENS, 1, 0, 2 * TOKENS]
    for seed, score_spread in enumerate([2.0, spec.softcap / 2] if spec.softcap else [2.0]):
        noise, tokens = Noise(seed), sum(new) + 1
        layout = scattered_sequences(noise, new, [SHORT_CACHE, 2 * SHORT_CACHE, 0, 0], spec.page)
        data = {
            node: noise.normal([*traced_shape(node)[:2], tokens, traced_shape(node)[3]]) for node in (q, k, v)
        }
        data[q] *= score_spread / (spec.scale * math.sqrt(traced_shape(q)[3]))
        data |= {node: layout.cache(noise, traced_shape(node)[1:]) for node in (k_cache, v_cache)}
        data |= {query_starts: layout.query_starts, key_starts: layout.key_starts}
        data[pages] = layout.table if len(shape(pages)) == 2 else layout.slots
        yield CheckCase.of(region, laid_out(data | score_data(None, sinks, noise, 0)), seed)


def examples(make: Examples) -> dict[str, Example]:
    few = make.tokens
    return {
        "paged attention, decode": partial(_example, make, [1, 1, 0], True),
        "paged attention, mixed": partial(_example, make, [1, 2 * few + 1, 0], False),
    }


def _example(make: Examples, new: list[int], decode: bool) -> SpecAndOperands:
    layout = scattered_sequences(Noise(0), new, [make.keys, 9, 0], 16)
    heads = [example_heads(make, sum(new) + 1, group)[:1] for group in (4, 1, 1)]
    caches = [layout.cache(Noise(seed), heads[1].shape[1::2]).to(heads[1]) for seed in (1, 2)]
    indices = (layout.query_starts, layout.key_starts, layout.table if decode else layout.slots)
    spec = PagedAttentionSpec(128**-0.5, page=16 if decode else 1, one_token=decode)
    return spec, (*heads, *caches, *(tensor.to(make.device) for tensor in indices), None)
