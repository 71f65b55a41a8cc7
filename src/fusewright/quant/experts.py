"""Experts whose weights are FP8: from a checkpoint, or quantized here."""

import functools
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fusewright.compat.modules import apply_keeping_dtypes
from fusewright.dtypes import FP8_DTYPES, PLAIN_DTYPES
from fusewright.models.record import Record
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.quant.expert_lists import WEIGHTS, share
from fusewright.quant.expert_state import SCALES, open_storage, set_storage
from fusewright.quant.fp8 import convert, native_type
from fusewright.quant.quantize import NOT_FINITE
from fusewright.target import Target


def is_fp8(module: Any) -> bool:
    return module.down_proj.dtype in FP8_DTYPES and _scale(module, "down_proj") is not None


def _scale(module: Any, name: str) -> Tensor | None:
    own: Tensor | None = getattr(module, f"{name}_channel_scale", None)
    return getattr(module, f"{name}_scale_inv", None) if own is None else own


def with_scales(module: Any, spec: MoeSpec, given: MoeOperands) -> tuple[MoeSpec, MoeOperands]:
    gate_up, down = (_scale(module, name) for name in WEIGHTS)
    if gate_up is None or down is None:
        return spec, given
    if given.down.weight.dtype in PLAIN_DTYPES:
        raise ValueError(
            f"the weights of FP8 experts were set to {given.down.weight.dtype}; use load_state_dict"
        )
    if getattr(module, "block_size", ()) is None and gate_up.shape[1] == 2:  # one for the gate, one for up
        gate_up = gate_up.repeat_interleave(given.inner, 1)
    # Tokens are quantized once for all experts, so a static scale must cover them all.
    static = [getattr(module, f"{name}_activation_scale", None) for name in WEIGHTS]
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
    quantized = [storage.quantized(getattr(module, name)) for name in WEIGHTS]
    if None in quantized:
        record.enter("fp8", path, NOT_FINITE)
        return
    set_storage(module, replace(storage, quantized_from=module.down_proj.dtype))
    for name, (qdata, scales) in zip(WEIGHTS, filter(None, quantized), strict=True):
        setattr(module, name, nn.Parameter(qdata, requires_grad=False))
        module.register_buffer(f"{name}_channel_scale", scales, persistent=False)
    module.requires_grad_(False)
    record.enter("fp8", path)


def use_type(module: Any, transposed: bool, target: Target) -> None:
    """For experts that run through our op: their library's own kernels expect e4m3fn."""
    if not is_fp8(module):
        return
    vars(module)["_apply"] = functools.partial(apply_keeping_dtypes, module)
    if module.down_proj.dtype == native_type(target):
        return
    if isinstance(module, nn.ModuleList):  # its layers have been converted
        share(module)
    else:
        open_storage(module, transposed)
        convert(module, list(WEIGHTS), list(SCALES), native_type(target))


def as_native(given: MoeOperands, target: Target) -> MoeOperands:
    """With the dtypes that `use_type` will give, for asking a provider. The values are not converted."""
    if given.down.weight.dtype not in FP8_DTYPES:
        return given
    gate_up, down = (
        p._replace(weight=p.weight.view(native_type(target))) for p in (given.gate_up, given.down)
    )
    return given._replace(gate_up=gate_up, down=down)
