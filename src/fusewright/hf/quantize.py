"""Chooses which of a model's linear layers run in FP8, and quantizes them."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.dtypes import PLAIN_DTYPES
from fusewright.hf.survey import READ_OUTSIDE, Layer
from fusewright.models.modules import all_or_nothing
from fusewright.models.record import Record
from fusewright.models.shards import row_maxima
from fusewright.quant.fp8 import native_type
from fusewright.quant.layouts import Fp8Layout
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.quantize import NOT_FINITE, quantize_per_channel
from fusewright.reporting.site import Code, Reason
from fusewright.target import target_for

_EQUAL_SCALES = Reason(Code.ASSUMED, "layers that read one input have equal static input scales")
_ALIGNMENT = 16  # of both sizes of a weight, for the vendors' FP8 matmuls
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def share_input_scales(group: list[Layer], record: Record) -> None:
    """Siblings with one static scale then quantize their input once.

    A plan has no values. It takes them for equal, since calibration shows siblings the same input.
    """
    leaders: dict[float | None, Tensor] = {}
    for module in (layer.module for layer in group if not layer.unsupported):
        if isinstance(module, Fp8Linear) and module.layout.scheme == "static":
            scale = getattr(module, module.layout.input_scale)
            if record.weightless:
                record.note(_EQUAL_SCALES)
            elif module.weight.is_meta:
                continue
            value = None if record.weightless else scale.item()
            setattr(module, module.layout.input_scale, leaders.setdefault(value, scale))


def quantize_layer(model: Any, layer: Layer, record: Record) -> None:
    """A scale for each output channel, in the model's dtype, which is how compressed-tensors loads it."""
    module = layer.module
    if layer.stored is not None and layer.stored.dtype not in PLAIN_DTYPES:
        return
    if declined := layer.unsupported or _better_unquantized(model, module) or layer.needs_plain_weight:
        record.enter("fp8", layer.name, declined)
        return
    if (quantized := quantize_per_channel(module.weight, row_maxima(module, module.weight.detach()))) is None:
        record.enter("fp8", layer.name, NOT_FINITE)
        return
    with all_or_nothing(module):
        module.weight, module.weight_scale = (nn.Parameter(t, requires_grad=False) for t in quantized)
        Fp8Linear.take_over(
            module, Fp8Layout(), native_type(target_for(record.config.target, module.weight.device))
        )
        record.enter("fp8", layer.name)


def expand_if_read(layer: Layer, dtype: torch.dtype, record: Record) -> None:
    """For a checkpoint's layer whose quantized values the model would take for its weight."""
    if isinstance(layer.module, Fp8Linear) and layer.needs_plain_weight is READ_OUTSIDE:
        with all_or_nothing(layer.module):
            layer.module.give_back(dtype)
            record.enter("fp8", layer.name, READ_OUTSIDE)


def _better_unquantized(model: Any, module: nn.Linear) -> Reason | None:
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
