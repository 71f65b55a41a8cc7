"""Inputs for linear layers: a token count for each kernel that the op may choose, and uneven scales."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.dtypes import PLAIN_DTYPES
from fusewright.graph.nodes import value
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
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
    in_layout_of,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.row.inputs import ADD_NORM
from fusewright.ops.row.spec import ActAndMul, RowSpec
from fusewright.ops.weight import BLOCK

_LARGEST_WEIGHT = 2**27  # elements; an output head is cut to this, which still fills every core many times
_ROWS_AT_ONCE = 1024


def linear_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, LinearSpec)
    x, x_scale, weights, scales, biases = region.operands
    *leading, size_k = traced_shape(x)
    traced, noise = math.prod(leading), Noise(0, value(x).device)
    fixed = _parameters(weights, biases, noise, may_cut=not scales)
    factor = size_k**-0.5 if scales else 1.0
    fixed |= {node: in_layout_of(value(node), noise.uneven(traced_shape(node)) * factor) for node in scales}
    many = region.spec.crossover(value(x)) + 5
    symbolic = [count for count in (5, 24, 40) if count < many - 5] + [many]
    counts = symbolic if has_symbolic_rows(x) else [min(traced, many) or 5]
    for count in counts:
        rows = Rows(traced, count)
        tensors = fixed | {x: in_layout_of(value(x), noise.hard_rows(rows.resize(traced_shape(x)), 2**-4, 0))}
        if x_scale is not None:
            sizes = traced_shape(x_scale)
            per_token = math.prod(sizes) > 1 or traced == 1
            tensors[x_scale] = in_layout_of(
                value(x_scale), noise.uneven(rows.resize(sizes) if per_token else sizes)
            )
        yield CheckCase.of(region, tensors, 0, rows)


def norm_linear_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, NormLinearSpec) and region.spec.row.norm
    x, residual, weight, weights, biases = region.operands
    noise, faint = Noise(0, value(x).device), math.sqrt(region.spec.row.norm.eps or 1e-6)
    fixed = _parameters(weights, biases, noise, may_cut=True)
    if weight is not None:
        fixed[weight] = in_layout_of(value(weight), noise.weight(traced_shape(weight)))
    for kind in range(ROW_KINDS):
        rows = {node: noise.hard_rows(traced_shape(node), faint, kind) for node in (x, residual) if node}
        yield CheckCase.of(region, fixed | laid_out(rows), kind, Rows(1, 1))


def _parameters(
    weights: Sequence[Node], biases: Sequence[Node], noise: Noise, *, may_cut: bool
) -> dict[Node, Tensor]:
    made = _weights(weights, noise, may_cut=may_cut and len(weights) == 1 and not biases)
    shifts = {node: in_layout_of(value(node), noise.normal(traced_shape(node))) for node in biases}
    return dict(zip(weights, made, strict=True)) | shifts


def _weights(nodes: Sequence[Node], noise: Noise, *, may_cut: bool) -> Sequence[Tensor]:
    """At their real sizes, since those choose the tile, and side by side in memory if they were traced so."""
    fake, size_k = value(nodes[0]), traced_shape(nodes[0])[1]
    sizes_n = [traced_shape(node)[0] for node in nodes]
    if may_cut:
        sizes_n = [min(sizes_n[0], _LARGEST_WEIGHT // size_k)]

    def matrix(rows: int) -> Tensor:
        result = torch.empty(rows, size_k, dtype=fake.dtype, device=fake.device)
        for chunk in result.split(_ROWS_AT_ONCE):
            chunk.copy_(noise.normal(chunk.shape) * (1.0 if fake.dtype not in PLAIN_DTYPES else size_k**-0.5))
        return result

    if len(nodes) > 1 and all(value(node).untyped_storage() is fake.untyped_storage() for node in nodes):
        return matrix(sum(sizes_n)).split(sizes_n)
    return [matrix(size_n) for size_n in sizes_n]


def examples(make: Examples) -> dict[str, Example]:
    few, fp8 = make.tokens, make.fp8
    return {
        "linear, one token": partial(_linear, make, 1, BF16),
        "linear + swiglu": partial(_linear, make, few, BF16, gate=ActAndMul()),
        "linear, FP8 per channel": partial(_linear, make, few, fp8),
        "linear, FP8 per channel, prefill": partial(_linear, make, 128, fp8),
        "linear, FP8 blocks": partial(_linear, make, few, fp8, blocks=True),
        "add + norm + linear": partial(_norm_linear, make),
    }


def _linear(
    make: Examples, tokens: int, dtype: torch.dtype, blocks: bool = False, gate: ActAndMul | None = None
) -> SpecAndOperands:
    size_k, typical, is_fp8 = make.width, make.width**-0.5, dtype not in PLAIN_DTYPES
    weights = list(make.normal(size_k, size_k, dtype=dtype, spread=1 if is_fp8 else typical).chunk(2))
    groups, rows = (size_k // BLOCK, size_k // 2 // BLOCK) if blocks else (1, size_k // 2)
    scales = [make.scales(rows, groups, typical=typical) for _ in weights if is_fp8]
    x, x_scale = (make.normal(tokens, size_k, dtype=dtype), make.scales(tokens, groups) if is_fp8 else None)
    return LinearSpec(BF16, blocks, gate=gate), (x, x_scale, weights, scales, [])


def _norm_linear(make: Examples) -> SpecAndOperands:
    _, (x, _, weights, _, biases) = _linear(make, 1, BF16)
    spec = NormLinearSpec(RowSpec(BF16, ADD_NORM), LinearSpec(BF16))
    return spec, (x, make.normal(*x.shape), make.scales(make.width, dtype=BF16), weights, biases)
