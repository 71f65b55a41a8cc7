"""Inputs for routing and experts. Weights have their real sizes and strides, but there are only three."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.compiler.check.execute import traced_shape
from fusewright.compiler.check.trials.base import Noise, Trial, has_symbolic_rows, in_layout_of, laid_out
from fusewright.compiler.graph.nodes import value
from fusewright.compiler.plan.region import Region
from fusewright.definitions.moe import MoeOperands, MoeSpec, is_sparse

_EXPERTS = 3
_PAIRS_PER_EXPERT = (3, 12, 40, 140)  # one for each size of tile
_ROWS_AT_ONCE = 1024
_CODE_SIZES = {"int4": 5.0, "mxfp4": 3.0}  # the typical magnitude of a random code


def route_trials(region: Region) -> Iterator[Trial]:
    logits, bias = region.operands
    noise, experts = Noise(0), traced_shape(logits)[1]
    rows = noise.normal([8, experts]) * 2
    rows[1], rows[2] = rows[1].round(), 0.0  # ties
    tensors = {logits: in_layout_of(value(logits), rows)}
    if bias is not None:
        tensors[bias] = in_layout_of(value(bias), noise.normal([experts]) / 4)
    yield Trial.of(region, tensors, 0)


def moe_trials(region: Region) -> Iterator[Trial]:
    assert isinstance(region.spec, MoeSpec)
    x, x_scale, router_weights, ids, expert_map, hidden_scale = region.operands[:6]
    fakes = MoeOperands.of(*region.fake_operands())
    (tokens, k), hidden = traced_shape(ids), traced_shape(x)[1]
    all_experts = traced_shape(region.operands[6])[0]
    experts, noise = min(all_experts, _EXPERTS), Noise(0, fakes.x.device)
    fixed: dict[Node, Tensor] = {}
    for nodes, depth in ((region.operands[6:10], hidden), (region.operands[10:], fakes.inner)):
        fixed |= _projection(region.spec, nodes, experts, depth, noise)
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
            yield Trial.of(region, fixed | laid_out(data), seed)


def _ids(noise: Noise, tokens: int, k: int, known: int) -> Tensor:
    """Expert 1 of three stays empty, and some later slots hold ids below and above the range."""
    draws = (noise.normal([tokens, k]).abs() * 1000).long()
    ids = (draws % known).masked_fill((draws % known == 1) & (known > 2), 0)
    ids[:, 0] = (torch.arange(tokens, device=ids.device) + 1) % 2 * (known - 1)
    stray = (draws % 11 < 2) & (torch.arange(k, device=ids.device) > 0)
    return torch.where(stray, torch.where(draws % 11 == 0, -1, known), ids)


def _projection(
    spec: MoeSpec, nodes: tuple[Node | None, ...], experts: int, depth: int, noise: Noise
) -> dict[Node, Tensor]:
    """Results have a spread of about 3, so that a gate's limit is reached."""
    weight, scale, zero_point, bias = nodes
    assert weight is not None
    fake, (_, rows, stored), size = value(weight), traced_shape(weight), 3 * depth**-0.5
    if fake.stride(1) == 1 and rows > 1:
        codes = torch.empty(experts, stored, rows, dtype=fake.dtype, device=fake.device).mT
    else:
        codes = torch.empty(experts, rows, stored, dtype=fake.dtype, device=fake.device)
    for piece in codes.split(_ROWS_AT_ONCE, 1):
        draws = noise.normal(piece.shape)
        if not fake.is_floating_point():
            draws = (draws.abs() * 4096).long() % 256 + torch.iinfo(fake.dtype).min
        piece.copy_(draws * size if scale is None else draws)
    size /= 1.0 if fake.is_floating_point() else _CODE_SIZES.get(spec.format, 74.0)
    made = {weight: codes}
    for node in filter(None, (scale, zero_point, bias)):
        sizes = [experts, *traced_shape(node)[1:]]
        data = noise.uneven(sizes) * size if node is scale else noise.normal(sizes)
        if node is zero_point:
            data = data.round().clamp(-3, 3) + (8 if spec.format == "int4" else 100)
        elif node is scale and spec.format == "mxfp4":
            data = data.log2().round() + 127
        made[node] = data.to(value(node).dtype)
    return made
