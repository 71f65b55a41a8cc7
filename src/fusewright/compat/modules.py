"""Layers as torch, Transformers, accelerate and PEFT leave them."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fusewright.dtypes import is_fp8

GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its children and its parameters, live."""
    return module._modules, module._parameters


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> bool:
    return hook in module._state_dict_hooks.values()


def apply_keeping_dtypes(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    """`Module._apply`, behind `to` and its like. FP8 weights and their scales move, but are not cast."""
    packed = {id(item) for name, item in own_tensors(module).items() if is_fp8(item.dtype) or "scale" in name}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in packed:
            return convert(tensor)
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
        bits = convert(tensor.view(integers))
        # `Module.type` casts integers too.
        return bits.view(tensor.dtype) if bits.dtype == integers else tensor.to(bits.device)

    converted: nn.Module = nn.Module._apply(module, move, recurse)
    return converted


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: item for name, item in {**module._parameters, **module._buffers}.items() if item is not None
    }


def stand_in(module: nn.Module, tensors: dict[str, Tensor], children: dict[str, nn.Module]) -> Any:
    """A shallow copy for a probe: in eval mode, without hooks, and with these tensors and children."""
    clone = copy.copy(module)
    state = vars(clone)
    state |= {name: OrderedDict() for name, item in state.items() if name.endswith("_hooks")}
    state |= {"_parameters": module._parameters | tensors, "_buffers": {}, "training": False}
    state["_parameters"] = module._buffers | state["_parameters"]
    state["_modules"] = module._modules | children
    return clone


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
    is_meta = any(weight.is_meta for weight in module.parameters(recurse=False))
    return is_meta or getattr(getattr(module, "_hf_hook", None), "offload", False)


def is_adapter(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", None), nn.Module)
