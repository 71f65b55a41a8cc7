"""Keys and values in FP8. The model gets them dequantized, which the pass then fuses into attention."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fusewright.compat.modules import own_tensors
from fusewright.errors import ModelError
from fusewright.models.record import Record
from fusewright.ops.rotary.fp8_cache import dequantized, quantized
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.cache import CacheLayout
from fusewright.runtime.cache_layers import Cursor, KVLayer, WindowLayer, copy_given, has_keys
from fusewright.target import Target, target_for

# A scale that no checkpoint gives leaves so much room above the probe's largest value, and is at least this.
_HEADROOM, _LEAST_SCALE = 32, 2**-4


class Fp8Layer(KVLayer):
    def __init__(self, stock: Any, cursor: Cursor) -> None:
        self.k_scale, self.v_scale, self.wide_dtype = stock.fp8
        KVLayer.__init__(self, stock, cursor)

    @property
    def state(self) -> tuple[Tensor, ...]:
        return self.keys.view(torch.uint8), self.values.view(torch.uint8)

    def export(self, stock: Any, length: int) -> None:
        stock.update(*self._dequantized(self.keys[:, :, :length], self.values[:, :, :length]))

    def take_over(self, stock: Any, length: int) -> None:
        wide = self._dequantized(self.keys[:, :, :length], self.values[:, :, :length])
        for held, given in zip(wide, (stock.keys, stock.values), strict=True):
            copy_given(held[:, :, length - given.shape[2] :], given)
        self._store(torch.arange(length, device=self.device), *wide)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._store(self.cursor.slots.to(self.device), keys, values)
        return self._dequantized(self.keys, self.values)

    def _store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """`index_copy_` takes no FP8, and indexing would put a reshape before the write."""
        for held, new, scale in ((self.keys, keys, self.k_scale), (self.values, values, self.v_scale)):
            torch.ops.aten.index_put_(held, [None, None, slots], quantized(new, scale, held.dtype))

    def _dequantized(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return dequantized(keys, self.k_scale, self.wide_dtype), dequantized(
            values, self.v_scale, self.wide_dtype
        )


def in_fp8(layout: CacheLayout, model: PreTrainedModel, record: Record) -> CacheLayout:
    """Each layer that has keys gets a site, with the reason if it keeps its dtype."""
    stored, changed = _checkpoint_scales(model), list(layout)
    plain = [index for index, (kind, _) in enumerate(layout) if kind is KVLayer]
    shared = plain[-1:] if getattr(model.config.get_text_config(), "num_kv_shared_layers", 0) else []
    for index, (kind, stock) in enumerate(layout):
        if not has_keys(stock):
            continue
        target = target_for(record.config.target, stock.keys.device)
        why = _unsupported_reason(kind, stock, target, index in shared)
        record.enter("fp8", f"kv_cache.{index}", Reason(Code.UNSUPPORTED, why) if why else None)
        if not why:
            own, dtype = copy.copy(stock), getattr(torch, str(target.fp8_dtype))
            scales = (
                _scale(probed, stored.get((index, name)), dtype)
                for name, probed in (("k_scale", stock.keys), ("v_scale", stock.values))
            )
            own.fp8 = (*scales, stock.keys.dtype)
            own.keys = own.values = torch.empty_like(stock.keys, dtype=dtype)
            changed[index] = (Fp8Layer, own)
    return changed


def _unsupported_reason(kind: type, stock: Any, target: Target, is_shared: bool) -> str | None:
    if target.fp8_dtype is None:
        return f"{target.name} has no FP8 type"
    if issubclass(kind, WindowLayer):
        return "a sliding window's ring does not grow"
    if kind is not KVLayer:
        return "it holds more than keys and values"
    if stock.keys.shape != stock.values.shape:
        return "its keys and values differ in shape, as MLA's do"
    return "later layers read it too" if is_shared else None


def _scale(probed: Tensor, stored: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A rank that has only some of the heads takes the largest of their stored scales."""
    heads, limit = probed.shape[1], torch.finfo(dtype).max
    if stored is None:
        needed = probed.float().nan_to_num(0, 0, 0).abs().amax() * (_HEADROOM / limit)
        scale = needed.clamp_min(_LEAST_SCALE).log2().ceil().exp2()
    else:  # it was calibrated for e4m3fn
        scale = stored.to(probed.device, torch.float32) * (1 if dtype == torch.float8_e4m3fn else 2)
    return (scale if scale.numel() == heads else scale.amax().expand(heads)).reshape(heads, 1, 1).contiguous()


def _checkpoint_scales(model: PreTrainedModel) -> dict[tuple[int, str], Tensor]:
    """By layer and name. They lie on its attention, or on the projections there."""
    found = {}
    for path, module in model.named_modules():
        for part in module.modules() if isinstance(getattr(module, "layer_idx", None), int) else ():
            for name, scale in own_tensors(part).items():
                if name in ("k_scale", "v_scale") and not scale.is_meta:
                    if not (scale.float().isfinite() & (scale > 0)).all():
                        raise ModelError(f"the {name} of {path} is not a positive number")
                    found[module.layer_idx, name] = scale.detach()
    return found
