"""Between e4m3fn, which checkpoints hold, and e4m3fnuz, which gfx942 multiplies.

The same bits mean half as much in e4m3fnuz, so the bits stay and their scales double. Only two kinds of
byte differ: 0x80 is minus zero in e4m3fn and NaN in e4m3fnuz, and 0x7F and 0xFF are NaN only in e4m3fn.
"""

import torch
from torch import Tensor

from fusewright.target import Target

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_ELEMENTS_AT_ONCE = 2**26


def native_type(target: Target) -> torch.dtype:
    return FNUZ if target.fp8_dtype == "float8_e4m3fnuz" else FP8


def scale_factor(dtype: torch.dtype) -> float:
    """How much larger the scales of such quantized values are than a checkpoint's."""
    return 2.0 if dtype == FNUZ else 1.0


def recoded(qdata: Tensor, dtype: torch.dtype) -> Tensor:
    """`qdata` is never changed. The way back to e4m3fn copies nothing, unless there is a NaN."""
    if qdata.dtype == dtype or qdata.is_meta:
        return qdata.view(dtype)
    bits, rows = qdata.detach().view(torch.uint8), max(_ELEMENTS_AT_ONCE // qdata[0].numel(), 1)
    if dtype == FP8 and not any((chunk == 0x80).any() for chunk in bits.split(rows)):
        return bits.view(dtype)
    bits = bits.clone()
    for chunk in bits.split(rows):
        if dtype == FP8:
            chunk.masked_fill_(chunk == 0x80, 0x7F)
        else:
            chunk.masked_fill_(chunk == 0x80, 0).masked_fill_(chunk & 0x7F == 0x7F, 0x80)
    return bits.view(dtype)


def to_checkpoint(state: dict[str, Tensor], weights: list[str], scales: list[str]) -> None:
    """Turns these entries of an e4m3fnuz module's state into what an e4m3fn module would give."""
    state.update({key: recoded(state[key], FP8) for key in weights if key in state})
    state.update({key: state[key] / 2 for key in scales if key in state})


def from_checkpoint(state: dict[str, Tensor], weights: list[str], scales: list[str]) -> None:
    """The reverse. A weight and its scale may come in different loads."""
    state.update({key: recoded(state[key].to(FP8), FNUZ) for key in weights if key in state})
    state.update({key: state[key] * 2 for key in scales if key in state})


def convert(module: torch.nn.Module, weights: list[str], scales: list[str], dtype: torch.dtype) -> None:
    """Gives the module new tensors, since siblings and earlier `state_dict()`s may share the old ones."""
    if getattr(module, weights[0]).dtype not in {FP8, FNUZ} - {dtype}:
        return
    old = {
        name: getattr(module, name) for name in weights + scales if getattr(module, name, None) is not None
    }
    new = {name: tensor.detach() for name, tensor in old.items()}
    (from_checkpoint if dtype == FNUZ else to_checkpoint)(new, weights, scales)
    for name, tensor in new.items():
        is_parameter = isinstance(old[name], torch.nn.Parameter)
        setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def decoded(scale: Tensor) -> Tensor:
    """In fp32, as GEMMs take it. A byte is the exponent of a power of two."""
    return (scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale).float()


def encoded(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scale.to(dtype)
