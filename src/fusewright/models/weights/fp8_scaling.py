"""Turns a weight into FP8 codes and their scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.definitions.linear import BLOCK
from fusewright.models.weights.fp8_types import FP8
from fusewright.reporting.site import Code, Reason

NOT_FINITE = Reason(Code.CHECK_FAILED, "its weight holds NaN or infinity")
_ELEMENTS_AT_ONCE = 2**22
_LIMIT = torch.finfo(FP8).max


def per_channel(weight: Tensor, codes: Tensor, scales: Tensor, largest: Tensor | None = None) -> bool:
    """Fills `codes` and `scales`, and says whether they give `weight` back.

    `largest` stands for each row's largest magnitude, where a scale covers more than the row.
    """
    if weight.is_meta:
        return True
    rows = max(_ELEMENTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), rows):
        values, own_codes, own_scales = (tensor[start : start + rows] for tensor in (weight, codes, scales))
        peaks = values.abs().amax(1, keepdim=True) if largest is None else largest[start : start + rows]
        own_scales.copy_(_scale_for(peaks, weight.dtype))
        own_codes.copy_(codes_under(values, own_scales))
        error = (own_codes.float() * own_scales - values).abs()
        if not (error <= values.abs().float() / 15 + own_scales * 2**-9).all():  # half a step of FP8
            return False
    return True


def scales_like(old: Tensor, weight: Tensor, blocks: bool, largest: Tensor | None) -> Tensor:
    """New scales with the shape and dtype of `old`: for each block, each row or the whole weight."""
    if blocks:
        padded = F.pad(weight.abs(), (0, 0, 0, -len(weight) % BLOCK))
        peaks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).amax((1, 3))
    else:
        peaks = weight.abs().amax(1) if largest is None else largest
        peaks = peaks.amax() if old.numel() == 1 else peaks
    return _scale_for(peaks, old.dtype).to(old.dtype).reshape(old.shape)


def codes_under(values: Tensor, scales: Tensor) -> Tensor:
    return (values.float() / scales).clamp(-_LIMIT, _LIMIT).to(FP8)


def _scale_for(peaks: Tensor, dtype: torch.dtype) -> Tensor:
    return (peaks.float() / _LIMIT).clamp_min(torch.finfo(dtype).smallest_normal)
