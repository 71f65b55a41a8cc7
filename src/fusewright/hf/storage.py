"""What saving and loading must know of a whole prepared model."""

import contextlib
import functools
import json
import re
import types
import warnings
from collections.abc import Iterator
from dataclasses import replace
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
    saves_only_adapters,
)
from fusewright.dtypes import FP8_DTYPES, PLAIN_DTYPES
from fusewright.errors import FusionWarning, ModelError
from fusewright.hf.experts.adapters import expert_modules, stored_layer_names
from fusewright.models.modules import all_or_nothing
from fusewright.models.shards import is_sharded
from fusewright.quant.expert_state import set_storage, storage_of
from fusewright.quant.layouts import growth, leave_unquantized
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_experts import packing_of
from fusewright.quant.packed_linear import PackedLinear
from fusewright.quant.quantize import NOT_FINITE
from fusewright.quant.saving import rename_as_stored
from fusewright.quant.schemes import FP8_DYNAMIC, Description, Scheme, compressed_tensors_config
from fusewright.quant.stored import LAYOUTS

_GUARDED = "_fusewright_guarded"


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
    if isinstance(module, PackedLinear) or packing_of(module):
        kinds = [
            (t.shape, t.dtype in PLAIN_DTYPES, t.is_floating_point() or t.dtype)
            for t in (own, given)
            if t is not None
        ]
        fits = len(kinds) == 2 and kinds[0] == kinds[1]
        return (
            None if fits else "the layer holds a weight that is quantized in another way; use from_pretrained"
        )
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
    save = replaced or types.MethodType(type(model).save_pretrained, model)
    if not any(map(_is_quantized, model.modules())) or saves_only_adapters(model):
        return save(*args, **kwargs)
    given, is_own = kwargs.get("state_dict"), getattr(model, "hf_quantizer", None) is None
    with _experts_as_layers(model) if is_own and given is None else contextlib.nullcontext():
        wide = [module for *_, module in expert_modules(model) if _is_saved_wide(module)]
        if wide and not is_own:
            save_experts_plainly(model)
        if size := sum(p.numel() for own in wide for p in own.parameters() if p.dtype in FP8_DTYPES):
            message = f"Transformers could not load these experts in FP8; saving in 16 bits ({growth(size)})"
            warnings.warn(message, FusionWarning, stacklevel=2)
        describe(model)
        if _stored_as(model) is None:
            kwargs["save_original_format"] = False
        if given is not None:
            kwargs["state_dict"] = dict(given)
            rename_as_stored(model, kwargs["state_dict"])
        with model.register_state_dict_post_hook(functools.partial(rename_as_stored)):
            return save(*args, **kwargs)


@contextlib.contextmanager
def _experts_as_layers(model: PreTrainedModel) -> Iterator[None]:
    """Inside, `state_dict()` gives the experts that were quantized here as layers in FP8."""
    found = [(module, storage_of(module)) for *_, module in expert_modules(model) if not is_sharded(module)]
    before = {module: storage for module, storage in found if storage and storage.quantized_from}
    try:
        for module, storage in before.items():
            set_storage(module, replace(storage, layer_names=stored_layer_names(model, module)))
        yield
    finally:
        for module, storage in before.items():
            set_storage(module, storage)
        describe(model)


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, Fp8Linear | PackedLinear) or packing_of(module) is not None


def own_scheme(model: nn.Module) -> Scheme | None:
    """Of a model that `quantize=` has changed."""
    for module in filter(_is_quantized, model.modules()):
        return FP8_DYNAMIC if isinstance(module, Fp8Linear) else (packing_of(module) or module).scheme  # type: ignore[return-value]
    return None


def stored_description(model: Any) -> Description | None:
    """Of a model that Transformers has loaded, if we can read it."""
    settings: Any = getattr(model.config, "quantization_config", None)
    if getattr(settings, "quant_method", None) == "compressed-tensors":
        settings = json.loads(json.dumps(settings.to_dict()))
    with contextlib.suppress(ModelError, KeyError):
        return Description.of(settings) if isinstance(settings, dict) else None
    return None


def describe(model: nn.Module) -> None:
    """Makes the `quantization_config` say which layers `state_dict()` gives quantized now."""
    if not isinstance(model, PreTrainedModel) or (scheme := own_scheme(model)) is None:
        return
    stored, ignored = getattr(model.config, "quantization_config", None), _unquantized(model)
    if getattr(model, "hf_quantizer", None) is not None:
        description = stored_description(model) if isinstance(stored, dict) else None
        leave_unquantized(stored, [name for name in ignored if not description or description.scheme(name)])
        return
    with all_or_nothing(model):
        if stored is None:
            give_own_config(model)
        model.config.quantization_config = compressed_tensors_config(scheme, ignored)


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
    """Those weights in the checkpoint's original format. `None` unless it only renames quantized layers."""
    layers = dict(_quantized_layers(model))
    tensors = {name + suffix: tensor for name, own in layers.items() for suffix, tensor in own.items()}
    try:
        stored, matrices = (checkpoint_names(model, own) for own in (tensors, _matrices(model)))
    except Exception:  # each architecture converts in its own way
        return None
    keys = {id(tensor): key for key, tensor in stored.items()}
    for own in layers.values():
        name = keys.get(id(own[".weight"]), "").removesuffix(".weight")
        if any(name + suffix not in stored for suffix in own):
            return None
    return matrices


def _quantized_layers(model: PreTrainedModel) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each one's name, and stand-ins for its weight and for what is written for it, by suffix."""

    def packed(scheme: Scheme) -> dict[str, Tensor]:
        suffixes = LAYOUTS[scheme.layout].suffixes
        names = (".weight", suffixes["weight"], suffixes["scale"])
        return {suffix: torch.empty(0, device="meta") for suffix in names}

    for path, module in model.named_modules():
        if isinstance(module, Fp8Linear):
            own = own_tensors(module) | {"weight": module.weight}
            yield path, {f".{name}": torch.empty(t.shape, device="meta") for name, t in own.items()}
        elif isinstance(module, PackedLinear):
            yield path, packed(module.scheme)
        elif (packing := packing_of(module)) and packing.layer_names is None:
            yield from ((f"{path}.{name}", packed(scheme)) for name, scheme in packing.schemes.items())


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
        return not (storage.layer_names or loads_as_separate_experts(experts))
    return bool(experts.down_proj.dtype in PLAIN_DTYPES)
