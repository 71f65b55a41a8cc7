"""Experts whose weights are FP8: from a checkpoint, or quantised here."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.transformers import loads_as_separate_experts
from fusewright.definitions.moe import MoeOperands, MoeSpec
from fusewright.models.fp8 import FP8, NOT_FINITE, per_channel
from fusewright.models.probe import Experts
from fusewright.models.record import Record
from fusewright.models.separate_experts import WEIGHTS, as_layers


def is_fp8(module: Any) -> bool:
    return module.down_proj.dtype == FP8 and _scale(module, "down_proj") is not None


def _scale(module: Any, name: str) -> Tensor | None:
    own: Tensor | None = getattr(module, f"{name}_channel_scale", None)
    return getattr(module, f"{name}_scale_inv", None) if own is None else own


def with_scales(module: Any, spec: MoeSpec, given: MoeOperands) -> tuple[MoeSpec, MoeOperands]:
    gate_up, down = (_scale(module, name) for name in WEIGHTS)
    if gate_up is None or down is None:
        return spec, given
    if given.down.weight.itemsize > 1:
        raise ValueError(
            f"FP8 experts were cast to {given.down.weight.dtype}; load or quantise the model again"
        )
    if getattr(module, "block_size", ()) is None and gate_up.shape[1] == 2:  # one for the gate, one for up
        gate_up = gate_up.repeat_interleave(given.inner, 1)
    # Tokens are quantised once for all experts, so a static scale must cover them all.
    static = [getattr(module, f"{name}_activation_scale", None) for name in WEIGHTS]
    x_scale, hidden_scale = (None if scale is None else scale.amax() for scale in static)
    return replace(spec, format="w8a8"), given._replace(
        x_scale=x_scale,
        hidden_scale=hidden_scale,
        gate_up=given.gate_up._replace(scale=gate_up),
        down=given.down._replace(scale=down),
    )


def quantise(module: Any, kind: Experts, path: str, record: Record) -> None:
    """A scale for each output channel. `state_dict()` gives what Transformers will load again: a list's FP8
    layers, or else the weights in 16 bits, since it knows no names for the scales of fused experts.
    """
    if module.down_proj.itemsize == 1:
        return
    quantised = [_quantised(getattr(module, name).detach(), kind.transposed) for name in WEIGHTS]
    if None in quantised:
        record.enter("fp8", path, NOT_FINITE)
        return
    vars(module)["_fusewright_stored"] = (module.down_proj.dtype, kind.transposed)
    for name, (codes, scales) in zip(WEIGHTS, filter(None, quantised), strict=True):
        setattr(module, name, nn.Parameter(codes, requires_grad=False))
        module.register_buffer(f"{name}_channel_scale", scales, persistent=False)
    module.requires_grad_(False)
    separate = loads_as_separate_experts(module)
    module.register_state_dict_post_hook(_separate if separate else _expand)
    module.register_load_state_dict_pre_hook(_pack)
    record.enter("fp8", path)


def _quantised(weight: Tensor, transposed: bool) -> tuple[Tensor, Tensor] | None:
    rows = weight.mT if transposed else weight
    codes = torch.empty(rows.shape, dtype=FP8, device=rows.device)
    scales = rows.new_empty(*rows.shape[:2], 1)
    if not all(map(per_channel, rows, codes, scales)):
        return None
    return codes.mT if transposed else codes, scales.float()


def _expand(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """On the host, since the card may have no room for all experts in 16 bits."""
    dtype, transposed = vars(module)["_fusewright_stored"]
    for name in WEIGHTS:
        codes, scales = getattr(module, name), getattr(module, f"{name}_channel_scale")
        state[prefix + name] = weight = torch.empty(codes.shape, dtype=dtype, device="cpu")
        for expert, own_codes, own_scales in zip(weight, codes, scales, strict=True):
            expert.copy_((own_codes.float() * (own_scales.T if transposed else own_scales)).to(dtype))


def _layers(module: Any, name: str) -> dict[str, Tensor]:
    codes, transposed = getattr(module, name).detach(), vars(module)["_fusewright_stored"][1]
    return as_layers(name, codes.mT if transposed else codes, getattr(module, f"{name}_channel_scale"))


def _separate(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    dtype = vars(module)["_fusewright_stored"][0]
    for name in WEIGHTS:
        del state[prefix + name]
        for key, piece in _layers(module, name).items():
            state[prefix + key] = piece if piece.itemsize == 1 else piece.to(dtype)


def _pack(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in WEIGHTS:
        if prefix + name not in state and all(prefix + key in state for key in _layers(module, name)):
            for key, piece in _layers(module, name).items():
                piece.copy_(state.pop(prefix + key))
            state[prefix + name] = getattr(module, name)
            continue
        weight = state.get(prefix + name)
        if weight is None or weight.shape != getattr(module, name).shape:
            continue  # torch reports it
        quantised = _quantised(weight.detach(), vars(module)["_fusewright_stored"][1])
        if quantised is None:
            raise ValueError(f"cannot load {prefix + name}: {NOT_FINITE.message}")
        state[prefix + name] = quantised[0]
        getattr(module, f"{name}_channel_scale").copy_(quantised[1])
