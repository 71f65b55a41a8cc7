"""Test inputs for RoPE. Its regions reshape only within a head, so any sizes will do."""

import math
from collections.abc import Iterator
from functools import partial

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
        v, positions, *_, k_cache, v_cache = writes
        data[v] = noise.normal(capped(v))
        data |= {node: noise.normal(capped_shape(node, {0: BATCH, 2: length})) for node in (k_cache, v_cache)}
        data[positions] = noise.normal(data[k_cache].shape[2:3]).argsort()[: data[v].shape[2]]
    return data


def examples(make: Examples) -> dict[str, Example]:
    return {
        "norm + rope": partial(rope_example, make, RopeSpec(NORM)),
        "norm + rope + cache write": partial(rope_example, make, RopeCacheSpec(NORM)),
    }


def example_heads(make: Examples, tokens: int, group: int = 1) -> Tensor:
    return make.normal(2, group * make.heads, tokens, 128)


def rope_example(make: Examples, spec: RopeSpec, tokens: int = 3) -> SpecAndOperands:
    angles, weight = make.normal(2, 1, tokens, 64), make.scales(128, dtype=BF16)
    q, k, v = (example_heads(make, tokens, group) for group in (4, 1, 1))
    positions = torch.arange(tokens, device=make.device) + make.keys - 9
    write = (v, positions, example_heads(make, make.keys), example_heads(make, make.keys))
    return spec, (q, k, weight, weight, angles.cos(), angles.sin(), *(write if spec.mutated else ()))
