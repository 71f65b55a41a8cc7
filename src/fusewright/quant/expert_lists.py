"""FP8 experts that Transformers loads as a list of gated MLPs, where it would otherwise fuse them."""

from typing import Any

import torch
from torch import Tensor, nn

from fusewright.quant.layouts import Fp8Layout, unshare_storage
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_experts import LAYER_NAMES, PROJECTIONS

LAYERS = {
    name: [LAYER_NAMES[kind][0] for kind in PROJECTIONS[name]] for name in ("gate_up_proj", "down_proj")
}


def can_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList) or len(module) == 0 or hasattr(module, "down_proj"):
        return False
    for names in LAYERS.values():
        layers: list[Any] = [getattr(expert, name, None) for expert in module for name in names]
        if not all(isinstance(layer, Fp8Linear) and layer.layout == Fp8Layout() for layer in layers):
            return False
        rows, size_k = layers[0].weight.shape
        if {(m.weight.shape, m.weight_scale.shape, m.bias is None) for m in layers} != {
            ((rows, size_k), (rows, 1), True)
        }:
            return False
    return True


def stack(module: Any) -> None:
    """Adds the fused weights as buffers. Each layer keeps its parameters, now as slices of those."""
    share(module)
    module.register_state_dict_post_hook(unshare_storage)
    module.register_load_state_dict_post_hook(share)  # moving the model to a device parts the two


def share(module: Any, _: Any = None) -> None:
    for fused, names in LAYERS.items():
        for buffer, parameter in ((fused, "weight"), (f"{fused}_channel_scale", "weight_scale")):
            chunks = [getattr(getattr(expert, name), parameter) for expert in module for name in names]
            block = torch.stack([chunk.detach() for chunk in chunks])
            for chunk, own in zip(chunks, block, strict=True):
                chunk.data = own
            module.register_buffer(buffer, block.view(len(module), -1, block.shape[2]), persistent=False)


def as_layers(
    fused: str, qdata: Tensor, scales: Tensor, names: dict[str, str] | None = None
) -> dict[str, Tensor]:
    """Views of fused `[experts, rows, ...]` tensors, named as the list's layers, or by `names`."""
    layers = [names[kind] if names else LAYER_NAMES[kind][0] for kind in PROJECTIONS[fused]]
    return {
        f"{index}.{name}.{parameter}": chunk
        for parameter, tensor in (("weight", qdata), ("weight_scale", scales))
        for index, expert in enumerate(tensor)
        for name, chunk in zip(layers, expert.chunk(len(layers)), strict=True)
    }
