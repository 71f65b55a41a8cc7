"""Test inputs for RoPE. Its regions reshape only within a head, so any sizes will do."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.ops.inputs import (
    BF16,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    capped_shape,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec
from fusewright.ops.row.inputs import NORM
from fusewright.ops.row.spec import Norm

BATCH, TOKENS = 2, 19


def rope_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, RopeSpec)
    yield CheckCase.of(region, laid_out(rope_data(region, region.spec.norm, Noise(0), 2 * TOKENS)), 0)


def rope_data(region: Region, norm: Norm | None, noise: Noise, length: int) -> dict[Node, Tensor]:
    q, k, _, _, cos, sin, *writes = region.operands

    def capped(node: Node) -> list[int]:
        return capped_shape(node, {0: BATCH, 1 if node in region.transposed else 2: TOKENS})

    data = {node: noise.weight(traced_shape(node)) for node in region.parameters}
    for kind, node in enumerate((q, k)):
        data[node] = noise.hard_rows(capped(node), math.sqrt(norm.eps or 1e-6) if norm else 2**-4, kind)
    data |= {node: noise.normal(capped(node)).sin() for node in (cos, sin)}
    if writes:
        v, positions, *_, k_scale, v_scale, k_cache, v_cache = writes
        data[v] = noise.normal(capped(v))
        data |= scale_data(noise, k_scale, v_scale)
        data |= {node: noise.normal(capped_shape(node, {0: BATCH, 2: length})) for node in (k_cache, v_cache)}
        data[positions] = noise.normal(data[k_cache].shape[2:3]).argsort()[: data[v].shape[2]]
    return data


def scale_data(noise: Noise, *scales: Node | None) -> dict[Node, Tensor]:
    return {node: noise.uneven(traced_shape(node)) for node in scales if node is not None}


def examples(make: Examples) -> dict[str, Example]:
    return {
        "norm + rope": partial(rope_example, make, RopeSpec(NORM)),
        "norm + rope + cache write": partial(rope_example, make, RopeCacheSpec(NORM)),
        "norm + rope + FP8 cache write": partial(rope_example, make, RopeCacheSpec(NORM), dtype=make.fp8),
    }


def example_heads(make: Examples, tokens: int, group: int = 1) -> Tensor:
    return make.normal(2, group * make.heads, tokens, 128)


def example_caches(make: Examples, length: int, dtype: torch.dtype) -> list[Any]:
    """The scales, and then the keys and values."""
    scales = [None if dtype == BF16 else make.scales(make.heads, 1, 1) for _ in range(2)]
    return [*scales, *(example_heads(make, length).to(dtype) for _ in range(2))]


def rope_example(
    make: Examples, spec: RopeSpec, tokens: int = 3, dtype: torch.dtype = BF16
) -> SpecAndOperands:
    angles, weight = make.normal(2, 1, tokens, 64), make.scales(128, dtype=BF16)
    q, k, v = (example_heads(make, tokens, group) for group in (4, 1, 1))
    positions = torch.arange(tokens, device=make.device) + make.keys - 9
    write = (v, positions, *example_caches(make, make.keys, dtype))
    return spec, (q, k, weight, weight, angles.cos(), angles.sin(), *(write if spec.mutated else ()))
