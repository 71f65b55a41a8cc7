"""Takes over the FP8 layers that a checkpoint's library has made."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.compat.modules import plain_forward, stand_in
from fusewright.dtypes import relative_error
from fusewright.models.modules import all_or_nothing
from fusewright.models.record import Record
from fusewright.ops.inputs import Noise
from fusewright.quant.fp8 import FP8, missing_fp8, native_type
from fusewright.quant.layouts import (
    Fp8Layout,
    checkpoint_layout,
    drop_idle_offloading,
    expands_on_first_call,
    keep_compressed,
    torchao_qdata,
    torchao_unsupported_reason,
)
from fusewright.quant.linear import Fp8Linear, expanded_weight
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target

_FP8_ERROR = 0.1  # of a product whose input was rounded to FP8


def adopt_checkpoint(model: nn.Module, target: Target, record: Record) -> None:
    found: dict[str, tuple[Any, Fp8Layout | str]] = {}
    for name, module in model.named_modules():
        if torchao_qdata(weight := getattr(module, "weight", None)) is not None:  # type: ignore[arg-type]
            if unsupported := torchao_unsupported_reason(weight):
                record.enter("fp8", name, Reason(Code.UNSUPPORTED, unsupported))
        elif not isinstance(module, Fp8Linear) and (layout := checkpoint_layout(module)):
            found[name] = (module, missing_fp8(target) or _if_linear(module, layout))
    refused = {name: why for name, (_, why) in found.items() if isinstance(why, str)}
    if refused and expands_on_first_call(model):
        why = f"its library expands all layers or none, and {next(iter(refused))} needs it"
        found = {name: (module, refused.get(name, why)) for name, (module, _) in found.items()}
    with all_or_nothing(model):
        if found and not refused:
            drop_idle_offloading(model)
            keep_compressed(model)
        for module, layout in found.values():
            if isinstance(layout, Fp8Layout):
                Fp8Linear.take_over(module, layout, FP8)
    for name, (_, layout) in found.items():
        record.enter("fp8", name, Reason(Code.UNSUPPORTED, layout) if isinstance(layout, str) else None)
    for module in model.modules():  # it may have been prepared for another GPU
        if isinstance(module, Fp8Linear) and module.weight.dtype != native_type(target):
            with all_or_nothing(module):
                module.use_type(native_type(target))
    if refused:
        name, why = next(iter(refused.items()))
        record.note(
            Reason(Code.SLOW_PATH, f"quantized layers are left to their library, first {name}: {why}"),
            warn=True,
        )


def _if_linear(module: Any, layout: Fp8Layout | str) -> Fp8Layout | str:
    """A subclass is run, since it may use its weight in another way."""
    if isinstance(layout, str) or type(module).forward is nn.Linear.forward:
        return layout
    noise = Noise(0)
    x, weight, bias = noise.normal([3, 2, 16]), noise.normal([32, 16]), noise.normal([32])
    try:  # on a small plain weight, since a library may have to fetch its FP8 kernel
        small = stand_in(module, {"weight": weight, "bias": bias}, {})
        is_linear = _agrees(plain_forward(small)(x), F.linear(x, weight, bias), 1e-4)
        if not is_linear and module.weight.is_cpu:  # where no library has a kernel
            module.forward = functools.partial(_on_expanded_weight, module, layout)
    except Exception:
        is_linear = _is_linear_in_fp8(module, layout)
    kind = type(module).__name__
    return layout if is_linear else f"it is a {kind}, which was not seen to compute x @ weight.T"


def _is_linear_in_fp8(module: Any, layout: Fp8Layout) -> bool:
    try:
        x = Noise(0, module.weight.device).normal([3, 2, module.weight.shape[1]]).bfloat16()
        bias = None if module.bias is None else module.bias.to(x.dtype)
        expected = F.linear(x, expanded_weight(module, layout, x.dtype), bias)
        return _agrees(plain_forward(module)(x), expected, _FP8_ERROR)
    except Exception:  # any layer may refuse the made-up input
        return False


def _agrees(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and relative_error(actual, expected) <= tolerance


def _on_expanded_weight(module: Any, layout: Fp8Layout, x: Tensor) -> Any:
    return plain_forward(stand_in(module, {"weight": expanded_weight(module, layout, x.dtype)}, {}))(x)
