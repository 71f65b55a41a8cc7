"""Between the tensors that each library stores for a weight, and those of a `QuantWeight`.

Both are dicts by role. Ours are "weight", "scale", "zero_point" and "global_scale" as `QuantWeight` has them,
"order" for the columns under activation order, and "input_scale".
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.errors import ModelError
from fusewright.ops.weight import FORMATS, QuantWeight
from fusewright.quant.schemes import Scheme

Tensors = dict[str, Tensor]
_Change = Callable[[Tensors, Scheme], Tensors]


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """torch refuses the stride that a last dimension of 1 may have."""
    return tensor.contiguous().view(tensor.numel()).view(dtype).view(*tensor.shape[:-1], -1)


def unpacked(stored: Tensor, packing: int) -> Tensor:
    """The values along the last dimension, low bits first."""
    stored = _viewed(stored, torch.uint8)
    return stored if packing == 1 else torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def packed(values: Tensor, packing: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    values = F.pad(values, (0, -values.shape[-1] % (packing * dtype.itemsize)))
    return _viewed(values if packing == 1 else values[..., ::2] | values[..., 1::2] << 4, dtype)


def _packing(scheme: Scheme) -> int:
    return FORMATS[scheme.format].packing


def _read_pack_quantized(t: Tensors, scheme: Scheme) -> Tensors:
    """Zero points are packed along N."""
    own = {"weight": t["weight"].view(torch.uint8)}
    if "zero_point" in t:
        own["zero_point"] = unpacked(t["zero_point"].mT, _packing(scheme))[..., : t["weight"].shape[-2]].mT
    return own


def _write_pack_quantized(t: Tensors, scheme: Scheme) -> Tensors:
    *rows, columns = t["weight"].shape
    own = {
        "weight": t["weight"].view(torch.int32),
        "shape": torch.tensor([*rows, columns * _packing(scheme)], device="cpu"),
    }
    if "zero_point" in t:
        own["zero_point"] = packed(t["zero_point"].mT, _packing(scheme), torch.int32).mT
    return own


def _gptq_offset(scheme: Scheme) -> int:
    """Version 1 stores each zero point less one, and borrows from its neighbor."""
    return 0 if scheme.layout == "gptq_v2" else 0x11111111 if scheme.format == "int4" else 0x01010101


def _read_gptq(t: Tensors, scheme: Scheme) -> Tensors:
    zeros = unpacked(t["zero_point"] + _gptq_offset(scheme), _packing(scheme))
    return {"weight": unpacked(t["weight"].mT, 1), "scale": t["scale"].mT, "zero_point": zeros.mT}


def _write_gptq(t: Tensors, scheme: Scheme) -> Tensors:
    zeros, size_k = (
        packed(t["zero_point"].mT, _packing(scheme), torch.int32),
        t["weight"].shape[-1] * _packing(scheme),
    )
    groups = torch.arange(size_k, dtype=torch.int32, device=zeros.device) // (scheme.group or size_k)
    own = {
        "weight": t["weight"].view(torch.int32).mT,
        "scale": t["scale"].mT,
        "order": t.get("order", groups),
    }
    return own | {"zero_point": zeros - _gptq_offset(scheme)}


def _read_awq(t: Tensors, _: Scheme) -> Tensors:
    """A word holds the channels 0, 2, 4, 6, 1, 3, 5 and 7."""
    weight, zeros = (
        unpacked(t[role], 2).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).mT for role in ("weight", "zero_point")
    )
    return {"weight": packed(weight, 2), "scale": t["scale"].mT, "zero_point": zeros}


def _write_awq(t: Tensors, _: Scheme) -> Tensors:
    both = (unpacked(t["weight"], 2), t["zero_point"])
    weight, zeros = (packed(own.mT.unflatten(-1, (-1, 4, 2)).mT.flatten(-3), 2, torch.int32) for own in both)
    return {"weight": weight, "scale": t["scale"].mT, "zero_point": zeros}


def _inverse_global_scale(t: Tensors, _: Scheme) -> Tensors:
    """compressed-tensors divides by it, and ModelOpt multiplies."""
    return {"global_scale": 1 / t["global_scale"]} if "global_scale" in t else {}


class Layout(NamedTuple):
    suffixes: dict[str, str]  # what follows the layer's name, by role
    read: _Change = lambda *_: {}  # gives the tensors that differ
    write: _Change = lambda *_: {}


_PLAIN = {
    "weight": ".weight",
    "scale": ".weight_scale",
    "zero_point": ".weight_zero_point",
    "input_scale": ".input_scale",
}
_PACKED = _PLAIN | {"weight": ".weight_packed", "order": ".weight_g_idx", "shape": ".weight_shape"}
_FP4 = _PACKED | {"global_scale": ".weight_global_scale", "input_scale": ".input_global_scale"}
_AWQ = {"weight": ".qweight", "scale": ".scales", "zero_point": ".qzeros"}
LAYOUTS = {
    "plain": Layout(_PLAIN),
    "pack-quantized": Layout(_PACKED, _read_pack_quantized, _write_pack_quantized),
    "fp4": Layout(_FP4, _inverse_global_scale, _inverse_global_scale),
    "modelopt": Layout(_PLAIN | {"global_scale": ".weight_scale_2"}),
    **dict.fromkeys(("gptq", "gptq_v2"), Layout(_AWQ | {"order": ".g_idx"}, _read_gptq, _write_gptq)),
    "awq": Layout(_AWQ, _read_awq, _write_awq),
    "mxfp4": Layout(
        {"weight": "_blocks", "scale": "_scales"},
        lambda t, _: {"weight": t["weight"].flatten(-2)},
        lambda t, _: {"weight": t["weight"].unflatten(-1, (-1, 16))},
    ),
}


def read(stored: Tensors, scheme: Scheme, name: str) -> Tensors:
    """Under activation order the columns are sorted by their groups. `name` is the layer's."""
    # Older versions of compressed-tensors stored zeros.
    if not scheme.zero_points and (zeros := stored.get("zero_point")) is not None:
        if not zeros.is_meta and zeros.float().any():
            raise ModelError(f"{name}.weight_zero_point is not zero, but the configuration says symmetric")
        stored = {role: tensor for role, tensor in stored.items() if role != "zero_point"}
    own = stored | LAYOUTS[scheme.layout].read(stored, scheme)
    *rows, columns = own["weight"].shape
    own.pop("shape", None)
    if own["scale"].dim() < len(rows) + 1:
        own["scale"] = own["scale"].reshape(*rows[:-1], -1, 1)
    if "global_scale" in own:
        own["global_scale"] = own["global_scale"].float().reshape(*rows[:-1], 1).expand(rows)
    if (groups := own.pop("order", None)) is not None and not groups.is_meta:
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(
            sorted_groups.long(),
            torch.arange(columns * _packing(scheme)).to(order) // (scheme.group or len(order)),
        ):
            raise ModelError(f"{name}{LAYOUTS[scheme.layout].suffixes['order']} does not give equal groups")
        if not torch.equal(sorted_groups, groups):
            own |= {"weight": _columns(own["weight"], order, scheme), "order": order.int()[None]}
    return {role: tensor.contiguous() for role, tensor in own.items()}


