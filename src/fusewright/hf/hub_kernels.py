"""The kernels that Transformers fetches from the hub, and puts in place of some layers' own code."""

from collections.abc import Collection, Iterator
from typing import Any

from fusewright.compat.modules import drop_library_forward


def _replaced_layers(model: Any) -> Iterator[Any]:
    for module in model.modules():
        for layer in (module, *getattr(module, "_kernel_funcs", {}).values()):
            own, running = type(layer).forward, getattr(layer, "_old_forward", layer.forward)
            if hasattr(layer, "kernel_layer_name") and getattr(running, "__func__", own) is not own:
                yield layer


def restore_own_code(model: Any, kinds: Collection[str]) -> list[str]:
    """For the layers of these kinds, unless a `kernel_config` chose them. Returns the kinds that stay."""
    if not getattr(model, "use_kernels", False):
        return []
    if getattr(model, "kernel_config", None) is None:
        for layer in _replaced_layers(model):
            if layer.kernel_layer_name in kinds:
                drop_library_forward(layer)
    kept = sorted({layer.kernel_layer_name for layer in _replaced_layers(model)})
    model._use_kernels = bool(kept)  # or `train()` and `eval()` would bring them back
    return kept
