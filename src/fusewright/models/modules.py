"""Changing modules atomically, and telling known code from foreign code."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_HOOKING_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "compressed_tensors", "fusewright")
_PURE_LIBRARIES = ("torch", "transformers", "peft", "kernels", "fusewright")  # `kernels` wraps layers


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
