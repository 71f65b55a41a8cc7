"""`state_dict()` and `load_state_dict` of experts whose weights are held in another form than they are saved.

What is saved does not depend on the GPU: it is unshuffled, and its FP8 is e4m3fn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import with_own_storage
from fusewright.compat.transformers import loads_as_separate_experts
from fusewright.ops.shuffle import shuffled, unshuffled
from fusewright.ops.weight import QuantWeight
from fusewright.quant.expert_lists import LAYERS, as_layers
from fusewright.quant.fp8 import FNUZ, FP8, from_checkpoint, scale_factor, to_checkpoint
from fusewright.quant.packed_experts import PROJECTIONS, projections_of
from fusewright.quant.quantize import NOT_FINITE, quantize_per_channel

SCALES = tuple(
    f"{name}_{scale}"
    for name in PROJECTIONS
    for scale in ("channel_scale", "scale", "scale_inv", "activation_scale")
)
_ATTRIBUTE = "_fusewright_storage"


@dataclass(frozen=True)
class Storage:
    transposed: bool
    quantized_from: torch.dtype | None = None
    shuffle_step: int = 0
    layer_names: dict[str, str] | None = None  # only while a checkpoint with such layers is written

    def by_rows(self, weight: Tensor) -> Tensor:
        """To or from `[experts, rows, size_k]`."""
        return weight.mT if self.transposed else weight

    def quantized(self, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """The quantized values, and a scale for each output channel."""
        found = quantize_per_channel(self.by_rows(weight))
        return found and (self.by_rows(found[0]), found[1].float())


def reordered(
    weight: Tensor,
    reorder: Callable[[Tensor, int], Tensor],
    step: int,
    transposed: bool = False,
    device: str | None = None,
) -> Tensor:
    """A shuffled or unshuffled copy, made expert by expert."""
    rows = weight.detach().mT if transposed else weight.detach()
    copy = rows.new_empty(rows.shape, device=device or rows.device)
    for own, source in zip(copy, rows, strict=True) if rows.dim() == 3 else [(copy, rows)]:
        own.copy_(reorder(source, step))
    return copy.mT if transposed else copy


def storage_of(module: Any) -> Storage | None:
    storage: Storage | None = getattr(module, _ATTRIBUTE, None)
    return storage


def open_storage(module: Any, transposed: bool) -> Storage:
    if storage_of(module) is None:
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    storage: Storage = vars(module).setdefault(_ATTRIBUTE, Storage(transposed))
    return storage


def set_storage(module: Any, storage: Storage) -> None:
    vars(module)[_ATTRIBUTE] = storage


def weight_names(module: Any) -> list[str]:
    if not isinstance(module, nn.ModuleList):
        return projections_of(module)
    return [f"{i}.{name}.weight" for i in range(len(module)) for names in LAYERS.values() for name in names]


def _fnuz_keys(module: Any, prefix: str) -> tuple[list[str], list[str]]:
    """A list's layers see to their own."""
    if module.down_proj.dtype != FNUZ or isinstance(module, nn.ModuleList):
        return [], []
    return [prefix + name for name in projections_of(module)], [prefix + name for name in SCALES]


def _save(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Copies go to the host, since the GPU may have no room for all experts twice.

    Experts that were quantized here are given as Transformers will load them again: as a list's FP8 layers,
    or else in 16 bits, since it knows no names for the scales of fused experts.
    """
    storage: Storage = vars(module)[_ATTRIBUTE]
    for name in weight_names(module) if storage.shuffle_step else ():
        state[prefix + name] = reordered(
            state[prefix + name], unshuffled, storage.shuffle_step, storage.transposed, "cpu"
        )
    to_checkpoint(state, *_fnuz_keys(module, prefix))
    if (dtype := storage.quantized_from) is None:
        return
    for name in projections_of(module):
        qdata = storage.by_rows(state.pop(prefix + name).detach())
        scales = getattr(module, f"{name}_channel_scale").to(qdata.device) / scale_factor(
            module.down_proj.dtype
        )
        if storage.layer_names or loads_as_separate_experts(module):
            layers = as_layers(name, qdata, scales.to(dtype), storage.layer_names)
            state.update({prefix + key: with_own_storage(chunk) for key, chunk in layers.items()})
            continue
        state[prefix + name] = weight = torch.empty(getattr(module, name).shape, dtype=dtype, device="cpu")
        for index, expert in enumerate(storage.by_rows(weight)):
            expert.copy_(
                QuantWeight(qdata, scales, format="w8a8").expert(index).dequantize(torch.float32).to(dtype)
            )


def _load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    storage: Storage = vars(module)[_ATTRIBUTE]
    for name in projections_of(module) if storage.quantized_from else ():
        if packed := _packed(module, storage, name, state, prefix):
            state[prefix + name] = packed[0]
            getattr(module, f"{name}_channel_scale").copy_(packed[1] * scale_factor(module.down_proj.dtype))
    from_checkpoint(state, *_fnuz_keys(module, prefix))
    for name in weight_names(module) if storage.shuffle_step else ():
        weight = state.get(prefix + name)
        if weight is not None and weight.shape == module.get_parameter(name).shape:  # else torch reports it
            state[prefix + name] = reordered(weight, shuffled, storage.shuffle_step, storage.transposed)


def _packed(
    module: Any, storage: Storage, name: str, state: dict[str, Any], prefix: str
) -> tuple[Tensor, Tensor] | None:
    own = getattr(module, name)
    if (weight := state.get(prefix + name)) is not None:
        if weight.shape != own.shape:
            return None
        if (packed := storage.quantized(weight)) is None:
            raise ValueError(f"cannot load {prefix + name}: {NOT_FINITE.message}")
        return packed
    qdata, scales = (
        torch.empty_like(own, dtype=FP8),
        torch.empty_like(getattr(module, f"{name}_channel_scale")),
    )
    layers = as_layers(name, storage.by_rows(qdata), scales)
    if not all(prefix + key in state for key in layers):
        return None
    for key, chunk in layers.items():
        chunk.copy_(state.pop(prefix + key))
    return qdata, scales