def write(own: Tensors, scheme: Scheme) -> Tensors:
    own = dict(own)
    if "order" in own:
        places = own["order"][0].argsort()
        own |= {"weight": _columns(own["weight"], places, scheme), "order": places.int() // scheme.group}
    if scheme.zero_points and "zero_point" not in own:
        own["zero_point"] = torch.full_like(
            own["scale"], as_weight(own, scheme).default_zero, dtype=own["weight"].dtype
        )
    if scheme.rows == 0:
        own["scale"] = own["scale"][..., 0, :]
    elif own["scale"].shape[-2] == own["weight"].shape[-2]:  # an expert of one block has it for each row
        own["scale"] = own["scale"][..., :: scheme.rows, :]
    if "input_scale" in own and scheme.layout == "modelopt":
        own["input_scale"] = own["input_scale"].squeeze()
    if "global_scale" in own:
        own["global_scale"] = own["global_scale"][..., 0 if scheme.layout == "modelopt" else slice(1)]
    return {
        role: tensor.contiguous()
        for role, tensor in (own | LAYOUTS[scheme.layout].write(own, scheme)).items()
    }


def _columns(weight: Tensor, order: Tensor, scheme: Scheme) -> Tensor:
    return packed(unpacked(weight, _packing(scheme))[..., order], _packing(scheme))


def as_weight(own: Tensors, scheme: Scheme, bias: Tensor | None = None) -> QuantWeight:
    return QuantWeight(
        own["weight"], own["scale"], own.get("zero_point"), bias, scheme.format, own.get("global_scale")
    )


def without_idle_zeros(own: Tensors, scheme: Scheme) -> Tensors:
    """GPTQ stores zero points even where all are the middle."""
    zeros = own.get("zero_point")
    is_idle = (
        zeros is not None and not zeros.is_meta and bool((zeros == as_weight(own, scheme).default_zero).all())
    )
    return {role: tensor for role, tensor in own.items() if role != "zero_point" or not is_idle}


@functools.lru_cache(256)
def blank(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype) -> Tensors:
    """What a checkpoint stores for a weight of that shape, without values."""
    format, (*leading, size_n, size_k) = FORMATS[scheme.format], shape
    is_signed = scheme.layout == "plain" and scheme.format == "int8"
    scales = (*leading, -(-size_n // (scheme.rows or size_n)), size_k // (scheme.group or size_k))
    with torch.device("meta"):
        own = {
            "weight": torch.empty(
                *leading, size_n, size_k // format.packing, dtype=format.dtypes[0 if is_signed else -1]
            )
        }
        own["scale"] = torch.empty(
            scales, dtype=dtype if dtype in format.scale_dtypes else format.scale_dtypes[0]
        )
        own |= {"global_scale": torch.empty(*leading, size_n)} if format.has_global_scale else {}
        own |= {"input_scale": torch.empty(1)} if scheme.inputs == "static" else {}
    return write(own, scheme)


def validate(stored: Tensors, scheme: Scheme, shape: tuple[int, ...], name: str) -> None:
    """Raises unless these are the tensors of a weight of that shape. Their values are not read."""
    suffixes = LAYOUTS[scheme.layout].suffixes
    if shape[-1] % max(scheme.group, 8 if scheme.format in ("int4", "int8") else 1):
        raise ModelError(f"{name}{suffixes['scale']} has groups that do not divide {shape[-1]} columns")
    for role, wanted in blank(scheme, shape, torch.float16).items():
        found, key = stored.get(role), name + suffixes[role]
        if found is None and role not in ("order", "shape"):
            raise ModelError(f"{key} is missing")
        if found is None or role == "shape":
            continue
        is_vector = wanted.numel() == found.numel() == max(wanted.shape, default=1)
        if found.shape != wanted.shape and not (is_vector and role.endswith("scale") and found.dim() < 2):
            raise ModelError(
                f"{key} has shape {list(found.shape)}, but the configuration gives {list(wanted.shape)}"
            )
        floats = role.endswith("scale") and wanted.itemsize > 1
        if (
            found.dtype != wanted.dtype
            and not (floats and found.dtype in FORMATS["float"].dtypes)
            and role != "order"
        ):
            raise ModelError(f"{key} is {found.dtype}, but {scheme.format} stores it as {wanted.dtype}")


def dequantized(own: Tensors, scheme: Scheme) -> Tensor:
    """Of one matrix, in fp32, with its columns in the model's order."""
    weight = as_weight(own, scheme).dequantize(torch.float32)
    return weight[:, own["order"].flatten().argsort()] if "order" in own else weight
