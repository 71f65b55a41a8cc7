"""Inputs on which wrong row kernels go wrong. Unit-scale noise alone passes a wrong epsilon."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.graph.nodes import is_tensor
from fusewright.ops.inputs import (
    BF16,
    ROW_KINDS,
    CheckCase,
    Example,
    Examples,
    Noise,
    Rows,
    SpecAndOperands,
    has_symbolic_rows,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec

# Compiling may happen after a KV cache has filled the GPU, so a check stays small.
_MOST_ROWS = 64
_MOST_ELEMENTS = 2**19


def row_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, RowSpec)
    for rows, first_kind in row_counts(region.inputs[0]):
        data = row_data(region, region.spec, region.operands[2:], rows, first_kind)
        yield CheckCase.of(region, laid_out(data), first_kind, rows)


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


def row_data(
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


NORM = Norm(1e-6, rounding=BF16)
ADD_NORM = replace(NORM, sum_rounding=BF16, residual_dtype=BF16)


def examples(make: Examples) -> dict[str, Example]:
    token, group, static = (Quant(scheme, dtype=make.fp8) for scheme in ("token", "group", "static"))
    for_tma = replace(group, column_major_scales=True, aligned_scales=True, power_of_two_scales=True)
    add_norm, gate = (
        partial(row_example, make, ADD_NORM),
        partial(row_example, make, gate=ActAndMul(rounding=BF16)),
    )
    return {
        "norm": partial(row_example, make, NORM),
        "add + norm": add_norm,
        "add + norm + pad": partial(add_norm, padded=True, pad_to=make.width + 256),
        "norm + FP8 per token": partial(row_example, make, NORM, quant=token),
        "add + norm + FP8 per token": partial(add_norm, quant=token),
        "add + norm + FP8 per group": partial(add_norm, quant=replace(group, column_major_scales=True)),
        "add + norm + FP8 per group, for TMA": partial(add_norm, quant=for_tma),
        "add + norm + static FP8": partial(add_norm, quant=static),
        "swiglu + FP8 per token": partial(gate, quant=token),
        "swiglu + FP8 per group": partial(gate, quant=group),
        "swiglu + static FP8": partial(gate, quant=static),
    }


def row_example(
    make: Examples, norm: Norm | None = None, gate: ActAndMul | None = None, **options: Any
) -> SpecAndOperands:
    spec = RowSpec(BF16, norm, gate, plain="quant" not in options, **options)
    sizes, faint = [make.tokens + 2, make.width], norm.eps**0.5 if norm else 2**-4
    x, other = (make.placed(make.noise.hard_rows(sizes, faint, 0)) for _ in range(2))
    weight = make.scales(make.width, dtype=BF16) if norm else None
    scale = make.scales(1, typical=0.02) if spec.quant and spec.quant.scheme == "static" else None
    return spec, (x, other if gate or "add" in spec.parts else None, weight, scale, None)
