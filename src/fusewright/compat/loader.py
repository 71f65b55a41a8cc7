"""Transformers' weight loader: its names for a checkpoint's keys, and a converter of our own."""

import contextlib
import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from fusewright.compat.private import private
from fusewright.compat.transformers import get_model_conversion_mapping
from fusewright.errors import ModelError

Concatenate: Any = private("core_model_loading:Concatenate")
WeightConverter: Any = private("core_model_loading:WeightConverter")
WeightRenaming: Any = private("core_model_loading:WeightRenaming")
rename_source_key: Any = private("core_model_loading:rename_source_key")
load_state_dict: Any = private("modeling_utils:load_state_dict")
_PATTERN = "fusewright"


def headers_of(files: Sequence[str]) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, on the meta device."""
    return {
        key: tensor for file in files for key, tensor in load_state_dict(file, map_location="meta").items()
    }


def _for_files(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "trust_remote_code"}


def optional_file(name: str, file: str, options: dict[str, Any]) -> str | None:
    """Of a folder or of a model on the hub."""
    with contextlib.suppress(OSError, ValueError):  # reading the configuration says why
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **_for_files(options))
    return None


def load_adapter(model: Any, name: str, options: dict[str, Any]) -> None:
    """PEFT gives an adapter the dtype of its base layer's weight, so FP8 weights pass for bytes meanwhile."""
    narrow = [weight for weight in model.parameters() if weight.is_floating_point() and weight.itemsize == 1]
    dtypes = [weight.dtype for weight in narrow]
    try:
        for weight in narrow:
            weight.data = weight.data.view(torch.uint8)
        found = model.load_adapter(name, adapter_kwargs=_for_files(options))
    finally:
        for weight, own in zip(narrow, dtypes, strict=True):
            weight.data = weight.data.view(own)
    if lost := sorted(found.missing_keys) or sorted(found.unexpected_keys):
        raise ModelError(f"it does not fit its base model, first at {lost[0]}")


def expert_layer_names(model: Any) -> set[str]:
    """Those of each expert's layers in a checkpoint, from which Transformers fuses them, such as `w1`.

    A list that it deals out to several modules does not count: it would do so again with each module's.
    """
    mapping = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else ()
    fusing = [own for own in mapping if isinstance(own, WeightConverter) and len(own.target_patterns) == 1]
    patterns = (pattern for own in fusing for pattern in own.source_patterns)
    return {name for pattern in patterns for name in re.findall(r"experts\.\*\.(\w+)\.weight", pattern)}


def restore_dtypes(model: Any, built: dict[str, torch.dtype]) -> None:
    """Under a quantizer, Transformers 5.17 leaves a weight that it has renamed in the checkpoint's dtype."""
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for name, weight in model.named_parameters():
        is_wide = weight.dtype == torch.float32 and any(re.search(pattern, name) for pattern in in_fp32)
        if built.get(name, weight.dtype) != weight.dtype and not is_wide:
            weight.data = weight.data.to(built[name])


def forget_collectors(model: Any) -> None:
    """Saving would try to reverse them."""
    if used := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [own for own in used if not isinstance(own, Collector)]


class Renamer:
    def __init__(self, model: Any) -> None:
        mapping = get_model_conversion_mapping(model)
        self._renamings, self._converters = (
            [own for own in mapping if isinstance(own, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        self._prefix, self._state = model.base_model_prefix, model.state_dict()

    def __call__(self, key: str, converted: bool) -> str:
        converters = self._converters if converted else []
        return str(rename_source_key(key, self._renamings, converters, self._prefix, self._state)[0])

    def unprefixed(self, key: str) -> str:
        """As a converter is given it."""
        return str(rename_source_key(key, self._renamings, [])[0])


class Collector(WeightConverter):
    """Gathers the tensors that `routes` sends to one name, and hands them to `fill` by their stored keys."""

    def __init__(
        self, routes: dict[str, str], fill: Callable[..., dict[str, Tensor]], force_cpu: bool
    ) -> None:
        super().__init__(_PATTERN, _PATTERN, [Concatenate()], force_cpu=force_cpu)  # it wants an operation
        self._routes, self._fill, self._pending = routes, fill, dict[str, Any]()

    def __deepcopy__(self, _: Any) -> "Collector":
        """The loader copies it for every key."""
        other: Any = Collector.__new__(Collector)
        for kind in Collector.__mro__:
            for name in getattr(kind, "__slots__", ()):
                object.__setattr__(other, name, copy.copy(getattr(self, name)))
        vars(other).update(vars(self), _pending={})
        return other

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self._routes[key], _PATTERN) if key in self._routes else (key, None)

    def add_tensor(self, _: str, stored_key: str, __: str, pending: Any) -> None:
        self._pending[stored_key] = pending

    def convert(self, name: str, model: Any, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        pending, self._pending = self._pending, {}
        tensors = {key: own() if callable(own) else own.result() for key, own in pending.items()}
        del pending
        return self._fill(model, name, tensors, loading_info.missing_keys)
