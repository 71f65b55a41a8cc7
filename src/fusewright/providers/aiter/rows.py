"""Norms and gates with their epilogues. AITER has one entry point for each combination that it knows."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.dtypes import dtype_name
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec
from fusewright.providers.aiter.library import entry, is_before
from fusewright.target import Target

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_WIDEST_IN_HIP = 8192
_WIDEST_IN_TRITON = 65536  # one program holds a whole row
_MOST_ELEMENTS = 2**31 - 1  # its Triton kernels have 32-bit offsets
_HIGHEST_FLOOR = 2.0**-24  # a scale's floor up to this changes only rows that are zero, or all but zero

_Outputs = dict[str, Any]  # by name; None for what was not computed


def unsupported(spec: RowSpec, target: Target, x: Tensor, *operands: Tensor | None) -> str | None:
    other, weight, _, zero_point = operands
    # AITER quantizes unrounded values, and torch 2.11 drops that rounding from the graph too.
    unrounded = spec.dtype == torch.float32 and not (spec.plain or spec.padded)
    dtypes = {x.dtype, x.dtype if unrounded else spec.dtype, x.dtype if other is None else other.dtype}
    if x.dtype not in SIXTEEN_BITS or len(dtypes) > 1:
        found = " and ".join(sorted(map(dtype_name, dtypes)))
        return f"AITER's rows are all bfloat16 or all float16, not {found}"
    if not statically_known_true(x.shape[-1] <= _WIDEST_IN_TRITON):
        return f"the width is {x.shape[-1]}, and AITER needs a known one of at most {_WIDEST_IN_TRITON}"
    if spec.quant and spec.pad_to is not None:
        return "AITER cannot both pad and quantize"
    if zero_point is not None:
        return "AITER's quantizers take no zero point"
    if spec.quant and (unusual := _unusual_quant(spec.quant, target)):
        return unusual
    if spec.norm:
        return _unusual_norm(spec, spec.norm, x, weight)
    return _unusual_gate(spec, spec.gate) if spec.gate else "AITER is not used for a quantizer alone"


def _unusual_quant(quant: Quant, target: Target) -> str | None:
    if dtype_name(quant.dtype) != target.fp8_dtype:
        return f"quant.dtype is {dtype_name(quant.dtype)}, but on {target.name} AITER has {target.fp8_dtype}"
    if quant.max_code != target.fp8_limit:
        return f"the codes are limited to {quant.max_code:g}, but AITER's always to {target.fp8_limit:g}"
    floor = max(quant.amax_min / quant.max_code, quant.scale_min)
    shaped = floor > _HIGHEST_FLOOR or quant.amax_max is not None or quant.scale_rounding != torch.float32
    if shaped or quant.power_of_two_scales:
        return "the scales are bounded or rounded, which AITER's are not"
    return "AITER does not align the columns of its scales" if quant.aligned_scales else None


def _unusual_norm(spec: RowSpec, norm: Norm, x: Tensor, weight: Tensor | None) -> str | None:
    width = x.shape[-1]
    per_token = spec.quant is not None and spec.quant.scheme == "token"
    if weight is None or weight.dtype != x.dtype:
        return f"AITER's norms need a weight of {dtype_name(x.dtype)}"
    if norm.residual_dtype not in (None, x.dtype):
        return f"the residual is kept in another dtype than {dtype_name(x.dtype)}"
    if norm.weight_offset and (norm.weight_offset != 1 or spec.parts != ("add", "rms_norm")):
        return "AITER offsets the weight only by 1, and only in add + RMSNorm"
    if norm.weight_offset and is_before("0.1.18") and not statically_known_true(width <= _WIDEST_IN_HIP):
        return f"the width is {width}, and above {_WIDEST_IN_HIP} AITER needs 0.1.18 for the weight's offset"
    if spec.pad_to is not None and "add" not in spec.parts:  # it would assume a stride of 0 to be positive
        return "AITER's padding norm is sound only with a residual"
    if per_token and spec.plain:
        return "AITER's per-token norm has no plain output beside its codes"
    if per_token and not statically_known_true(width <= _WIDEST_IN_HIP):
        return f"the width is {width}, and AITER's per-token kernel takes at most {_WIDEST_IN_HIP}"
    if (per_token or not (spec.quant or spec.pad_to)) and not statically_known_true(width % 4 == 0):
        return f"the width is {width}, and AITER's HIP norms would overrun rows that are no multiple of 4"
    return None


def _unusual_gate(spec: RowSpec, gate: ActAndMul) -> str | None:
    if gate.alpha != 1 or gate.limit is not None or gate.up_offset:
        return "AITER's quantizing gates have no limit, steepness or offset"
    if spec.quant is None or spec.plain:
        return "AITER is used for a gate only where the codes are its one result"
    if spec.quant.scheme == "token":
        return "AITER has no gate that quantizes per token"
    if spec.quant.scheme == "static" and gate.activation != "silu":
        return "AITER's gate with a static scale is SiLU only"
    return None


def run(spec: RowSpec, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    other, weight, scale, _ = operands
    if x.numel() == 0:
        return spec.allocate(x)
    rows, others = x.reshape(-1, x.shape[-1]), None if other is None else other.reshape(-1, x.shape[-1])
    most = _MOST_ELEMENTS // max(spec.pad_to or 0, 2 * x.shape[-1])
    chunks = [
        _run_rows(spec, rows[own], others if others is None else others[own], weight, scale)
        for own in (slice(start, start + most) for start in range(0, len(rows), most))
    ]
    return as_declared(spec, x, chunks)


def as_declared(spec: RowSpec, x: Tensor, chunks: list[_Outputs]) -> list[Tensor]:
    """The op's outputs. They are views, wherever AITER has written the layout that the op declares."""
    outputs = []
    for name, declared in zip(spec.outputs, spec.allocate(x.to("meta")), strict=True):
        own = [chunk[name] for chunk in chunks]
        result = (own[0] if len(own) == 1 else torch.cat(own)).reshape(declared.shape)
        strides = zip(declared.shape, result.stride(), declared.stride(), strict=True)
        if all(size == 1 or found == wanted for size, found, wanted in strides):
            outputs.append(result.as_strided(declared.shape, declared.stride()))
        else:
            outputs.append(torch.empty_like(declared, device=x.device).copy_(result))
    return outputs


