"""Gives a model's recurrent layers and their gated norms a `forward` that calls our ops."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import Cache

from fusewright.compat.cache import scan_states
from fusewright.compat.modules import own_tensors, plain_forward, stand_in
from fusewright.compat.rebind import called_names, rebound
from fusewright.dtypes import relative_error
from fusewright.models.probe import probe_tokens, probing, replica
from fusewright.ops.gated_norm.op import NORM_AND_GATE
from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.inputs import Noise
from fusewright.ops.scan.match import SCAN
from fusewright.ops.scan.spec import ScanOperands
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.recurrent import REAL_TOKENS, REPLACEMENTS

_TOLERANCE = 1e-5


class _Rebound:
    """A class's `forward` on our ops. It is pickled as that class."""

    def __init__(self, kind: Any) -> None:
        self._kind, self.forward = kind, rebound(kind.forward, REPLACEMENTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebound, (self._kind,)


@functools.cache
def _rebound(kind: Any) -> _Rebound:
    return _Rebound(kind)


@functools.cache
def _replaced_names(forward: Callable[..., Any]) -> set[str]:
    return called_names(forward).intersection(REPLACEMENTS)


def recurrent_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if _replaced_names(type(module).forward)}


def has_other_scans(model: Any) -> bool:
    """Whether any recurrent state comes from other code than our op, or from one that cannot skip padding."""
    if not recurrent_layers(model) or (tokens := probe_tokens(model)) is None:
        return False
    try:
        with replica(model) as clone, probing(), _ScanCounter() as counter:
            output = clone(
                input_ids=tokens, use_cache=True, return_dict=True, **{REAL_TOKENS: tokens.new_full([1], 2)}
            )
    except Exception:  # any model may refuse a made-up input
        return True
    caches = (item for item in output.values() if isinstance(item, Cache))
    return counter.count < sum(len(scan_states(layer)) for cache in caches for layer in cache.layers)


class _ScanCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is SCAN.op:
            self.count += ScanOperands(*SCAN.as_call(*args)[1]).real is not None
        return func(*args, **kwargs or {})


def use_ops(model: nn.Module) -> dict[tuple[str, str], Reason]:
    """Returns why each path's part stays as it is."""
    kept = {}
    for path, layer in recurrent_layers(model).items():
        if "forward" in vars(layer) and not _is_ours(layer):
            kept[path, "conv"] = Reason(Code.SKIPPED, "its forward has been replaced")
            continue
        layer.forward = functools.partial(_layer_forward, layer, _rebound(cast(Any, type(layer))))
        for name, norm in layer.named_children():
            if _may_be_gated_norm(norm):
                if spec := _identify_norm(norm):
                    norm.forward = functools.partial(_norm_forward, norm, spec)
                else:
                    kept[f"{path}.{name}", "gated_norm"] = Reason(
                        Code.UNRECOGNIZED, "it computes no gated RMSNorm that the op has"
                    )
    return kept


def use_own_code(model: nn.Module) -> None:
    for module in filter(_is_ours, model.modules()):
        del module.forward


def _is_ours(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) in (_layer_forward, _norm_forward)


def _trains(module: nn.Module) -> bool:
    return module.training or torch.is_grad_enabled()


def _layer_forward(layer: nn.Module, ours: _Rebound, *args: Any, **kwargs: Any) -> Any:
    forward: Callable[..., Any] = type(layer).forward if _trains(layer) else ours.forward
    return forward(layer, *args, **kwargs)


def _norm_forward(norm: Any, spec: GatedNormSpec, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    if gate is None or gate.shape != hidden_states.shape or _trains(norm):
        return type(norm).forward(norm, hidden_states, gate)
    return NORM_AND_GATE(spec, (hidden_states, gate, norm.weight))[0]


def _may_be_gated_norm(module: Any) -> bool:
    tensors, code = own_tensors(module), plain_forward(module).__code__
    is_free = "forward" not in vars(module) or _is_ours(module)
    return is_free and code.co_argcount == 3 and list(tensors) == ["weight"] and tensors["weight"].dim() == 1


def _identify_norm(module: Any) -> GatedNormSpec | None:
    """The rows are so small that epsilon shows."""
    noise, width = Noise(0), module.weight.shape[0]
    x, gate, weight = noise.normal([1, 2, width]) / 256, noise.normal([1, 2, width]), noise.weight([width])
    try:
        expected = plain_forward(stand_in(module, {"weight": weight}, {}))(x, gate)
    except Exception:  # any module may refuse a made-up input
        return None
    fits = (
        spec
        for spec in _norm_kinds(module, width)
        if relative_error(spec.reference(x, gate, weight)[0], expected) < _TOLERANCE
    )
    return next(fits, None) if expected.shape == x.shape else None


def _norm_kinds(module: Any, width: int) -> Iterator[GatedNormSpec]:
    """The module's own numbers are tried as epsilon, and as the size or number of groups."""
    numbers = vars(module).values()
    divisors = [n for n in numbers if type(n) is int and n > 0 and width % n == 0]
    groups = dict.fromkeys([width, *divisors, *(width // n for n in divisors)])
    epsilons = [number for number in numbers if type(number) is float]
    return itertools.starmap(GatedNormSpec, itertools.product(epsilons, groups, (False, True), (True, False)))
