"""Matmuls, attention and experts through torch's own libraries. Imports no Triton."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.compat.dispatch import scaled_mm
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.base import dtype_name
from fusewright.definitions.linear import BLOCK, LinearSpec
from fusewright.definitions.moe import MoeOperands, MoeSpec
from fusewright.definitions.paged import PagedAttentionSpec, PagedOperands
from fusewright.target import Target


def joined(weights: Sequence[Tensor]) -> Tensor | None:
    """The weights as one matrix, if they lie one after another in memory now.

    Asked at every call, since nothing guards a compiled graph against a weight that moves.
    """
    first = weights[0]
    if len(weights) == 1:
        return first
    storage, end = first.untyped_storage().data_ptr(), first.data_ptr()
    for weight in weights:
        if not weight.is_contiguous() or (weight.untyped_storage().data_ptr(), weight.data_ptr()) != (
            storage,
            end,
        ):
            return None
        end += weight.nbytes
    return first.as_strided((sum(weight.numel() for weight in weights),), (1,)).view(-1, *first.shape[1:])


def has_matmul(spec: LinearSpec, target: Target, x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the vendor's library takes this call."""
    if x.itemsize > 1:
        return x.dtype == spec.dtype
    native = target.is_gpu and dtype_name(x.dtype) == target.fp8_dtype and spec.dtype != torch.float32
    if spec.blocks:  # cuBLAS wants its scales aligned to 16 bytes
        whole = all(len(weight) % BLOCK == 0 for weight in weights) and x.shape[-1] % (4 * BLOCK) == 0
        return native and target.has_block_matmul and whole and x.numel() // x.shape[-1] % 4 == 0
    return native and x.shape[-1] % 16 == 0 and all(len(weight) % 16 == 0 for weight in weights)


def library_linear(
    spec: LinearSpec,
    target: Target,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor],
) -> list[Tensor]:
    """Without the gate. Where the library has no such matmul, the definition runs."""
    if x.numel() == 0 or not has_matmul(spec, target, x, weights):
        return spec.reference(x, x_scale, weights, scales, biases)
    (out,) = spec.allocate(x, x_scale, weights)
    rows, results = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    if (merged := joined(weights)) is not None:
        groups = [(merged, slice(None), results)]
    else:
        columns = results.split([len(weight) for weight in weights], 1)
        groups = [(weight, slice(i, i + 1), columns[i]) for i, weight in enumerate(weights)]
    for weight, own, result in groups:
        bias = _stacked(biases[own]).to(spec.dtype) if biases else None
        if x_scale is not None:
            _fp8_matmul(
                spec, rows, x_scale, weight, _column_scales(spec, weights[own], scales[own]), bias, result
            )
        elif bias is None:
            torch.mm(rows, weight.T, out=result)
        else:
            torch.addmm(bias, rows, weight.T, out=result)
    return [out]


def _column_scales(spec: LinearSpec, weights: Sequence[Tensor], scales: Sequence[Tensor]) -> Tensor:
    if spec.blocks:
        return _stacked(scales).float().contiguous().T
    per_channel = [
        scale.reshape(-1).expand(len(weight)) for scale, weight in zip(scales, weights, strict=True)
    ]
    return _stacked(per_channel).float().contiguous().view(1, -1)


def _fp8_matmul(
    spec: LinearSpec,
    rows: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    rows, weight = rows.contiguous(), weight.contiguous().T
    if not spec.blocks:
        x_scale = x_scale.float().reshape(-1, 1).expand(len(rows), 1).contiguous()
        scaled_mm(rows, weight, x_scale, scale, bias, spec.fast_accum, out)
        return
    scaled_mm(rows, weight, x_scale.float().reshape(len(rows), -1).T.contiguous().T, scale, None, False, out)
    if bias is not None:
        out += bias


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    together = joined(tensors)
    return torch.cat(list(tensors)) if together is None else together


def has_attention(spec: AttentionSpec, sinks: Tensor | None) -> bool:
    return spec.softcap is None and sinks is None


def library_attention(
    spec: AttentionSpec,
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """SDPA, or where that has no such option, the definition."""
    if spec.causal:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if q.numel() == 0 or not has_attention(spec, sinks):
        return spec.reference(q, k, v, mask, sinks)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=spec.causal, scale=spec.scale, enable_gqa=True
    )
    return [out.transpose(1, 2).contiguous()]


def library_paged_attention(spec: PagedAttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    return spec.by_sequence(partial(library_attention, spec.dense, target), PagedOperands(*operands))


def library_moe(spec: MoeSpec, target: Target, *operands: Any) -> list[Tensor]:
    """`grouped_mm`, or where that has no such format, the definition, which waits for the GPU."""
    given = MoeOperands.of(*operands)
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
