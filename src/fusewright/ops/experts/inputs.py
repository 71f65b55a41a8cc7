"""Test inputs for experts. Weights have their real sizes and strides, but there are only three."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.graph.nodes import value
from fusewright.ops.experts.spec import MoeSpec, is_sparse
from fusewright.ops.inputs import (
    BF16,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    has_symbolic_rows,
    in_layout_of,
    laid_out,
    traced_shape,
)
from fusewright.ops.packed.inputs import example_weight, random_nodes
from fusewright.ops.region import Region
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.shuffle import shuffle_step
from fusewright.ops.weight import BLOCK, WEIGHT_ONLY, QuantWeight

_EXPERTS = 3
_PAIRS_PER_EXPERT = (3, 12, 40, 140)  # one for each size of tile


def moe_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, MoeSpec)
    x, x_scale, router_weights, ids, expert_map, hidden_scale = region.operands[:6]
    fakes = region.spec.unpack(*region.fake_operands())
    (tokens, k), hidden = traced_shape(ids), traced_shape(x)[1]
    all_experts = traced_shape(region.operands[6])[0]
    experts, noise = min(all_experts, _EXPERTS), Noise(0, fakes.x.device)
    fixed: dict[Node, Tensor] = {}
    for nodes, size_k in ((region.operands[6:11], hidden), (region.operands[11:], fakes.inner)):
        # Results have a spread of about 3, so that a gate's limit is reached.
        fixed |= random_nodes(region.spec.format, nodes, 3 * size_k**-0.5, noise, experts)
    if hidden_scale is not None:
        fixed[hidden_scale] = in_layout_of(value(hidden_scale), torch.full(traced_shape(hidden_scale), 0.11))
    known = experts if expert_map is None else traced_shape(expert_map)[0]
    if expert_map is not None:
        fixed[expert_map] = in_layout_of(value(expert_map), (torch.arange(known) + 3) % (experts + 1) - 1)
    loads = (
        _PAIRS_PER_EXPERT if has_symbolic_rows(x) else [min(tokens * k / all_experts, _PAIRS_PER_EXPERT[-1])]
    )
    sparse = has_symbolic_rows(x) or is_sparse(tokens, k, all_experts)
    counts = {max(math.ceil(load * experts / k), 2) for load in loads if tokens > 1} | (
        {1} if sparse else set()
    )
    for count in sorted(counts):
        for seed in range(1 if count > 1 else 2):
            rows = noise.hard_rows([count, hidden], 2**-4, 2 * seed)
            data = {
                ids: _ids(noise, count, k, known),
                router_weights: noise.weight([count, k]).abs(),
                x: rows,
            }
            if x_scale is not None:
                sizes = traced_shape(x_scale)
                data[x_scale] = noise.uneven([count, sizes[1]] if math.prod(sizes) > 1 else sizes)
            yield CheckCase.of(region, fixed | laid_out(data), seed)


def _ids(noise: Noise, tokens: int, k: int, known: int) -> Tensor:
    """Expert 1 of three stays empty, and some later slots hold ids below and above the range."""
    draws = (noise.normal([tokens, k]).abs() * 1000).long()
    ids = (draws % known).masked_fill((draws % known == 1) & (known > 2), 0)
    ids[:, 0] = (torch.arange(tokens, device=ids.device) + 1) % 2 * (known - 1)
    stray = (draws % 11 < 2) & (torch.arange(k, device=ids.device) > 0)
    return torch.where(stray, torch.where(draws % 11 == 0, -1, known), ids)


def examples(make: Examples) -> dict[str, Example]:
    few, fp8, shuffled = make.tokens, make.fp8, partial(_example, make, shuffled=True)
    per_row, per_block, per_tensor = (1, None), (BLOCK, BLOCK), (None, None)
    return {
        "experts, one token": partial(_example, make, 1),
        "experts": partial(_example, make, few),
        "experts, prefill of large ones": partial(_example, make, 16 * few, shape=make.large_experts),
        "experts, FP8, one token": partial(_example, make, 1, "w8a8", fp8, per_row),
        "experts, FP8 blocks, one token": partial(_example, make, 1, "w8a8", fp8, per_block),
        "experts, MXFP4, one token": partial(_example, make, 1, "mxfp4", torch.uint8, (1, 32)),
        "experts, FP8 per channel": partial(_example, make, few, "w8a8", fp8, per_row),
        "experts, int4": partial(_example, make, few, "int4", torch.uint8, (1, 128)),
        "experts, MXFP4": partial(_example, make, few, "mxfp4", torch.uint8, (1, 32)),
        "experts, NVFP4, many tokens": partial(_example, make, 32 * few, "nvfp4", torch.uint8, (1, 16)),
        "shuffled experts": partial(shuffled, few),
        "shuffled experts, mapped": partial(shuffled, few, mapped=True),
        "shuffled experts, static FP8": partial(shuffled, few, "w8a8", fp8, per_tensor),
        "shuffled experts, FP8 per channel": partial(shuffled, few, "w8a8", fp8, per_row),
        "shuffled experts, weight on input": partial(shuffled, few, "w8a8", fp8, per_row, on_input=True),
        "shuffled experts, FP8 blocks": partial(shuffled, few, "w8a8", fp8, per_block),
    }


def _example(
    make: Examples,
    tokens: int,
    stored: str = "float",
    dtype: torch.dtype = BF16,
    tile: tuple[int | None, int | None] | None = None,
    *,
    shape: tuple[int, int, int] | None = None,
    shuffled: bool = False,
    mapped: bool = False,
    on_input: bool = False,
) -> SpecAndOperands:
    """One scale covers `tile`, where `None` is a whole side. Random weights are random in any order."""
    (count, hidden, inner), k = shape or make.experts_shape, 1 if on_input else 2
    gate_up, down = (
        _example_weight(make, stored, dtype, tile, count, *s) for s in ((2 * inner, hidden), (hidden, inner))
    )
    shares, ids = make.noise.normal([tokens, count * (1 + mapped)]).sigmoid().topk(k)
    table = make.placed(torch.arange(2 * count).sub(count).clamp_min(-1), torch.int32) if mapped else None
    static = [make.scales(1, typical=size) if tile == (None, None) else None for size in (0.03, 0.1)]
    routing = make.placed(shares), make.placed(ids, torch.int64), table
    spec = MoeSpec(BF16, ActAndMul(), stored, False, on_input, shuffle_step(down.weight) if shuffled else 0)
    x = make.normal(tokens, hidden)
    return spec, (x, static[0], *routing, static[1], *gate_up.tensors, *down.tensors)


def _example_weight(
    make: Examples, stored: str, dtype: torch.dtype, tile: Any, count: int, rows: int, size_k: int
) -> QuantWeight:
    if stored in WEIGHT_ONLY:
        return example_weight(make, stored, tile[1], count, rows, size_k)
    sizes, typical = (count, rows, size_k), size_k**-0.5
    if tile is None:
        return QuantWeight(make.normal(*sizes, spread=typical))
    scale = make.scales(count, rows // (tile[0] or rows), size_k // (tile[1] or size_k), typical=typical)
    return QuantWeight(make.normal(*sizes, dtype=dtype), scale)
