"""Chooses which of a model's linear layers are quantized, and quantizes them."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from fusewright.dtypes import PLAIN_DTYPES
from fusewright.hf.experts.adapters import expert_modules
from fusewright.hf.survey import READ_OUTSIDE, Layer
from fusewright.models.modules import all_or_nothing
from fusewright.models.record import Record
from fusewright.models.shards import row_maxima
from fusewright.quant.layouts import Fp8Layout
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_linear import PackedLinear
from fusewright.quant.quantize import NOT_FINITE, quantize_by_group, quantize_per_channel
from fusewright.quant.schemes import FP8_DYNAMIC, Scheme
from fusewright.reporting.site import Code, Reason
from fusewright.target import target_for

_EQUAL_SCALES = Reason(Code.ASSUMED, "layers that read one input have equal static input scales")
_ALIGNMENT = 16  # of both sizes of a weight, for the vendors' FP8 matmuls
_SMALLEST_GROUP = 32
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


def share_input_orders(group: list[Layer]) -> None:
    """Siblings with one activation order then share a launch."""
    leaders: list[Tensor] = []
    for module in (layer.module for layer in group if isinstance(layer.module, PackedLinear)):
        if (order := module.tensors.get("order")) is not None and not order.is_meta:
            leaders.append(order)
            module.input_order = next(
                own for own in leaders if own.device == order.device and torch.equal(own, order)
            )


def scheme_for(quantize: str, model: nn.Module) -> Scheme:
    """int4 takes the largest groups that divide every K which the smallest do."""
    if quantize == "fp8":
        return FP8_DYNAMIC
    sizes = [module.weight.shape[1] for module in model.modules() if type(module) is nn.Linear]
    sizes += [size for *_, module in expert_modules(model) for size in module.down_proj.shape[1:]]
    group = math.gcd(128, *(size for size in sizes if size % _SMALLEST_GROUP == 0))
    return Scheme("pack-quantized", "int4", group)


def quantize_layer(model: Any, layer: Layer, scheme: Scheme, record: Record) -> None:
    """Scales are in the model's dtype, which is how compressed-tensors loads them."""
    module, part = layer.module, scheme.format
    if layer.stored is not None and layer.stored.dtype not in PLAIN_DTYPES:
        return
    if (
        declined := layer.unsupported
        or _better_unquantized(model, module, scheme)
        or layer.needs_plain_weight
    ):
        record.enter(part, layer.name, declined)
        return
    if scheme.format == "int4":
        quantized: Any = quantize_by_group(module.weight, scheme.group)
    else:
        quantized = quantize_per_channel(module.weight, row_maxima(module, module.weight.detach()))
    if quantized is None:
        record.enter(part, layer.name, NOT_FINITE)
        return
    with all_or_nothing(module):
        if scheme.format == "int4":
            PackedLinear.take_over(module, scheme, quantized)
        else:
            module.weight, module.weight_scale = (nn.Parameter(t, requires_grad=False) for t in quantized)
            Fp8Linear.take_over(module, Fp8Layout())
            cast(Fp8Linear, module).use_target(target_for(record.config.target, module.weight.device))
        record.enter(part, layer.name)


def expand_if_read(layer: Layer, dtype: torch.dtype, record: Record) -> int:
    """For a layer whose quantized values the model would take for its weight. Returns the added bytes."""
    module = layer.module
    if not isinstance(module, Fp8Linear | PackedLinear) or layer.needs_plain_weight is not READ_OUTSIDE:
        return 0
    part, before = "fp8" if isinstance(module, Fp8Linear) else module.scheme.format, module.weight.nbytes
    with all_or_nothing(module):
        module.give_back(dtype)
        record.enter(part, layer.name, READ_OUTSIDE)
    return module.weight.nbytes - before


def _better_unquantized(model: Any, module: nn.Linear, scheme: Scheme) -> Reason | None:
    if hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings():
        return Reason(Code.SKIPPED, "the output head keeps its precision")
    config = (
        model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    )
    if any(module.out_features == getattr(config, name, None) for name in _EXPERT_COUNTS):
        return Reason(Code.SKIPPED, "a router keeps its precision")
    if scheme.group and module.weight.shape[1] % scheme.group:
        return Reason(Code.UNSUPPORTED, f"its K is not a multiple of {scheme.group}")
    if module.in_features % _ALIGNMENT or module.out_features % _ALIGNMENT:
        return Reason(Code.UNSUPPORTED, f"the sizes of its weight are not multiples of {_ALIGNMENT}")
    return None
