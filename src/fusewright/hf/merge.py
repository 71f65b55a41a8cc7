"""Lays the weights of sibling layers side by side, so that one matmul can serve them all.

Each layer keeps its own parameter, now a slice of one block. So eager code, `state_dict()` and loading work
as before, and the compiled op finds out at each call whether the weights are still together.
"""

from typing import Any

import torch
from torch import nn

from fusewright.compat.modules import has_state_dict_hook
from fusewright.hf.survey import Layer
from fusewright.models.record import Record
from fusewright.ops.gemm.library import joined
from fusewright.quant.layouts import unshare_storage
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_linear import PackedLinear
from fusewright.reporting.site import Code, Reason

_ALONE = Reason(Code.SKIPPED, "no other layer that reads its input has a weight of the same kind")
_NO_MEMORY = Reason(Code.SKIPPED, "there was too little memory to copy the group")


def merge_group(group: list[Layer], record: Record) -> None:
    kinds: dict[object, list[Layer]] = {}
    # The kernel for packed layers takes several weights.
    group = [layer for layer in group if not isinstance(layer.module, PackedLinear)]
    for layer in group if len(group) > 1 else ():
        if layer.unsupported:
            record.enter("merge", layer.name, layer.unsupported)
        else:
            kinds.setdefault((layer.stored.dtype, layer.stored.device), []).append(layer)
    for alike in kinds.values():
        for layer in alike if len(alike) > 1 else ():
            if not has_state_dict_hook(layer.module, unshare_storage):
                layer.module.register_state_dict_post_hook(unshare_storage)
        declined = _ALONE if len(alike) == 1 else _move_together([layer.stored for layer in alike])
        if declined is _NO_MEMORY:
            record.note(
                Reason(Code.SKIPPED, f"some projections are not merged: {declined.message}"), warn=True
            )
        if declined is None:
            _move_companions([layer.module for layer in alike])
        for layer in alike:
            record.enter("merge", layer.name, declined)


def _move_companions(modules: list[nn.Linear]) -> None:
    """Biases and scales, which the vendor's matmul would otherwise join at every call."""
    names = ["bias", modules[0].layout.weight_scale] if isinstance(modules[0], Fp8Linear) else ["bias"]
    for name in names:
        found: list[Any] = [getattr(module, name, None) for module in modules]
        plain = all(type(item) is nn.Parameter and item.dim() for item in found)
        if plain and len({(item.dtype, item.shape[1:]) for item in found}) == 1:
            _move_together(found)


def _move_together(weights: list[torch.Tensor]) -> Reason | None:
    values = [weight.detach() for weight in weights]
    if values[0].is_meta or joined(values) is not None:
        return None
    try:
        chunks = torch.cat(values).split([len(value) for value in values])
    except (torch.OutOfMemoryError, MemoryError):
        return _NO_MEMORY
    if not all(
        torch.equal(*(t.contiguous().view(torch.uint8) for t in pair))
        for pair in zip(chunks, values, strict=True)
    ):
        return Reason(Code.CHECK_FAILED, "the copy differs from the weight")
    for weight, chunk in zip(weights, chunks, strict=True):
        weight.data = chunk
    return None
