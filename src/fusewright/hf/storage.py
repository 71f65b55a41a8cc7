"""What saving and loading must know of a whole prepared model."""

import functools
import re
import types
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusewright.compat.modules import own_tensors
from fusewright.compat.transformers import (
    checkpoint_names,
    give_own_config,
    loads_as_separate_experts,
    save_experts_plainly,
)
from fusewright.dtypes import FP8_DTYPES, PLAIN_DTYPES
from fusewright.hf.experts.adapters import expert_modules
from fusewright.models.modules import all_or_nothing
from fusewright.quant.expert_state import storage_of
from fusewright.quant.layouts import leave_unquantized
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.quantize import NOT_FINITE

_GUARDED = "_fusewright_guarded"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def guard_storage(model: nn.Module) -> None:
    """Before any weight changes, so that it also holds after an interrupt."""
    if _GUARDED in vars(model):
        return
    with all_or_nothing(model):
        model.register_load_state_dict_pre_hook(_refuse_what_would_spoil)
        if isinstance(model, PreTrainedModel):
            vars(model)["save_pretrained"] = functools.partial(
                _save_pretrained, model, vars(model).get("save_pretrained")
            )
        vars(model)[_GUARDED] = True


def _refuse_what_would_spoil(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """torch loads layer by layer, casts whatever it is given, and complains only at the end."""
    keys: dict[str, list[str]] = {}
    for key, given in state.items():
        if type(given) in (Tensor, nn.Parameter) and key.startswith(prefix):
            path, _, name = key.removeprefix(prefix).rpartition(".")
            keys.setdefault(path, []).append(name)
    for path, module in model.named_modules():
        start = f"{prefix}{path}." if path else prefix
        for name in keys.get(path, ()):
            if why := _misfit(module, name, state[start + name]):
                raise RuntimeError(f"cannot load {start + name}, so nothing was loaded: {why}")


def _misfit(module: nn.Module, name: str, given: Tensor) -> str | None:
    tensors, storage = own_tensors(module), storage_of(module)
    own, is_packed = tensors.get(name), any(tensor.dtype in FP8_DTYPES for tensor in tensors.values())
    if own is None:
        return "the layer has FP8 scales of another kind" if is_packed and "scale" in name else None
    if is_packed and own.shape != given.shape and not own.numel() == given.numel() == 1:
        return f"it has shape {list(given.shape)}, but the layer's has {list(own.shape)}"
    saves_wide = storage is not None and storage.quantized_from is not None
    if given.dtype in FP8_DTYPES:
        fits = own.dtype in FP8_DTYPES and not saves_wide
        return None if fits else "the layer would drop its FP8 scales; load it with from_pretrained"
    if own.dtype not in FP8_DTYPES:
        return None
    if not (saves_wide or isinstance(module, Fp8Linear)):
        return "the layer holds a checkpoint's FP8 weights; load it with from_pretrained"
    return None if given.is_meta or given.isfinite().all() else NOT_FINITE.message


def _save_pretrained(model: PreTrainedModel, replaced: Any, *args: Any, **kwargs: Any) -> Any:
    """`replaced` is a `save_pretrained` that a library had set on the model."""
    if any(isinstance(module, Fp8Linear) for module in model.modules()):
        has_wide_experts = any(_is_saved_wide(found[-1]) for found in expert_modules(model))
        if has_wide_experts and getattr(model, "hf_quantizer", None) is not None:
            save_experts_plainly(model)
        describe(model)
        if _stored_as(model) is None:
            kwargs["save_original_format"] = False
    return (replaced or types.MethodType(type(model).save_pretrained, model))(*args, **kwargs)


def describe(model: nn.Module) -> None:
    """Makes the `quantization_config` say which layers `state_dict()` gives in FP8 now."""
    if not isinstance(model, PreTrainedModel) or not any(isinstance(m, Fp8Linear) for m in model.modules()):
        return
    stored, ignored = getattr(model.config, "quantization_config", None), _unquantized(model)
    if getattr(model, "hf_quantizer", None) is not None:
        leave_unquantized(stored, ignored)
        return
    with all_or_nothing(model):
        if stored is None:
            give_own_config(model)
        model.config.quantization_config = fp8_quantization_config(ignored)


def fp8_quantization_config(ignored: list[str]) -> dict[str, Any]:
    """What `quantize="fp8"` makes, in the words of compressed-tensors."""
    scheme = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignored,
    }


def _matrices(model: PreTrainedModel) -> dict[str, Tensor]:
    """The weight of each linear layer and router, without its values."""
    return {
        f"{path}.weight": torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        for path, module in model.named_modules()
        if (weight := own_tensors(module).get("weight")) is not None
        and weight.dim() == 2
        and not isinstance(module, nn.Embedding)
    }


def _stored_as(model: PreTrainedModel) -> dict[str, Tensor] | None:
    """Those weights in the checkpoint's original format. `None` if that joins or splits any in FP8."""

    def packed(weights: dict[str, Tensor]) -> list[torch.Size]:
        return sorted(weight.shape for weight in weights.values() if weight.dtype in FP8_DTYPES)

    own = _matrices(model)
    try:
        stored = checkpoint_names(model, own)
    except Exception:  # each architecture converts in its own way
        return None
    return stored if packed(stored) == packed(own) else None


def _unquantized(model: PreTrainedModel) -> list[str]:
    """vLLM takes `Linear` to cover routers and experts too, and knows layers by their names in the file."""
    both = _matrices(model) | (_stored_as(model) or {})
    names = [key.removesuffix(".weight") for key, weight in both.items() if weight.dtype in PLAIN_DTYPES]
    wide = [name for _, _, name, module in expert_modules(model) if _is_saved_wide(module)]
    experts = [rf"re:.*\.{re.escape(name)}(\..*)?$" for name in wide]
    return list(dict.fromkeys(names + experts))


def _is_saved_wide(experts: Any) -> bool:
    storage = storage_of(experts)
    if storage is not None and storage.quantized_from is not None:
        return not loads_as_separate_experts(experts)
    return bool(experts.down_proj.dtype in PLAIN_DTYPES)
