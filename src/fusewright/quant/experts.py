"""Experts whose weights are quantized: from a checkpoint, or here."""

import functools
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fusewright.compat.modules import apply_keeping_dtypes
from fusewright.dtypes import FP8_DTYPES, PLAIN_DTYPES
from fusewright.models.record import Record
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.weight import QuantWeight
from fusewright.quant import packed_experts
from fusewright.quant.expert_lists import share
from fusewright.quant.expert_state import SCALES, open_storage, set_storage
from fusewright.quant.fp8 import FP8, convert, decoded, native_type
from fusewright.quant.packed_experts import Packing, packing_of, projections_of
from fusewright.quant.quantize import NOT_FINITE, quantize_by_group
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target

_WEIGHT_ONLY = "_fusewright_weight_only"


def is_fp8(module: Any) -> bool:
    return module.down_proj.dtype in FP8_DTYPES and _scale(module, "down_proj") is not None


def is_quantized(module: Any) -> bool:
    return is_fp8(module) or packing_of(module) is not None


def _scale(module: Any, name: str) -> Tensor | None:
    for kind in ("scale",) if packing_of(module) else ("channel_scale", "scale_inv"):
        if (scale := getattr(module, f"{name}_{kind}", None)) is not None:
            return decoded(scale) if scale.itemsize == 1 and kind == "scale_inv" else scale
    return None


def choose_inputs(module: Any, target: Target) -> None:
    """FP8 experts quantize their inputs if their checkpoint does, and the GPU has an FP8 GEMM."""
    packing = packing_of(module)
    vars(module)[_WEIGHT_ONLY] = target.fp8_dtype is None or bool(packing and not packing.scheme.inputs)


def with_scales(module: Any, spec: MoeSpec, given: MoeOperands) -> tuple[MoeSpec, MoeOperands]:
    names = projections_of(module)
    gate_up, down = (_scale(module, name) for name in names)
    if gate_up is None or down is None:
        return spec, given
    if given.down.weight.dtype in PLAIN_DTYPES:
        raise ValueError(
            f"the weights of quantized experts were set to {given.down.weight.dtype}; use load_state_dict"
        )
    # One scale for the gate, and one for up.
    if getattr(module, "block_size", ()) is None and gate_up.shape[1] == spec.gate.projections == 2:
        gate_up = gate_up.repeat_interleave(given.inner, 1)
    if getattr(module, _WEIGHT_ONLY):
        format = packing.scheme.format if (packing := packing_of(module)) else "fp8"
        first, second = (
            QuantWeight(
                own.weight,
                scale,
                getattr(module, f"{name}_zero_point", None),
                own.bias,
                format,
                getattr(module, f"{name}_global_scale", None),
            )
            for name, own, scale in ((names[0], given.gate_up, gate_up), (names[1], given.down, down))
        )
        return replace(spec, format=format), given._replace(gate_up=first, down=second)
    # Tokens are quantized once for all experts, so a static scale must cover them all.
    static = [getattr(module, f"{name}_activation_scale", None) for name in names]
    x_scale, hidden_scale = (None if scale is None else scale.amax() for scale in static)
    return replace(spec, format="w8a8"), given._replace(
        x_scale=x_scale,
        hidden_scale=hidden_scale,
        gate_up=given.gate_up._replace(scale=gate_up, format="w8a8"),
        down=given.down._replace(scale=down, format="w8a8"),
    )


def quantize(module: Any, transposed: bool, path: str, record: Record) -> None:
    """A scale for each output channel."""
    if module.down_proj.dtype not in PLAIN_DTYPES:
        return
    storage = open_storage(module, transposed)
    quantized = [storage.quantized(getattr(module, name)) for name in projections_of(module)]
    if None in quantized:
        record.enter("fp8", path, NOT_FINITE)
        return
    set_storage(module, replace(storage, quantized_from=module.down_proj.dtype))
    for name, (qdata, scales) in zip(projections_of(module), filter(None, quantized), strict=True):
        setattr(module, name, nn.Parameter(qdata, requires_grad=False))
        module.register_buffer(f"{name}_channel_scale", scales, persistent=False)
    module.requires_grad_(False)
    record.enter("fp8", path)


def pack(module: Any, packing: Packing, path: str, record: Record) -> None:
    """To int4."""
    weights = {
        name: getattr(module, name).mT if packing.transposed else getattr(module, name)
        for name in projections_of(module)
    }
    if any(weight.shape[-1] % packing.scheme.group for weight in weights.values()):
        record.enter(
            "int4", path, Reason(Code.UNSUPPORTED, f"its K is not a multiple of {packing.scheme.group}")
        )
        return
    tensors: Any = {name: quantize_by_group(weight, packing.scheme.group) for name, weight in weights.items()}
    if None in tensors.values():
        record.enter("int4", path, NOT_FINITE)
        return
    packed_experts.take_over(module, packing, tensors)
    vars(module)[_WEIGHT_ONLY] = True
    module.requires_grad_(False)


def use_type(module: Any, transposed: bool, target: Target) -> None:
    """For experts that run through our op: their library's own kernels expect e4m3fn."""
    if not is_fp8(module):
        return
    vars(module)["_apply"] = functools.partial(apply_keeping_dtypes, module)
    dtype = FP8 if getattr(module, _WEIGHT_ONLY) else native_type(target)
    if module.down_proj.dtype == dtype:
        return
    if isinstance(module, nn.ModuleList):  # its layers have been converted
        share(module)
    else:
        open_storage(module, transposed)
        convert(module, projections_of(module), list(SCALES), dtype)


def as_native(given: MoeOperands, target: Target) -> MoeOperands:
    """With the dtypes that `use_type` will give, for asking a provider. The values are not converted."""
    if given.down.weight.dtype not in FP8_DTYPES:
        return given
    gate_up, down = (
        p._replace(weight=p.weight.view(native_type(target))) for p in (given.gate_up, given.down)
    )
    return given._replace(gate_up=gate_up, down=down)
