"""The row op's trials, with shares whose sum is exact, since the op leaves its order open."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fusewright.compiler.check.execute import traced_shape
from fusewright.compiler.check.trials.base import Noise, Trial, laid_out
from fusewright.compiler.check.trials.row import row_counts, row_inputs
from fusewright.compiler.plan.region import Region
from fusewright.definitions.all_reduce import AllReduceSpec

_REHEARSALS = 3  # our kernels' ways: one shot, two shots, and behind the group's own all-reduce
_LEVELS = 8  # two shares on each of 16 ranks then sum to no more than bf16 holds exactly


def all_reduce_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, AllReduceSpec)
    x, second, bias, _, *constants = region.operands
    shares = [node for node in (x, second) if node is not None]
    for rows, first_kind in row_counts(x):
        data = row_inputs(region, region.spec.row, constants, rows, first_kind)
        step = _step(data[x])
        for node in shares:
            levels = (data[node].view(len(step), -1) / step).round().clamp(-_LEVELS, _LEVELS)
            data[node] = (levels * step).view(data[node].shape)
        if bias is not None:
            data[bias] = Noise(first_kind).normal(traced_shape(bias)) * step.min()
        trial = Trial.of(region, laid_out(data), first_kind, rows)
        yield from (replace(trial, rehearsal=number) for number in range(_REHEARSALS))


def _step(x: Tensor) -> Tensor:
    """For each row, a power of two that suits its size."""
    largest = x.view(-1, x.shape[-1]).abs().amax(1, keepdim=True)
    return torch.where(largest > 0, largest / _LEVELS, 1.0).log2().ceil().exp2()
