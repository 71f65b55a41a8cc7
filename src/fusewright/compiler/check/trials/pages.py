"""Sequences whose cached keys are scattered over the pages of a cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from fusewright.compiler.check.trials.base import Noise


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
