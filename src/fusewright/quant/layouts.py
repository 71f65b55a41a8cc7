"""FP8 layers as torchao, compressed-tensors and Transformers' block-scaled checkpoints leave them."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import with_own_storage
from fusewright.compat.fake import lacks_values
from fusewright.dtypes import is_fp8
from fusewright.errors import ModelError
from fusewright.quant.schemes import Scheme, compressed_scheme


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
    weight_only: bool = False
    wide_inputs: bool = False  # as for a `Scheme`

    @property
    def blocks(self) -> bool:
        return self.scheme == "group"


def fp8_layout(scheme: Scheme) -> Fp8Layout:
    inputs: Any = "group" if scheme.group else scheme.inputs or "token"
    return Fp8Layout(inputs, weight_only=not scheme.inputs, wide_inputs=scheme.wide_inputs)


def growth(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB more"


def checkpoint_layout(module: nn.Module) -> Fp8Layout | Scheme | str | None:
    """The layout of a layer that a quantized checkpoint made, or why it cannot be taken over."""
    scheme: Any = getattr(module, "quantization_scheme", None)
    weight: Any = getattr(module, "weight", None)
    in_fp8 = isinstance(module, nn.Linear) and weight is not None and weight.dtype == torch.float8_e4m3fn
    if scheme is not None and hasattr(scheme, "input_activations"):
        if scheme.weights is None and weight is None:  # attention, with the scales of a `kv_cache_scheme`
            return None
        return _compressed_tensors_layout(module, in_fp8)
    if not in_fp8:
        return None
    if hasattr(module, "weight_scale_inv"):
        return _fine_grained_layout(module)
    return Fp8Layout() if hasattr(module, "weight_scale") else "it has FP8 weights but no scale"


def _compressed_tensors_layout(module: Any, in_fp8: bool) -> Fp8Layout | Scheme | str:
    if not isinstance(module, nn.Linear) or module.quantization_scheme.weights is None:  # type: ignore[union-attr]
        return "it is not a linear layer with quantized weights"
    group, is_packed = module.quantization_scheme.model_dump(mode="json"), hasattr(module, "weight_packed")  # type: ignore[union-attr,operator]
    try:
        scheme = compressed_scheme(group, "pack-quantized" if is_packed else "int-quantized")
    except ModelError as error:
        return str(error)
    if scheme.format == "fp8" and (in_fp8 or getattr(module, "quantization_status", None) == "decompressed"):
        return fp8_layout(scheme)
    if is_packed or module.weight.dtype == torch.int8:
        return scheme
    return "its library holds its weight dequantized; load it with fusewright.from_pretrained"


def _fine_grained_layout(module: Any) -> Fp8Layout | str:
    static = module.activation_scheme == "static"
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
    if isinstance(settings, dict):  # as the checkpoint has them
        key = "ignore" if settings["quant_method"] == "compressed-tensors" else "modules_to_not_convert"
        settings[key] = list(dict.fromkeys([*(settings.get(key) or ()), *names]))
    elif (inner := getattr(settings, "quantization_config", None)) is not None:  # compressed-tensors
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
