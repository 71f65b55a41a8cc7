"""Experts in a traced graph, where `grouped_mm` runs them until the pass replaces them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.traced import Traced
from fusewright.target import Target


def library_moe(spec: MoeSpec, target: Target, *operands: Any) -> list[Tensor]:
    """`grouped_mm`, or where that has no such format, the definition, which waits for the GPU."""
    given = spec.unpack(*operands)
    (tokens, hidden), k, projections = given.x.shape, given.ids.shape[1], (given.gate_up, given.down)
    dense = all(p.weight.is_contiguous() or p.weight.mT.is_contiguous() for p in projections)
    fits = spec.format == "float" and spec.dtype == torch.bfloat16 and hidden % 8 == given.inner % 8 == 0
    if spec.shuffle or not (fits and dense and tokens and target.is_gpu):
        return spec.reference(*operands)
    return [grouped_moe(spec, given).unflatten(0, (tokens, k)).sum(1)]


def grouped_moe(spec: MoeSpec, given: MoeOperands) -> Tensor:
    """Each slot's term."""
    count = len(given.gate_up.weight)
    experts, order = (given.local_ids().flatten() % (count + 1)).sort()  # slots without an expert come last
    ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True, out_int32=True)
    shares = given.router_weights.flatten()[order, None].float()

    def project(rows: Tensor, projection: Any, factor: Any) -> Tensor:
        result = F.grouped_mm(rows, projection.weight.mT, offs=ends).float() * factor
        return result if projection.bias is None else result + projection.bias[experts.clamp_max(count - 1)]

    before, after = (shares, 1) if spec.weight_on_input else (1, shares)
    both = project(given.x[order // given.ids.shape[1]], given.gate_up, before)
    terms = project(spec.gate.reference(*spec.split(both)).to(spec.dtype), given.down, 1) * after
    terms = terms.where(experts[:, None] < count, 0).to(spec.dtype)
    return torch.empty_like(terms).index_copy_(0, order, terms)


MOE = Traced(MoeSpec, library_moe)
