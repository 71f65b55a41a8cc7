"""The kernels that Transformers fetches from the hub, and puts in place of some layers' own code."""

from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any


def _slot(layer: Any) -> str:
    """An Accelerate hook holds `forward`, and calls the other."""
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"


def _replaced_layers(model: Any) -> Iterator[Any]:
    for module in model.modules():
        for layer in (module, *getattr(module, "_kernel_funcs", {}).values()):
            running = getattr(vars(layer).get(_slot(layer)), "__func__", type(layer).forward)
            if hasattr(layer, "kernel_layer_name") and running is not type(layer).forward:
                yield layer


def restore_own_code(model: Any, kinds: Collection[str]) -> list[str]:
    """For the layers of these kinds, unless a `kernel_config` chose them. Returns the kinds that stay."""
    if not getattr(model, "use_kernels", False):
        return []
    for layer in _replaced_layers(model) if getattr(model, "kernel_config", None) is None else ():
        if layer.kernel_layer_name in kinds:
            setattr(layer, _slot(layer), MethodType(type(layer).forward, layer))
    kept = sorted({layer.kernel_layer_name for layer in _replaced_layers(model)})
    model._use_kernels = bool(kept)  # or `train()` and `eval()` would bring them back
    return kept
