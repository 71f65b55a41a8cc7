"""Inputs on which wrong row kernels go wrong. Unit-scale noise alone passes a wrong epsilon."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.compiler.check.execute import Rows, traced_shape
from fusewright.compiler.check.trials.base import ROW_KINDS, Noise, Trial, has_symbolic_rows, laid_out
from fusewright.compiler.graph.nodes import is_tensor
from fusewright.compiler.plan.region import Region
from fusewright.definitions.row import RowSpec

# Compiling may happen after a KV cache has filled the card, so a check stays small.
_MOST_ROWS = 64
_MOST_ELEMENTS = 2**19


def row_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, RowSpec)
    for rows, first_kind in row_counts(region.inputs[0]):
        data = row_inputs(region, region.spec, region.operands[2:], rows, first_kind)
        yield Trial.of(region, laid_out(data), first_kind, rows)


def row_counts(x: Node) -> Iterator[tuple[Rows, int]]:
    """Row counts, each with the kind of its first row, such that every kind of row is tried."""
    *leading, width = traced_shape(x)
    traced = math.prod(leading)
    if 0 < traced <= _MOST_ROWS and (traced * width <= _MOST_ELEMENTS or traced <= ROW_KINDS):
        yield from ((Rows(traced, traced), kind) for kind in range(0, ROW_KINDS, traced))
    else:
        yield Rows(traced, 7), 0
    if has_symbolic_rows(x):
        yield Rows(traced, 1), 0
        yield Rows(traced, 11), 1


def row_inputs(
    region: Region, spec: RowSpec, constants: Sequence[Node | None], rows: Rows, first_kind: int
) -> dict[Node, Tensor]:
    """`constants` are the weight, the static scale and its zero point. Any other input holds rows."""
    noise, norm = Noise(first_kind), spec.norm
    weight, scale, zero_point = constants
    tensors = {}
    for node in filter(is_tensor, region.inputs):
        sizes = traced_shape(node)
        if node is weight:
            data = noise.weight(sizes)
        elif node is scale or node is zero_point:  # this scale saturates beyond about 2.7
            data = torch.full(sizes, 0.0061 if node is scale else 3.0, device="cpu")
        else:
            data = noise.hard_rows(
                rows.resize(sizes), math.sqrt(norm.eps or 1e-6) if norm else 2**-4, first_kind
            )
        tensors[node] = data
    return tensors
