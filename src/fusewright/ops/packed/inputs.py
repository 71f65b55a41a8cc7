"""Test inputs for packed weights: random bits, uneven scales, and a token count for each kernel."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.graph.nodes import value
from fusewright.ops.inputs import (
    BF16,
    CheckCase,
    Example,
    Examples,
    Noise,
    Rows,
    SpecAndOperands,
    has_symbolic_rows,
    in_layout_of,
    traced_shape,
)
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.region import Region
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.weight import FORMATS, QuantWeight

_TOKEN_COUNTS = (3, 5, 12, 24, 40, 140, 2050)  # one for each size of tile, and for the vendor's GEMM
_ROWS_AT_ONCE = 1024
_TYPICAL_VALUE = {"int4": 5.0, "mxfp4": 3.0, "nvfp4": 3.0}


def random_like(fake: QuantWeight, shapes: Sequence[Any], spread: float, noise: Noise) -> list[Any]:
    """Tensors with these shapes and the dtypes of `fake`, for a weight whose values have that spread."""
    weight, (*leading, rows, columns) = fake.weight, shapes[0]
    is_transposed = weight.stride(-2) == 1 and rows > 1 and columns > 1
    sizes = (*leading, columns, rows) if is_transposed else shapes[0]
    values = torch.empty(sizes, dtype=weight.dtype, device=weight.device)
    values = values.mT if is_transposed else values
    for chunk in values.split(_ROWS_AT_ONCE, -2):
        draws = noise.normal(chunk.shape)
        if not weight.is_floating_point():
            draws = (draws.abs() * 4096).long() % 256 + torch.iinfo(weight.dtype).min
        chunk.copy_(draws * spread if fake.scale is None else draws)
    spread /= 1.0 if weight.is_floating_point() else _TYPICAL_VALUE.get(fake.format, 74.0)

    def scale(sizes: Sequence[int]) -> Tensor:
        scales = noise.uneven(sizes) * (16 if fake.format == "nvfp4" else spread)
        return scales.log2().round() + 127 if fake.format == "mxfp4" else scales

    def zero_point(sizes: Sequence[int]) -> Tensor:
        return noise.normal(sizes).round().clamp(-3, 3) + (8 if fake.format == "int4" else 100)

    makers: Any = (scale, zero_point, noise.normal, lambda sizes: noise.uneven(sizes) * spread / 16)
    others = zip(makers, fake.tensors[1:], shapes[1:], strict=True)
    return [
        values,
        *(like if like is None else make(own).to(like.device, like.dtype) for make, like, own in others),
    ]


def random_nodes(
    format: str, nodes: Sequence[Node | None], spread: float, noise: Noise, experts: int = 0
) -> dict[Node, Tensor]:
    """For the nodes of one weight's tensors. Of stacked ones, only so many `experts` are made."""
    shapes = [node and [experts or traced_shape(node)[0], *traced_shape(node)[1:]] for node in nodes]
    made = random_like(
        QuantWeight.of(format, *(node and value(node) for node in nodes)), shapes, spread, noise
    )
    return {node: tensor for node, tensor in zip(nodes, made, strict=True) if node is not None}


def packed_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, PackedLinearSpec)
    x, order, *lists = region.operands
    *leading, size_k = traced_shape(x)
    traced, noise, fixed = math.prod(leading), Noise(0, value(x).device), dict[Node, Tensor]()
    for index in range(len(lists[0])):
        fixed |= random_nodes(
            region.spec.format, [own[index] if own else None for own in lists], size_k**-0.5, noise
        )
    if order is not None:
        fixed[order] = noise.normal([1, size_k]).argsort().int()
    counts = _TOKEN_COUNTS if value(x).is_cuda else (5, 260)
    for count in counts if has_symbolic_rows(x) else [min(traced, counts[-1]) or 5]:
        rows = Rows(traced, count)
        tokens = in_layout_of(value(x), noise.hard_rows(rows.resize(traced_shape(x)), 2**-4, 0))
        yield CheckCase.of(region, fixed | {x: tokens}, 0, rows)


def example_weight(make: Examples, format: str, group: int, *sizes: int, zeros: bool = False) -> QuantWeight:
    """Of `[*leading, N, K]`, with a scale for each `group` columns of a row."""
    kind, (*rows, size_k) = FORMATS[format], sizes
    dtypes = (
        kind.dtypes[-1],
        kind.scale_dtypes[0],
        torch.uint8 if zeros else None,
        None,
        torch.float32 if kind.has_global_scale else None,
    )
    fake = QuantWeight.of(
        format, *(own and torch.empty(2, 2, dtype=own, device=make.device) for own in dtypes)
    )
    shapes = [(*rows, size_k // kind.packing), *[(*rows, size_k // group)] * 2, rows, rows]
    return QuantWeight.of(format, *random_like(fake, shapes, size_k**-0.5, make.noise))


def examples(make: Examples) -> dict[str, Example]:
    few, example = make.tokens, partial(_example, make)
    return {
        "linear, int4, one token": partial(example, 1, "int4", 128),
        "linear + swiglu, int4 with zero points": partial(example, few, "int4", 32, True, ActAndMul()),
        "linear, int4, four tokens": partial(example, 4, "int4", 128),
        "linear, int4, seven tokens": partial(example, 7, "int4", 64),
        "linear, int4, many tokens": partial(example, 2050 if few > 3 else 260, "int4", 128),
        "linear, int8": partial(example, few, "int8", 128),
        "linear, NVFP4": partial(example, few, "nvfp4", 16),
        "linear, MXFP4": partial(example, 4 * few, "mxfp4", 32),
        "linear, weight-only e4m3": partial(example, few, "fp8", 0),
    }


def _example(
    make: Examples, tokens: int, format: str, group: int, zeros: bool = False, gate: ActAndMul | None = None
) -> SpecAndOperands:
    size_k = max(make.width, 1024)  # so that K is split
    weights = [
        example_weight(make, format, group or size_k, make.width // 2, size_k, zeros=zeros) for _ in range(2)
    ]
    lists = [
        [tensor for tensor in own if tensor is not None]
        for own in zip(*(w.tensors for w in weights), strict=True)
    ]
    return PackedLinearSpec(BF16, format, gate), (make.normal(tokens, size_k), None, *lists)
