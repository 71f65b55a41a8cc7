"""Has each MLA layer leave the expansion of its latent to our attention."""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from fusewright.compat.modules import has_hooks
from fusewright.compat.transformers import implementation_of
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_linear import PackedLinear
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import attention
from fusewright.runtime.latent import DEFERS, EXPAND, PROJECTION, expanded


def latent_layers(model: nn.Module) -> dict[str, Any]:
    return {
        path: own
        for path, own in model.named_modules()
        if hasattr(type(own), EXPAND) and hasattr(own, PROJECTION)
    }


def unsupported_reason(module: Any) -> Reason | None:
    layer = getattr(module, PROJECTION)
    is_plain = type(layer) in (nn.Linear, Fp8Linear, PackedLinear) and type(layer.weight) is nn.Parameter
    if is_plain and layer.bias is None and not has_hooks(layer):
        return None
    return Reason(
        Code.SKIPPED, "its up-projection has a bias, an adapter, a hook or another library's weight"
    )


def keep_inputs_wide(module: Any) -> None:
    """Once absorbed, the up-projection has no input to quantize. Prefill then computes the same."""
    if isinstance(layer := getattr(module, PROJECTION), Fp8Linear):
        layer.use_weight_only()


def absorb(model: nn.Module, paths: Collection[str]) -> None:
    for path, module in latent_layers(model).items():
        if path in paths:
            vars(module).update({EXPAND: functools.partial(_deferred, module), DEFERS: True})


def expand(model: nn.Module) -> None:
    for module in latent_layers(model).values():
        if vars(module).pop(DEFERS, False):
            del vars(module)[EXPAND]


def _deferred(module: Any, latent: Tensor, k_rope: Tensor) -> Any:
    is_ours = implementation_of(module.config) == attention.NAME
    return (latent, k_rope) if is_ours else expanded(module, latent, k_rope)
