"""Fused experts that hold quantized weights from `stored.read`, with a buffer for each other role."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.modules import apply_keeping_dtypes, plain_forward, stand_in
from fusewright.errors import ModelError
from fusewright.ops.weight import FORMATS
from fusewright.quant.schemes import Scheme
from fusewright.quant.stored import Tensors, as_weight

# What checkpoints call one expert's layers.
LAYER_NAMES = {
    "gate": ("gate_proj", "w1", "fc1"),
    "up": ("up_proj", "w3", "fc3"),
    "down": ("down_proj", "w2", "fc2"),
}
PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}
BUFFERS = {role: role for role in ("scale", "zero_point", "global_scale", "order")} | {
    "input_scale": "activation_scale"
}
_ATTRIBUTE = "_fusewright_packing"


@dataclass(frozen=True)
class Packing:
    schemes: dict[str, Scheme]  # by projection
    transposed: bool  # the module's weights are `[experts, K, N]`, and ours are views in that order
    layer_names: dict[str, str] | None  # in a checkpoint; None stores all experts in one tensor

    @property
    def scheme(self) -> Scheme:
        return self.schemes["down_proj"]


def packing_of(module: Any) -> Packing | None:
    packing: Packing | None = getattr(module, _ATTRIBUTE, None)
    return packing


def projections_of(module: Any) -> list[str]:
    return [name for name in PROJECTIONS if isinstance(getattr(module, name, None), Tensor)]


def plain_shape(module: Any, name: str) -> list[int]:
    shape = list(getattr(module, name).shape)
    if packing := packing_of(module):
        shape[1 if packing.transposed else 2] *= FORMATS[packing.scheme.format].packing
    return shape


def is_transposed(module: Any) -> bool:
    """By its shapes alone, where a gate makes them tell."""
    if not hasattr(module, "gate_up_proj"):
        return False
    gate_up, down = (plain_shape(module, name) for name in ("gate_up_proj", "down_proj"))
    return gate_up[2] == 2 * down[1] and gate_up[1] == down[2]


def take_over(module: Any, packing: Packing, tensors: dict[str, Tensors]) -> None:
    """Until `prepare` fuses them, their own code runs on dequantized weights."""
    vars(module)[_ATTRIBUTE] = packing
    vars(module)["_apply"] = functools.partial(apply_keeping_dtypes, module)
    vars(module).setdefault("forward", functools.partial(_on_dequantized, module))
    for name, own in tensors.items():
        weight = own["weight"].mT if packing.transposed else own["weight"]
        setattr(module, name, nn.Parameter(weight, requires_grad=False))
        for role, suffix in BUFFERS.items():
            module.register_buffer(f"{name}_{suffix}", own.get(role))


def has_foreign_forward(module: Any) -> bool:
    return "forward" in vars(module) and getattr(module.forward, "func", None) is not _on_dequantized


def tensors_of(module: Any, name: str, transposed: bool, state: dict[str, Tensor] | None = None) -> Tensors:
    """The module's own, or those in its `state`."""
    get: Any = functools.partial(getattr, module) if state is None else state.get
    found = {role: get(f"{name}_{suffix}", None) for role, suffix in BUFFERS.items()}
    found["weight"] = get(name).mT if transposed else get(name)
    return {role: tensor for role, tensor in found.items() if tensor is not None}


@torch.compiler.disable
def _on_dequantized(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    packing, plain = vars(module)[_ATTRIBUTE], {}
    for name, scheme in packing.schemes.items():
        own = tensors_of(module, name, packing.transposed)
        whole = as_weight(own, scheme)
        weight = x.new_empty(*whole.weight.shape[:2], whole.size_k)
        for index, expert in enumerate(weight):
            values = whole.expert(index).dequantize(torch.float32)
            expert.copy_(
                values[:, own["order"][index].argsort()] if "order" in own and name != "down_proj" else values
            )
        plain[name] = weight.mT if packing.transposed else weight
    return plain_forward(stand_in(module, plain, {}))(x, *args, **kwargs)


def fused(experts: list[dict[str, Tensors]], projections: list[str], name: str) -> dict[str, Tensors]:
    """From each expert's layers by their kind. The rows of the first projection take the second's order."""
    result = {}
    for projection in projections:
        joined = [_joined(expert, PROJECTIONS[projection], f"{name}.{i}") for i, expert in enumerate(experts)]
        weight = joined[0]["weight"]
        if any("order" in own for own in joined):  # an expert's own may happen to be the plain one
            size_k = max(own["order"].shape[-1] for own in joined if "order" in own)
            joined = [
                {"order": torch.arange(size_k, dtype=torch.int32, device=weight.device)} | own
                for own in joined
            ]
        if any(own.keys() != joined[0].keys() for own in joined):
            raise ModelError(f"the experts of {name} do not all have the same tensors")
        result[projection] = {role: torch.stack([own[role] for own in joined]) for role in joined[0]}
    return result


def _joined(expert: dict[str, Tensors], kinds: tuple[str, ...], name: str) -> Tensors:
    layers, rows = [_with_scale_for_each_row(expert[kind]) for kind in kinds], expert["down"].get("order")
    orders = [layer.get("order") for layer in layers]
    if len({None if own is None else tuple(own[0].tolist()) for own in orders}) > 1:
        raise ModelError(f"the gate and up of {name} have different activation orders")
    picked = slice(None) if rows is None or kinds == ("down",) else rows[0]
    by_row = [role for role in layers[0] if role not in ("order", "input_scale")]
    own = {role: torch.cat([layer[role][picked] for layer in layers]) for role in by_row}
    if "input_scale" in layers[0]:
        own["input_scale"] = torch.stack([layer["input_scale"].reshape(()) for layer in layers])
    return own if orders[0] is None else own | {"order": orders[0][0]}


def _with_scale_for_each_row(layer: Tensors) -> Tensors:
    is_one = layer["scale"].numel() == 1
    return layer | {"scale": layer["scale"].expand(len(layer["weight"]), 1)} if is_one else layer


def separate(tensors: dict[str, Tensors]) -> list[dict[str, Tensors]]:
    """The reverse of `fused`."""
    experts = []
    for index in range(len(tensors["down_proj"]["weight"])):
        expert: dict[str, Tensors] = {}
        rows = tensors["down_proj"].get("order")
        for projection, own in tensors.items():
            kinds = PROJECTIONS[projection]
            picked = slice(None) if rows is None or projection == "down_proj" else rows[index].argsort()
            for place, kind in enumerate(kinds):
                parts = {
                    role: tensor[index].chunk(len(kinds))[place]
                    for role, tensor in own.items()
                    if role != "order"
                }
                expert[kind] = {
                    role: part if role == "input_scale" else part[picked] for role, part in parts.items()
                }
                expert[kind] |= {"order": own["order"][index, None]} if "order" in own else {}
        experts.append(expert)
    return experts
