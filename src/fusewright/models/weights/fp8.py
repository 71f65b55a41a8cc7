"""Makes a model's linear layers run in FP8: from a checkpoint that is FP8 already, or by quantising it."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.quantised import (
    Fp8Layout,
    checkpoint_layout,
    expands_on_first_call,
    keep_compressed,
    torchao_codes,
    torchao_obstacle,
)
from fusewright.models.record import Record
from fusewright.models.weights.fp8_linear import Fp8Linear
from fusewright.models.weights.fp8_types import FP8, native_type
from fusewright.models.weights.survey import Layer
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target, target_for

NOT_FINITE = Reason(Code.CHECK_FAILED, "its weight holds NaN or infinity")
_EQUAL_SCALES = Reason(Code.ASSUMED, "layers that read one input have equal static input scales")
_ALIGNMENT = 16  # of both sizes of a weight, for the vendors' FP8 matmuls
_ELEMENTS_AT_ONCE = 2**22
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def missing_fp8(target: Target) -> str | None:
    return None if target.fp8_dtype else f"{target.name} cannot multiply FP8"


def adopt_checkpoint(model: nn.Module, target: Target, record: Record) -> None:
    found = {}
    for name, module in model.named_modules():
        if torchao_codes(weight := getattr(module, "weight", None)) is not None:  # type: ignore[arg-type]
            if obstacle := torchao_obstacle(weight):
                record.enter("fp8", name, Reason(Code.UNSUPPORTED, obstacle))
        elif isinstance(module, Fp8Linear):  # it may have been prepared for another card
            module.use_type(native_type(target))
        elif layout := checkpoint_layout(module):
            found[name] = (module, missing_fp8(target) or layout)
    refused = {name: why for name, (_, why) in found.items() if isinstance(why, str)}
    for name, (module, layout) in found.items():
        if isinstance(layout, Fp8Layout) and refused and expands_on_first_call(model):
            layout = f"its library expands all layers or none, and {next(iter(refused))} needs it"
        if isinstance(layout, str):
            record.enter("fp8", name, Reason(Code.UNSUPPORTED, layout))
        else:
            Fp8Linear.take_over(module, layout, native_type(target))
            record.enter("fp8", name)
    if refused:
        name, why = next(iter(refused.items()))
        record.note(
            Reason(Code.SLOW_PATH, f"quantised layers are left to their library, first {name}: {why}"),
            warn=True,
        )
    elif found:
        keep_compressed(model)


def share_input_scales(group: list[Layer], record: Record) -> None:
    """Siblings with one static scale then quantise their input once.

    A plan has no values. It takes them for equal, since calibration shows siblings the same input.
    """
    leaders: dict[float | None, Tensor] = {}
    for module in (layer.module for layer in group if not layer.obstacle):
        if isinstance(module, Fp8Linear) and module.layout.scheme == "static":
            scale = getattr(module, module.layout.input_scale)
            if record.weightless:
                record.note(_EQUAL_SCALES)
            elif module.weight.is_meta:
                continue
            value = None if record.weightless else scale.item()
            setattr(module, module.layout.input_scale, leaders.setdefault(value, scale))


def quantise_layer(model: Any, layer: Layer, record: Record) -> None:
    """A scale for each output channel, in the model's dtype, which is how compressed-tensors loads it."""
    module = layer.module
    if layer.stored.itemsize == 1:
        return
    if declined := layer.obstacle or _better_unquantised(model, module):
        record.enter("fp8", layer.name, declined)
        return
    weight = module.weight.detach()
    codes, scales = torch.empty_like(weight, dtype=FP8), weight.new_empty(len(weight), 1)
    if not per_channel(weight, codes, scales, layer.row_maxima()):
        record.enter("fp8", layer.name, NOT_FINITE)
        return
    module.weight = nn.Parameter(codes, requires_grad=False)
    module.weight_scale = nn.Parameter(scales, requires_grad=False)
    Fp8Linear.take_over(module, Fp8Layout(), native_type(target_for(record.config.target, codes.device)))
    record.enter("fp8", layer.name)


def per_channel(weight: Tensor, codes: Tensor, scales: Tensor, largest: Tensor | None = None) -> bool:
    """Fills `codes` and `scales`, and says whether they give `weight` back.

    `largest` is each row's largest magnitude, where `weight` holds only part of each row.
    """
    if weight.is_meta:
        return True
    rows, limit = max(_ELEMENTS_AT_ONCE // weight.shape[1], 1), torch.finfo(FP8).max
    for start in range(0, len(weight), rows):
        values, own_codes, own_scales = (tensor[start : start + rows] for tensor in (weight, codes, scales))
        peaks = values.abs().amax(1, keepdim=True) if largest is None else largest[start : start + rows]
        own_scales.copy_((peaks.float() / limit).clamp_min(torch.finfo(weight.dtype).smallest_normal))
        own_codes.copy_((values.float() / own_scales).clamp(-limit, limit))
        error = (own_codes.float() * own_scales - values).abs()
        if not (error <= values.abs().float() / 15 + own_scales * 2**-9).all():  # half a step of FP8
            return False
    return True


def _better_unquantised(model: Any, module: nn.Linear) -> Reason | None:
    if hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings():
        return Reason(Code.SKIPPED, "the output head keeps its precision")
    config = (
        model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    )
    if any(module.out_features == getattr(config, name, None) for name in _EXPERT_COUNTS):
        return Reason(Code.SKIPPED, "a router keeps its precision")
    if module.in_features % _ALIGNMENT or module.out_features % _ALIGNMENT:
        return Reason(Code.UNSUPPORTED, f"the sizes of its weight are not multiples of {_ALIGNMENT}")
    return None


def checkpoint_description(model: nn.Module) -> dict[str, Any] | None:
    """The `quantization_config` under which compressed-tensors loads what `quantise_layer` made."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    ignored = [name for name, module in linears.items() if not isinstance(module, Fp8Linear)]
    if len(ignored) == len(linears):
        return None
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignored,
    }
