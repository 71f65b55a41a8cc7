"""Which linear layers a model calls, on which inputs, and which of them may be touched."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from fusewright.compat.dispatch import tree_map
from fusewright.compat.modules import has_hooks, is_adapter, is_offloaded
from fusewright.dtypes import FLOAT_DTYPES
from fusewright.models.probe import probing, replica
from fusewright.quant.layouts import torchao_qdata
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_linear import PackedLinear
from fusewright.reporting.site import Code, Reason

READ_OUTSIDE = Reason(Code.SKIPPED, "the model uses its weight, or that weight's dtype, outside the layer")
_NOT_CALLED = Reason(Code.UNCHECKED, "the model was not seen to call it; give example_inputs that reach it")
_SIZES = ("shape", "size", "dim", "ndim", "numel")
_LAYOUT = (*_SIZES, "device", "is_cuda", "is_meta", "is_floating_point", "requires_grad", "__hash__")


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Linear
    unsupported: Reason | None
    needs_plain_weight: Reason | None = _NOT_CALLED  # until a run has shown otherwise

    @property
    def stored(self) -> Any:
        """The plain tensor that holds the weight, or `None` if a library has packed that."""
        weight: Any = getattr(self.module, "weight", None)
        qdata = torchao_qdata(weight)
        return weight if qdata is None else qdata


def linear_layers(model: nn.Module, *, weightless: bool = False) -> dict[nn.Module, Layer]:
    plain = [p for _, p in model.named_parameters(remove_duplicate=False) if type(p) is nn.Parameter]
    uses = Counter(map(_address, plain))
    adapters = tuple(f"{name}." for name, module in model.named_modules() if is_adapter(module))

    def unsupported(name: str, module: nn.Linear) -> str | None:
        if name.startswith(adapters) and not name.endswith(".base_layer"):
            return "it belongs to an adapter, and keeps its precision"
        if is_offloaded(module) and not weightless:
            return "its weight is offloaded; load the model onto one device"
        if not hasattr(module, "weight"):
            return "its library holds its weight packed"
        if isinstance(module.weight, DTensor):
            return "it is sharded unevenly, or in a style other than colwise and rowwise"
        if has_hooks(module):
            return "it is hooked; remove the hook"
        if type(module) not in (nn.Linear, Fp8Linear, PackedLinear):
            return f"it is a {type(module).__name__}, which may use its weight in another way"
        if type(module.weight) is not nn.Parameter:
            known = torchao_qdata(module.weight) is not None
            return None if known else f"its weight is a {type(module.weight).__name__}"
        return "its weight is tied to another" if uses[_address(module.weight)] > 1 else None

    layers: dict[nn.Module, Layer] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            why = unsupported(name, module)
            layers[module] = Layer(name, module, Reason(Code.SKIPPED, why) if why else None)
    return layers


def _address(weight: Tensor) -> tuple[torch.device, int]:
    return weight.device, id(weight) if weight.is_meta else weight.data_ptr()


def survey(
    model: nn.Module, layers: dict[nn.Module, Layer], runs: Sequence[Callable[[Any], Any]]
) -> list[list[Layer]]:
    """The layers that read one tensor form a group, in the order of their calls. The rest follow alone.

    The first of `runs` that the model takes is watched. If it takes none, the first one's error is raised.
    """
    with replica(model) as clone:
        return _watched_groups(model, clone, layers, runs)


def _watched_groups(
    model: nn.Module, clone: nn.Module, layers: dict[nn.Module, Layer], runs: Sequence[Callable[[Any], Any]]
) -> list[list[Layer]]:
    errors = []
    twins = zip(model.modules(), clone.modules(), strict=True)
    pairs = {own: layers[module] for module, own in twins if module in layers}
    watcher = _Watcher(pairs, activation_dtype(model))
    for run in runs:
        try:
            with probing(), watcher:
                if isinstance(clone, PreTrainedModel):
                    _ = clone.dtype  # that of its first weight, which any caller may cast to
                run(clone)
        except Exception as error:  # any model may refuse a made-up input
            errors.append(error)
            watcher.inputs.clear()
            watcher.running.clear()
            continue
        groups: dict[int, list[Layer]] = {}
        for own in dict.fromkeys([*watcher.inputs, *pairs]):
            why = READ_OUTSIDE if own in watcher.read else None if own in watcher.inputs else _NOT_CALLED
            groups.setdefault(id(watcher.inputs.get(own, own)), []).append(
                replace(pairs[own], needs_plain_weight=why)
            )
        return list(groups.values())
    raise errors[0]


def activation_dtype(model: nn.Module) -> torch.dtype:
    plain = (
        w.dtype for name, w in model.named_parameters() if w.dtype in FLOAT_DTYPES and "_scale" not in name
    )
    return next(plain, torch.get_default_dtype())


class _Watcher(TorchFunctionMode):
    """Sees each layer's first input, and any use of its weight's values or dtype outside its `forward`."""

    def __init__(self, layers: Iterable[Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs: dict[nn.Module, Any] = {}
        self.read: set[nn.Module] = set()
        self.running: set[nn.Module] = set()
        self._owners = {id(module.weight): module for module in layers if hasattr(module, "weight")}
        self._dtype = dtype
        for module in layers:
            module.register_forward_pre_hook(self._enter, prepend=True)
            module.register_forward_hook(lambda module, *_: self.running.discard(module))

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.running.add(module)
        self.inputs.setdefault(module, args[0] if args else module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        owners = {self._owners.get(id(item)) for item in _operands(args, kwargs)} - self.running - {None}
        if not owners or _is_about_layout(func):
            return func(*args, **kwargs)
        self.read |= cast(set[nn.Module], owners)
        args, kwargs = tree_map(self._plain, (args, kwargs))
        return func(*args, **kwargs)

    def _plain(self, item: Any) -> Any:
        """So that the run goes on as it will once the layer has been expanded."""
        owner = self._owners.get(id(item))
        return owner.expanded(self._dtype) if isinstance(owner, Fp8Linear | PackedLinear) else item


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for item in (*args, *kwargs.values()):
        yield from item if type(item) in (list, tuple) else (item,)


def _is_about_layout(func: Any) -> bool:
    """A property comes as its descriptor's `__get__`."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__ if name == "__get__" else name) in _LAYOUT
