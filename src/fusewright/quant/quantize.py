"""Quantizes a weight to FP8 or int4, rounding to the nearest value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.weight import BLOCK, QuantWeight
from fusewright.quant.fp8 import FP8
from fusewright.quant.stored import Tensors, packed
from fusewright.reporting.site import Code, Reason

NOT_FINITE = Reason(Code.CHECK_FAILED, "its weight holds NaN or infinity")
_ELEMENTS_AT_ONCE = 2**22
_LIMIT = torch.finfo(FP8).max


def quantize_per_channel(weight: Tensor, amax: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
    """The values and scales of `[N, K]` or `[experts, N, K]`, if they give the weight back.

    `amax` stands for each row's largest magnitude, where a scale covers more than the row.
    """
    weight = weight.detach()
    values, scales = weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(*weight.shape[:-1], 1)
    step = max(_ELEMENTS_AT_ONCE // weight[0].numel(), 1)
    for start in () if weight.is_meta else range(0, len(weight), step):
        plain, own_values, own_scales = (tensor[start : start + step] for tensor in (weight, values, scales))
        peaks = plain.abs().amax(-1, keepdim=True) if amax is None else amax[start : start + step]
        own_scales.copy_(_scale_for(peaks, weight.dtype))
        own_values.copy_(_rounded(plain, own_scales))
        error = (own_values.float() * own_scales - plain).abs()
        if not (error <= plain.abs().float() / 15 + own_scales * 2**-9).all():  # half a step of FP8
            return None
    return values, scales


def quantize_by_group(weight: Tensor, group: int) -> Tensors | None:
    """Symmetric int4 of `[N, K]` or `[experts, N, K]`, if it gives the weight back."""
    weight = weight.detach()
    values = weight.new_empty(*weight.shape[:-1], weight.shape[-1] // 2, dtype=torch.uint8)
    scales = weight.new_empty(*weight.shape[:-1], weight.shape[-1] // group)
    step = max(_ELEMENTS_AT_ONCE // weight[0].numel(), 1)
    for start in () if weight.is_meta else range(0, len(weight), step):
        plain, own_values, own_scales = (tensor[start : start + step] for tensor in (weight, values, scales))
        groups = plain.float().unflatten(-1, (-1, group))
        own_scales.copy_((groups.abs().amax(-1) / 7.5).clamp_min(torch.finfo(weight.dtype).smallest_normal))
        steps = groups / own_scales[..., None]
        rounded = steps.round().clamp(-8, 7)
        bound = 0.5 + 7.5 * torch.finfo(weight.dtype).eps  # the scale is rounded
        if not ((steps - rounded).abs() <= bound).all():
            return None
        own_values.copy_(packed((rounded + 8).to(torch.uint8).flatten(-2), 2))
    return {"weight": values, "scale": scales}


def scales_like(old: Tensor, weight: Tensor, blocks: bool, amax: Tensor | None) -> Tensor:
    """New scales with the shape and dtype of `old`: for each block, each row or the whole weight."""
    if blocks:
        padded = F.pad(weight.abs(), (0, 0, 0, -len(weight) % BLOCK))
        peaks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).amax((1, 3))
    else:
        peaks = weight.abs().amax(1) if amax is None else amax
        peaks = peaks.amax() if old.numel() == 1 else peaks
    return _scale_for(peaks, old.dtype).to(old.dtype).reshape(old.shape)


def quantize_under(weight: Tensor, scale: Tensor, blocks: bool) -> Tensor:
    """The values of a linear layer's weight, for scales that are given."""
    layout = QuantWeight.dense(weight, scale, blocks)
    assert layout.scale is not None
    return _rounded(weight, layout.spread(layout.scale.float(), slice(None)))


def _rounded(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight.float() / scales).clamp(-_LIMIT, _LIMIT).to(FP8)


def _scale_for(peaks: Tensor, dtype: torch.dtype) -> Tensor:
    return (peaks.float() / _LIMIT).clamp_min(torch.finfo(dtype).smallest_normal)
