"""Takes over the quantized layers that a checkpoint's library has made."""

import functools
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.compat.modules import own_tensors, plain_forward, stand_in
from fusewright.dtypes import relative_error
from fusewright.models.modules import all_or_nothing
from fusewright.models.record import Record
from fusewright.ops.inputs import Noise
from fusewright.quant import stored
from fusewright.quant.layouts import (
    Fp8Layout,
    checkpoint_layout,
    drop_idle_offloading,
    expands_on_first_call,
    growth,
    keep_compressed,
    torchao_qdata,
    torchao_unsupported_reason,
)
from fusewright.quant.linear import Fp8Linear, expanded_weight
from fusewright.quant.packed_linear import PackedLinear
from fusewright.quant.schemes import Scheme
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target

WIDE_INPUTS = Reason(
    Code.UNSUPPORTED, "the checkpoint also quantizes activations, which stay in 16 bits here"
)
_FP8_ERROR = 0.1  # of a product whose input was rounded to FP8


def adopt_checkpoint(model: nn.Module, target: Target, record: Record) -> None:
    found: dict[str, tuple[Any, Fp8Layout | Scheme | str]] = {}
    for name, module in model.named_modules():
        if torchao_qdata(weight := getattr(module, "weight", None)) is not None:  # type: ignore[arg-type]
            if unsupported := torchao_unsupported_reason(weight):
                record.enter("fp8", name, Reason(Code.UNSUPPORTED, unsupported))
        elif not isinstance(module, Fp8Linear | PackedLinear) and (layout := checkpoint_layout(module)):
            found[name] = (module, _if_linear(module, layout))
    refused = {name: why for name, (_, why) in found.items() if isinstance(why, str)}
    expands = bool(refused) and expands_on_first_call(model)
    if expands:
        why = f"its library expands all layers or none, and {next(iter(refused))} needs it"
        found = {name: (module, refused.get(name, why)) for name, (module, _) in found.items()}
    packed = {
        name: _stored(module, own, name) for name, (module, own) in found.items() if isinstance(own, Scheme)
    }
    with all_or_nothing(model):
        if found and not refused:
            drop_idle_offloading(model)
            keep_compressed(model)
        for name, (module, layout) in found.items():
            if isinstance(layout, Scheme):
                own = stored.read(packed.pop(name), layout, name)
                PackedLinear.take_over(module, layout, stored.without_idle_zeros(own, layout))
            elif isinstance(layout, Fp8Layout):
                Fp8Linear.take_over(module, layout)
    for name, (_, layout) in found.items():
        if isinstance(layout, str):
            record.enter("fp8", name, Reason(Code.UNSUPPORTED, layout))
    _enter_layers(model, target, record)
    if refused:
        name, why = next(iter(refused.items()))
        cost = f", which dequantizes them ({growth(_expansion(found.values()))})" if expands else ""
        message = f"quantized layers are left to their library{cost}, first {name}: {why}"
        record.note(Reason(Code.SLOW_PATH, message), warn=True)


def _stored(module: Any, scheme: Scheme, name: str) -> stored.Tensors:
    suffixes, tensors = stored.LAYOUTS[scheme.layout].suffixes, own_tensors(module)
    found = {role: tensors[suffix[1:]].detach() for role, suffix in suffixes.items() if suffix[1:] in tensors}
    stored.validate(found, scheme, (module.out_features, module.in_features), name)
    return found


def _enter_layers(model: nn.Module, target: Target, record: Record) -> None:
    """They may have been loaded for, or prepared for, another GPU."""
    for name, module in model.named_modules():
        if isinstance(module, Fp8Linear):
            with all_or_nothing(module):
                module.use_target(target)
            record.enter("fp8", name)
            if module.layout.wide_inputs:
                record.note(WIDE_INPUTS)
        elif isinstance(module, PackedLinear):
            record.enter(module.scheme.format, name)
            if module.scheme.wide_inputs:
                record.note(WIDE_INPUTS)


def _expansion(found: Iterable[tuple[Any, Any]]) -> int:
    layers = [module for module, _ in found if isinstance(module, nn.Linear)]
    return sum(
        2 * own.in_features * own.out_features - sum(p.nbytes for p in own.parameters()) for own in layers
    )


def _if_linear(module: Any, layout: Fp8Layout | Scheme | str) -> Fp8Layout | Scheme | str:
    """A subclass is run, since it may use its weight in another way."""
    if isinstance(layout, str) or type(module).forward is nn.Linear.forward:
        return layout
    if isinstance(layout, Scheme):
        return f"it is a {type(module).__name__}, which may use its weight in another way"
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
