"""Layers as torch, Transformers, accelerate and PEFT leave them."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def forward_code(model: nn.Module) -> Iterator[Any]:
    """The classes, `forward` functions and hooks that a call of `model` may run."""
    yield from (*_global_forward_pre_hooks.values(), *_global_forward_hooks.values())
    modules = list(model.modules())
    for kind in dict.fromkeys(type(module) for module in modules):
        yield from (kind, kind.forward)
    for module in modules:
        yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if forward := vars(module).get("forward"):
            yield getattr(forward, "__uncompiled__", forward)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: item for name, item in (module._parameters | module._buffers).items() if item is not None}


def stand_in(module: nn.Module, tensors: dict[str, Tensor], children: dict[str, nn.Module]) -> Any:
    """A shallow copy for a trial run: in eval mode, without hooks, and with these tensors and children."""
    twin = copy.copy(module)
    state = vars(twin)
    state |= {name: OrderedDict() for name, item in state.items() if name.endswith("_hooks")}
    state |= {"_parameters": module._parameters | tensors, "_buffers": {}, "training": False}
    state["_parameters"] = module._buffers | state["_parameters"]
    state["_modules"] = module._modules | children
    return twin


def plain_forward(module: nn.Module) -> Callable[..., Any]:
    """The class's `forward` as it was written, without Transformers' choice of an experts implementation."""
    forward: Callable[..., Any] = inspect.unwrap(type(module).forward).__get__(module)
    return forward


def drop_library_forward(module: nn.Module) -> None:
    """Go back to the class's `forward`. Under accelerate's hook, a library's is `_old_forward`."""
    if hasattr(module, "_old_forward"):
        module._old_forward = type(module).forward.__get__(module)
    else:
        vars(module).pop("forward", None)


def is_offloaded(module: nn.Linear) -> bool:
    return module.weight.is_meta or getattr(getattr(module, "_hf_hook", None), "offload", False)


def is_adapter(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", None), nn.Module)
