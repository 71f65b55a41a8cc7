"""The weight step: quantization, merged projections, experts and the attention hook."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from fusewright.config import Config, ConfigLike, as_config
from fusewright.dtypes import PLAIN_DTYPES
from fusewright.errors import first_line, unknown_name
from fusewright.hf import latent
from fusewright.hf import quantize as quantizing
from fusewright.hf.batching import StartBatching
from fusewright.hf.experts.adapters import adapt_experts, expert_modules, is_adapted
from fusewright.hf.experts.tune import tune_experts
from fusewright.hf.hub_kernels import restore_own_code
from fusewright.hf.merge import merge_group
from fusewright.hf.quantizer import PackedQuantizer
from fusewright.hf.storage import describe, guard_storage, own_scheme, stored_description
from fusewright.hf.survey import Layer, activation_dtype, linear_layers, survey
from fusewright.hf.swaps import swap_attention, swap_recurrent
from fusewright.models.probe import can_generate, generate_options, probe_tokens
from fusewright.models.record import Record, open_record
from fusewright.models.shards import on_shards
from fusewright.ops.weight import FORMATS
from fusewright.providers.resolve import providers_for
from fusewright.quant.checkpoint import adopt_checkpoint
from fusewright.quant.layouts import expands_on_first_call, growth
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_linear import PackedLinear
from fusewright.quant.schemes import Scheme
from fusewright.reporting.report import require_fused
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target, detect_target, named_target

Model = TypeVar("Model", bound=nn.Module)
# By the switch that needs to see their arithmetic.
_HUB_KERNELS = {
    "fuse_norm": ("RMSNorm",),
    "fuse_act": ("SiLU", "GeLU", "GeluTanh", "NewGELU", "FastGELU"),
    "fuse_rope": ("rotary_pos_emb",),
}


def prepare(
    model: Model,
    config: ConfigLike = None,
    quantize: str | None = None,
    *,
    example_inputs: Sequence[Any] | None = None,
) -> Model:
    """Change the weights' layout in place, and with `quantize="fp8"` or `"int4"` their precision. Idempotent.

    The model runs on a few tokens, or on `example_inputs`, to show how it uses its layers.
    Each layer is changed whole or not at all, so the model still works if this is interrupted.
    """
    settings, inner = as_config(config), unwrapped(model)
    check_quantize(quantize)
    record, target = open_record(inner, settings), target_of(inner, settings)
    record.example_inputs = record.example_inputs if example_inputs is None else example_inputs
    _uncover_sites(inner, record)
    latent.expand(inner)  # or the survey would see a weight read outside its layer
    changes = (
        settings.level > 0 or quantize or isinstance(getattr(inner, "hf_quantizer", None), PackedQuantizer)
    )
    shards = on_shards(inner, is_adapted) if changes else contextlib.nullcontext()
    # New data must be of its parameter's kind, whichever mode the caller is in now.
    loaded_for_inference = any(weight.is_inference() for weight in inner.parameters())
    with torch.inference_mode(loaded_for_inference), torch.no_grad(), shards:
        if changes:
            guard_storage(inner)
            adopt_checkpoint(inner, target, record)
            _warn_of_expanded_experts(inner, record)
        scheme = _scheme(inner, quantize, record) if quantize else None
        adapt_experts(inner, target, record, scheme)
        scheme = None if _was_loaded_quantized(inner) else scheme
        quantized = bool(scheme) or any(isinstance(m, Fp8Linear | PackedLinear) for m in inner.modules())
        if quantized or settings.enabled("merge_projections"):
            _prepare_layers(inner, _groups(inner, quantized, record), scheme, record)
    if target.fp8_dtype is None and any(
        site.parts == ("fp8",) and not site.reason for site in record.sites.values()
    ):
        record.note(Reason(Code.UNSUPPORTED, f"{target.name} has no FP8 GEMM, so FP8 is weight-only"))
    wanted = settings.enabled("fuse_attention") and providers_for(settings.providers, target)
    if isinstance(inner, PreTrainedModel):
        if wanted:
            swap_attention(inner, record)
        swap_recurrent(inner, record)
        if hasattr(inner, "init_continuous_batching"):
            vars(inner)["init_continuous_batching"] = StartBatching(inner)
    require_fused(list(record.sites.values()), settings.require)
    if settings.level == 3:
        list(tune_experts(inner))
    return model


def check_quantize(quantize: str | None) -> None:
    if quantize not in (None, "fp8", "int4"):
        raise unknown_name("quantize", quantize, ["fp8", "int4"])


def unwrapped(model: Any) -> nn.Module:
    """The model that does the work, which for a PEFT model lies inside it."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, not {type(model).__name__}; for a function use torch.compile"
        )
    inner: nn.Module = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    return inner


