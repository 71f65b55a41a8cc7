"""FP8 layers as torchao, compressed-tensors and Transformers' block-scaled checkpoints leave them."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import with_own_storage
from fusewright.compat.fake import lacks_values
from fusewright.dtypes import PLAIN_DTYPES, is_fp8


def torchao_qdata(weight: Tensor) -> Tensor | None:
    """The FP8 values inside torchao's `Float8Tensor`."""
    qdata = getattr(weight, "qdata", None)
    return qdata if type(qdata) is Tensor and is_fp8(qdata.dtype) else None


def torchao_unsupported_reason(weight: Any) -> str | None:
    """Why this `Float8Tensor` does not reach the graph as a scaled GEMM."""
    if weight.act_quant_kwargs is None:
        return "torchao quantized only the weight, and multiplies in 16 bits; use a dynamic-activation config"
    if weight.scale.numel() not in (1, weight.shape[0]):
        return "torchao multiplies block-scaled weights with a kernel of its own; use PerRow or PerTensor"
    return None


@dataclass(frozen=True)
class Fp8Layout:
    """How a layer stores its FP8 scales, and how its input is quantized."""

    scheme: Literal["static", "token", "group"] = "token"
    weight_scale: str = "weight_scale"
    input_scale: str = "input_scale"

    @property
    def blocks(self) -> bool:
        return self.scheme == "group"


def checkpoint_layout(module: nn.Module) -> Fp8Layout | str | None:
    """The layout of a layer that a quantized checkpoint made, or why it cannot be taken over."""
    scheme: Any = getattr(module, "quantization_scheme", None)
    weight: Any = getattr(module, "weight", None)
    in_fp8 = isinstance(module, nn.Linear) and weight is not None and weight.dtype == torch.float8_e4m3fn
    if scheme is not None and hasattr(scheme, "input_activations"):
        if scheme.weights is None and weight is None:  # attention, with the scales of a `kv_cache_scheme`
            return None
        if not (in_fp8 or _was_expanded(module)):
            return "it is not a linear layer with float8_e4m3fn weights"
        return _compressed_tensors_layout(scheme)
    if not in_fp8:
        return None
    if hasattr(module, "weight_scale_inv"):
        return _fine_grained_layout(module)
    return Fp8Layout() if hasattr(module, "weight_scale") else "it has FP8 weights but no scale"


def _was_expanded(module: Any) -> bool:
    weights = module.quantization_scheme.weights
    in_fp8 = (
        isinstance(module, nn.Linear)
        and weights is not None
        and (weights.type, weights.num_bits) == ("float", 8)
    )
    return in_fp8 and getattr(module, "quantization_status", None) == "decompressed"


def _compressed_tensors_layout(scheme: Any) -> Fp8Layout | str:
    weights, inputs = scheme.weights, scheme.input_activations
    if (
        inputs is None
        or scheme.output_activations is not None
        or (inputs.type, inputs.num_bits) != ("float", 8)
    ):
        return "it does not quantize just its weights and inputs to FP8"
    if not (weights.symmetric and inputs.symmetric):
        return "it has zero points"
    if weights.strategy == "block":
        matches = list(weights.block_structure) == [128, 128] and inputs.group_size == 128 and inputs.dynamic
        return Fp8Layout("group") if matches else "its blocks are not 128 x 128 with dynamic groups of 128"
    if weights.strategy not in ("tensor", "channel") or inputs.strategy not in ("tensor", "token"):
        return f"it scales weights by {weights.strategy} and inputs by {inputs.strategy}"
    return Fp8Layout("token" if inputs.dynamic else "static")


def _fine_grained_layout(module: Any) -> Fp8Layout | str:
    static = module.activation_scheme == "static"
    if module.weight_scale_inv.dtype not in PLAIN_DTYPES:
        return "its scales are stored as exponents"
    if module.block_size is None:
        return Fp8Layout("static" if static else "token", "weight_scale_inv", "activation_scale")
    if static or list(module.block_size) != [128, 128] or module.in_features % 128:
        return "its blocks are not 128 x 128 with dynamic groups of 128"
    return Fp8Layout("group", "weight_scale_inv")


def expands_on_first_call(model: nn.Module) -> bool:
    return hasattr(model, "ct_decompress_hook")


def drop_idle_offloading(model: nn.Module) -> None:
    """As it expands a model, compressed-tensors wraps each layer for offloading, if only to where it is."""
    for module in model.modules():
        cache: Any = module._parameters
        if hasattr(cache, "offloaded_values") and torch.device(cache.onload_device) == cache.offload_device:
            module._parameters, module._buffers = cache.offloaded_values, module._buffers.offloaded_values  # type: ignore[attr-defined]
            for name in ("forward", "_original_forward_func"):
                vars(module).pop(name, None)


def keep_compressed(model: Any) -> None:
    """compressed-tensors would otherwise turn the weights into bf16 at the first forward."""
    if expands_on_first_call(model):
        model.ct_decompress_hook.remove()
        del model.ct_decompress_hook


def leave_unquantized(settings: Any, names: list[str]) -> None:
    """Adds layers, or `re:` patterns, to those that a checkpoint's settings say are not quantized."""
    if (inner := getattr(settings, "quantization_config", None)) is not None:  # compressed-tensors
        inner.ignore = list(dict.fromkeys([*(inner.ignore or ()), *names]))
    elif hasattr(settings, "modules_to_not_convert"):
        plain = [name for name in names if not name.startswith("re:")]
        settings.modules_to_not_convert = list(
            dict.fromkeys([*(settings.modules_to_not_convert or ()), *plain])
        )


def unshare_storage(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """Savers take tensors with one storage for tied, and keep only one. No value is copied."""
    for key in itertools.takewhile(lambda key: key.startswith(prefix), list(reversed(state))):
        if type(state[key]) is torch.Tensor and not lacks_values(state[key]):
            state[key] = with_own_storage(state[key])
        elif not isinstance(state[key], nn.Parameter) and (qdata := torchao_qdata(state[key])) is not None:
            state[key].qdata = with_own_storage(qdata)
