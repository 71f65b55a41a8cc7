"""The row op's test inputs, with shares whose sum is exact, since the op leaves its order open."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.inputs import (
    BF16,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.row.inputs import ADD_NORM, row_counts, row_data, row_example
from fusewright.ops.row.spec import RowSpec

_REHEARSALS = 3  # our kernels' ways: one shot, two shots, and behind the group's own all-reduce
_LEVELS = 8  # two shares on each of 16 ranks then sum to no more than bf16 holds exactly


def all_reduce_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, AllReduceSpec)
    x, second, bias, _, *constants = region.operands
    shares = [node for node in (x, second) if node is not None]
    for rows, first_kind in row_counts(x):
        data = row_data(region, region.spec.row, constants, rows, first_kind)
        step = _step(data[x])
        for node in shares:
            levels = (data[node].view(len(step), -1) / step).round().clamp(-_LEVELS, _LEVELS)
            data[node] = (levels * step).view(data[node].shape)
        if bias is not None:
            data[bias] = Noise(first_kind).normal(traced_shape(bias)) * step.min()
        case = CheckCase.of(region, laid_out(data), first_kind, rows)
        yield from (replace(case, rehearsal=number) for number in range(_REHEARSALS))


def _step(x: Tensor) -> Tensor:
    """For each row, a power of two that suits its size."""
    largest = x.view(-1, x.shape[-1]).abs().amax(1, keepdim=True)
    return torch.where(largest > 0, largest / _LEVELS, 1.0).log2().ceil().exp2()


def examples(make: Examples) -> dict[str, Example]:
    return {
        "all-reduce + add + norm, one shot": partial(_example, make, 1),
        "all-reduce + add + norm, two shots": partial(_example, make, 2),
    }


def _example(make: Examples, shots: int) -> SpecAndOperands:
    """The kernel as one of eight ranks, on whole numbers, whose sum is exact in any order."""
    _, (x, residual, weight, *_) = row_example(make, ADD_NORM)
    spec = AllReduceSpec(RowSpec(BF16, ADD_NORM), "none", 8, rehearsal=shots)
    return spec, (x.round().clamp(-8, 8), None, None, residual, weight, None, None)