def target_of(model: nn.Module, config: Config) -> Target:
    if config.target:
        return named_target(config.target)
    targets = [detect_target(device) for device in {weight.device for weight in model.parameters()}]
    return max(targets, key=lambda target: target.is_gpu, default=named_target("cpu"))


def _uncover_sites(model: nn.Module, record: Record) -> None:
    needed = [
        kind for switch, kinds in _HUB_KERNELS.items() if record.config.enabled(switch) for kind in kinds
    ]
    if kept := restore_own_code(model, needed):
        message = f"nothing is fused in the layers that keep their kernels from the hub: {', '.join(kept)}"
        record.note(Reason(Code.SKIPPED, message))


def _was_loaded_quantized(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def _scheme(model: Any, quantize: str, record: Record) -> Scheme | None:
    """Of a quantized checkpoint, only 16-bit experts can still be quantized, and only to FP8."""
    if _was_loaded_quantized(model):
        may = quantize == "fp8" and any(
            found[-1].down_proj.dtype in PLAIN_DTYPES for found in expert_modules(model)
        )
        scheme = quantizing.scheme_for(quantize, model) if may else None
    else:
        scheme = own_scheme(model) or quantizing.scheme_for(quantize, model)
    if scheme and scheme.format == quantize:
        return scheme
    message = (
        f"quantize={quantize!r} has no effect: the {'model' if scheme else 'checkpoint'} is quantized already"
    )
    record.note(Reason(Code.UNSUPPORTED, message), warn=True)
    return None


def _warn_of_expanded_experts(model: Any, record: Record) -> None:
    if isinstance(getattr(model, "hf_quantizer", None), PackedQuantizer | None) or record.weightless:
        return
    description, size = stored_description(model), 0
    for path, *_, module in expert_modules(model) if description else ():
        scheme = description and description.scheme(f"{path}.0.down_proj")
        if scheme and module.down_proj.dtype in PLAIN_DTYPES:
            size += sum(
                p.nbytes - p.numel() // FORMATS[scheme.format].packing
                for p in module.parameters()
                if p.dim() == 3
            )
    if size:
        message = (
            f"Transformers dequantized the experts ({growth(size)}); load with fusewright.from_pretrained"
        )
        record.note(Reason(Code.SLOW_PATH, message), warn=True)


def _survey_runs(model: nn.Module, decodes: bool, inputs: Sequence[Any] | None) -> list[Callable[[Any], Any]]:
    """With `decodes` a decode step is preferred, since it may use a layer in another way."""
    if inputs is not None:
        return [lambda clone: clone(*inputs)]
    if (tokens := probe_tokens(model)) is None:
        return []
    options = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **generate_options(2)}
    runs: list[Callable[[Any], Any]] = [lambda clone: clone(tokens)]
    runs += [lambda clone: clone.generate(**options)] if can_generate(model) else []
    return runs[::-1] if decodes else runs


def _groups(model: nn.Module, quantized: bool, record: Record) -> list[list[Layer]]:
    layers = linear_layers(model, weightless=record.weightless)
    runs = _survey_runs(model, quantized, record.example_inputs)
    if not runs and all(
        type(module) is nn.Sequential for module in model.modules() if list(module.children())
    ):
        return [[replace(layer, needs_plain_weight=None)] for layer in layers.values()]  # it only calls them
    unsupported = "no input is known for it; give example_inputs"
    if expands_on_first_call(model):
        unsupported = "running it would expand its weights"
    elif runs:
        try:
            return survey(model, layers, runs)
        except Exception as error:  # any model may refuse the made-up input
            unsupported = f"a probe raised {first_line(error)!r}; give example_inputs"
    if layers:
        message = f"the model's linear layers are neither merged nor quantized: {unsupported}"
        record.note(Reason(Code.SKIPPED, message), warn=quantized and not _was_loaded_quantized(model))
    return [[layer] for layer in layers.values()]


def _prepare_layers(
    model: nn.Module, groups: list[list[Layer]], scheme: Scheme | None, record: Record
) -> None:
    dtype, grown = activation_dtype(model), 0
    for group in groups:
        for layer in group:
            grown += quantizing.expand_if_read(layer, dtype, record)
            if scheme:
                quantizing.quantize_layer(model, layer, scheme, record)
        quantizing.share_input_scales(group, record)
        quantizing.share_input_orders(group)
        if record.config.enabled("merge_projections"):
            merge_group(group, record)
    if grown:
        message = f"weights that the model reads outside their layers were dequantized ({growth(grown)})"
        record.note(Reason(Code.SKIPPED, message), warn=True)
    if scheme:
        describe(model)
