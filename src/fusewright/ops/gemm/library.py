"""A linear layer in a traced graph, and the vendor's GEMMs. Imports no Triton."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.compat.dispatch import scaled_mm
from fusewright.dtypes import PLAIN_DTYPES, dtype_name
from fusewright.graph.alignment import ALIGNMENT
from fusewright.ops.gemm.spec import LinearSpec
from fusewright.ops.traced import Traced
from fusewright.ops.weight import BLOCK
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
        follows = (weight.untyped_storage().data_ptr(), weight.data_ptr()) == (storage, end)
        if not (follows and weight.is_contiguous()):
            return None
        end += weight.nbytes
    return first.as_strided((sum(weight.numel() for weight in weights),), (1,)).view(-1, *first.shape[1:])


def has_matmul(spec: LinearSpec, target: Target, x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the vendor's library takes this call."""
    if x.dtype in PLAIN_DTYPES:
        return x.dtype == spec.dtype
    native = target.is_gpu and dtype_name(x.dtype) == target.fp8_dtype and spec.dtype != torch.float32
    if spec.blocks:  # cuBLAS wants its scales aligned to 16 bytes
        whole = all(len(weight) % BLOCK == 0 for weight in weights) and x.shape[-1] % (4 * BLOCK) == 0
        return native and target.has_block_matmul and whole
    return native and x.shape[-1] % 16 == 0 and all(len(weight) % 16 == 0 for weight in weights)


def library_linear(spec: LinearSpec, target: Target, x: Tensor, *operands: Any) -> list[Tensor]:
    """Without the gate. Where the library has no such GEMM, the definition runs."""
    x_scale, weights, scales, biases = operands
    if x.numel() == 0 or not has_matmul(spec, target, x, weights):
        return spec.reference(x, x_scale, weights, scales, biases)
    rows = x.reshape(-1, x.shape[-1])
    if spec.blocks and len(rows) % ALIGNMENT:  # each column of the scales must be aligned too
        more = _padded(rows.view(torch.uint8)).view(x.dtype), _padded(x_scale.reshape(len(rows), -1))
        return [library_linear(spec, target, *more, *operands[1:])[0][: len(rows)].view(*x.shape[:-1], -1)]
    (out,) = spec.allocate(x, x_scale, weights)
    results = out.view(-1, out.shape[-1])
    if (merged := joined(weights)) is not None:
        groups = [(merged, slice(None), results)]
    else:
        columns = results.split([len(weight) for weight in weights], 1)
        groups = [(weight, slice(i, i + 1), columns[i]) for i, weight in enumerate(weights)]
    for weight, own, result in groups:
        bias = _stacked(biases[own]).to(spec.dtype) if biases else None
        if x_scale is not None:
            scale = _column_scales(spec, weights[own], scales[own])
            _fp8_matmul(
                spec, rows.contiguous(), weight.contiguous().T, (x_scale.float(), scale), bias, result
            )
        elif bias is None:
            torch.mm(rows, weight.T, out=result)
        else:
            torch.addmm(bias, rows, weight.T, out=result)
    return [out]


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows[-1:].expand(-len(rows) % ALIGNMENT, -1)])


def _column_scales(spec: LinearSpec, weights: Sequence[Tensor], scales: Sequence[Tensor]) -> Tensor:
    if spec.blocks:
        return _stacked(scales).float().contiguous().T
    per_channel = [
        scale.reshape(-1).expand(len(weight)) for scale, weight in zip(scales, weights, strict=True)
    ]
    return _stacked(per_channel).float().contiguous().view(1, -1)


def _fp8_matmul(
    spec: LinearSpec, a: Tensor, b: Tensor, scales: Any, bias: Tensor | None, out: Tensor
) -> None:
    """cuBLAS takes no bias with block scales, and with others it has no kernel for some deep shapes."""
    a_scale, b_scale = scales
    if not spec.blocks:
        a_scale = a_scale.reshape(-1, 1).expand(len(a), 1).contiguous()
    else:
        a_scale = a_scale.reshape(len(a), -1).T.contiguous().T
    scaled_mm(a, b, a_scale, b_scale, spec.fast_accum and not spec.blocks, out)
    if bias is not None:
        out += bias


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    together = joined(tensors)
    return torch.cat(list(tensors)) if together is None else together


LINEAR = Traced(LinearSpec, library_linear)
