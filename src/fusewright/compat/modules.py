"""Layers as torch, Transformers, accelerate and PEFT leave them."""

import contextlib
import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_HOOKING_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "compressed_tensors", "fusewright")
_PURE_LIBRARIES = ("torch", "transformers", "peft", "kernels", "fusewright")  # `kernels` wraps layers
GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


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
    packed = {id(item) for name, item in own_tensors(module).items() if item.itemsize == 1 or "scale" in name}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in packed:
            return convert(tensor)
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
        bits = convert(tensor.view(integers))
        return (
            bits.view(tensor.dtype) if bits.dtype == integers else tensor.to(bits.device)
        )  # `type` casts all

    converted: nn.Module = nn.Module._apply(module, move, recurse)
    return converted


def own_state(module: nn.Module) -> dict[str, Any]:
    """Its attributes, with copies of the tables that hold its tensors, children and hooks."""
    tables = (dict, OrderedDict, set)
    return {name: item.copy() if type(item) in tables else item for name, item in vars(module).items()}


@contextlib.contextmanager
def all_or_nothing(root: nn.Module) -> Iterator[None]:
    """Any exception, Ctrl-C included, puts the modules back as they were. Tensors' values are not saved."""
    modules = [(module, type(module), dict(vars(module)), own_state(module)) for module in root.modules()]
    weights = [(weight, weight.data) for weight in root.parameters() if type(weight) is nn.Parameter]
    try:
        yield
    except BaseException:
        for module, kind, attributes, contents in modules:
            module.__class__, module.__dict__ = kind, attributes
            for name, item in attributes.items():
                if item is not contents[name]:  # hooks' handles refer to the table itself
                    item.clear()
                    item.update(contents[name])
        for weight, data in weights:
            weight.data = data
        raise


def is_users_hook(hook: Any) -> bool:
    """A library's hook is part of how the model computes."""
    return origin(hook)[0].partition(".")[0] not in _HOOKING_LIBRARIES


def origin(code: Any) -> tuple[str, str]:
    """The module that defines a callable or class, and its name there."""
    if isinstance(code, functools.partial):
        return origin(code.func)
    if inspect.ismethod(code):
        return origin(code.__func__)
    if inspect.isfunction(code):  # `functools.wraps` gives a wrapper another's names
        return code.__globals__.get("__name__", ""), code.__code__.co_qualname
    kind = code if isinstance(code, type) else type(code)
    return kind.__module__, kind.__qualname__


def foreign_code(objects: Iterable[Any]) -> str | None:
    """The name of one that may have side effects on a model, or that holds a function that may."""
    for item in objects:
        held = () if isinstance(item, type) else getattr(item, "__dict__", {}).values()
        for code in (item, *(x for x in held if inspect.isroutine(x) or isinstance(x, functools.partial))):
            module, name = origin(code)
            if module.partition(".")[0] not in _PURE_LIBRARIES:
                return f"{module}.{name}"
    return None


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: item for name, item in {**module._parameters, **module._buffers}.items() if item is not None
    }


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
    is_meta = any(weight.is_meta for weight in module.parameters(recurse=False))
    return is_meta or getattr(getattr(module, "_hf_hook", None), "offload", False)


def is_adapter(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", None), nn.Module)