def padded_outputs(spec: RowSpec, padded: Tensor, total: Tensor) -> _Outputs:
    """AITER writes no unpadded row, so that is a copy."""
    out = padded[:, : total.shape[1]].clone(memory_format=torch.contiguous_format) if spec.plain else None
    return {"out": out, "residual": total, "padded": padded}


def _run_rows(
    spec: RowSpec, x: Tensor, other: Tensor | None, weight: Tensor | None, scale: Tensor | None
) -> _Outputs:
    if spec.gate:
        assert spec.quant is not None and other is not None
        return _gate(spec.gate, spec.quant, _side_by_side(x, other), scale)
    assert spec.norm is not None and weight is not None
    x, weight, eps = x.contiguous(), weight.contiguous(), spec.norm.eps
    residual = None if other is None else other.contiguous()
    if spec.pad_to is not None:  # it pads to a multiple, and the padded width is its own first
        pad = entry("fused_add_rmsnorm_pad")
        return padded_outputs(spec, *pad(x, weight, eps, res=residual, x_pad_to_multiple=spec.pad_to))
    if spec.quant is None:
        return _plain(spec.norm, x, residual, weight)
    if spec.quant.scheme == "token":
        return _per_token(spec.quant, x, residual, weight, eps)
    return _static_or_grouped(spec.quant, spec.plain, (x, weight, eps), residual, scale)


def _plain(norm: Norm, x: Tensor, residual: Tensor | None, weight: Tensor) -> _Outputs:
    if residual is None:
        return {"out": entry("rms_norm")(x, weight, norm.eps)}
    out, total = torch.empty_like(x), torch.empty_like(x)
    entry("rmsnorm2d_fwd_with_add")(
        out, x, residual, total, weight, norm.eps, gemma_norm=bool(norm.weight_offset)
    )
    return {"out": out, "residual": total}


def _per_token(quant: Quant, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> _Outputs:
    codes, scales = torch.empty_like(x, dtype=quant.dtype), x.new_empty([len(x), 1], dtype=torch.float32)
    total = None if residual is None else torch.empty_like(x)
    if residual is None:
        entry("rmsnorm2d_fwd_with_dynamicquant")(codes, x, scales, weight, eps)
    else:
        entry("rmsnorm2d_fwd_with_add_dynamicquant")(codes, x, residual, total, scales, weight, eps)
    return {"residual": total, "codes": codes, "scales": scales}


def _static_or_grouped(
    quant: Quant,
    plain: bool,
    norm: tuple[Tensor, Tensor, float],
    residual: Tensor | None,
    scale: Tensor | None,
) -> _Outputs:
    """The HIP norm's groups are not used: it refuses them between 4,096 and 6,144 columns."""
    options = {"dtype_quant": quant.dtype, "res1": residual, "output_unquantized_inp1": plain}
    if quant.scheme == "static":
        codes, out, _, total = entry("fused_rms_fp8_per_tensor_static_quant")(*norm, scale, **options)
        return {"out": out, "residual": total, "codes": codes}
    (codes, scales), out, _, total = entry("fused_rms_fp8_group_quant")(
        *norm, group_size=quant.group_size, transpose_scale=quant.column_major_scales, **options
    )
    if quant.column_major_scales:  # they come as column-major bytes under row-major strides
        scales = scales.view(-1, len(codes)).T
    return {"out": out, "residual": total, "codes": codes, "scales": scales}


def _gate(gate: ActAndMul, quant: Quant, both: Tensor, scale: Tensor | None) -> _Outputs:
    if quant.scheme == "static":
        run = entry("fused_silu_mul_fp8_per_tensor_static_quant")
        return {"codes": run(both, scale, dtype_quant=quant.dtype)}
    codes, scales = entry("act_mul_and_fp8_group_quant")(
        both, activation=gate.activation, group_size=quant.group_size, dtype_quant=quant.dtype
    )
    return {"codes": codes, "scales": scales}


def _side_by_side(gate: Tensor, up: Tensor) -> Tensor:
    """A merged projection leaves them so already."""
    count, width = gate.shape
    halves = gate.stride() == up.stride() == (2 * width, 1) or (count == gate.stride(1) == up.stride(1) == 1)
    shared = gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    if halves and shared and up.storage_offset() == gate.storage_offset() + width:
        return gate.as_strided((count, 2 * width), (2 * width, 1))
    return torch.cat([gate, up], 1)
