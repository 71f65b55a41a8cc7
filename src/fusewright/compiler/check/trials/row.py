"""Inputs on which wrong kernels go wrong. Unit-scale noise alone passes a wrong epsilon."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.compiler.check.execute import Rows, traced_shape
from fusewright.compiler.graph.nodes import is_tensor, value
from fusewright.compiler.graph.subgraph import size_hint
from fusewright.compiler.plan.region import Region
from fusewright.definitions.row import RowSpec

ROW_KINDS = 5
_LARGEST_SPAN = 2**23  # elements, gaps included


def sample_inputs(region: Region, rows: Rows, first_kind: int) -> list[Any]:
    """One value for each of `region.inputs`. Rows take turns at each kind, from `first_kind`."""
    assert isinstance(region.spec, RowSpec)
    generator = torch.Generator().manual_seed(first_kind)
    _, _, weight, scale, zero_point = region.operands
    samples: list[Any] = []
    for node in region.inputs:
        if not is_tensor(node):
            samples.append(size_hint(value(node)))
            continue
        sizes = traced_shape(node) if node in region.parameters else rows.resize(traced_shape(node))
        noise = torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
        if node is weight:
            data = noise * 0.5 + 0.75
        elif node is scale:
            data = torch.full_like(noise, 0.0061)  # saturates beyond about 2.7
        elif node is zero_point:
            data = torch.full_like(noise, 3.0)
        else:
            data = _hard_rows(noise, region.spec, first_kind)
        samples.append(in_layout_of(value(node), data))
    return samples


def _hard_rows(noise: Tensor, spec: RowSpec, first_kind: int) -> Tensor:
    """Unit scale; near the root of epsilon; with outliers; all zero; and with a scale for each group."""
    rows = noise.view(-1, noise.shape[-1])
    columns = torch.arange(rows.shape[1], device="cpu")
    faint = math.sqrt(spec.norm.eps or 1e-6) if spec.norm else 2**-4
    kinds: list[Any] = [1.0, faint, torch.where(columns % 61 == 7, 24.0, 1.0), 0.0, 0.25 + columns // 32 % 7]
    for index, factor in enumerate(kinds):
        rows[(index - first_kind) % ROW_KINDS :: ROW_KINDS] *= factor
    return noise


def in_layout_of(fake: Tensor, data: Tensor) -> Tensor:
    """`data` with the dtype, device and strides of `fake`. The gaps between elements hold NaN."""
    traced = [size_hint(size) for size in fake.shape]
    strides = [size_hint(stride) for stride in fake.stride()]
    if list(data.shape) != traced or _span(traced, strides) > _LARGEST_SPAN:
        strides = _similar_strides(data.shape, traced, strides)
    for dim, stride in enumerate(strides):
        if stride == 0:
            data = data.narrow(dim, 0, 1)
    sizes = [
        max(a, b if stride == 0 else 1) for a, b, stride in zip(data.shape, traced, strides, strict=True)
    ]
    storage = torch.full([_span(sizes, strides)], math.nan, dtype=fake.dtype, device=fake.device)
    storage.as_strided(data.shape, strides).copy_(data)
    return storage.as_strided(sizes, strides)


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))


def _similar_strides(sizes: Sequence[int], traced: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The same order of dimensions, with a small gap wherever the traced layout has one."""
    similar, step, traced_step = [0] * len(sizes), 1, 1
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], -dim)):
        gap = strides[dim] > traced_step
        similar[dim] = (step + 16 if step > 1 else min(strides[dim], 3)) if gap else step
        step, traced_step = similar[dim] * sizes[dim], strides[dim] * traced[dim]
    return similar
