"""Copies a function of a Transformers model, so that it calls others in place of some of its module's."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Function = Callable[..., Any]


def called_names(function: Function) -> set[str]:
    """The globals that it uses, directly or through its module's helpers."""
    inner = _definition(function)
    if inner is None:
        return set()
    scope, names, pending = inner.__globals__, set[str](), [inner]
    while pending:
        new = set(pending.pop().__code__.co_names).intersection(scope) - names
        names |= new
        helpers = filter(None, (_definition(scope[name]) for name in new))
        pending += [helper for helper in helpers if helper.__globals__ is scope]
    return names


def rebound(function: Function, replacements: Mapping[str, Function]) -> Function:
    """Each replacement is given the function that it replaces, as its first argument."""
    original = inspect.unwrap(function).__globals__
    # With `__name__`, Dynamo would read the globals from the module of that name.
    scope = {name: item for name, item in original.items() if name != "__name__"}
    for name in called_names(function):
        if name in replacements:
            scope[name] = functools.partial(replacements[name], original[name])
        elif called_names(original[name]).intersection(replacements):
            scope[name] = _in_scope(_behind_hub_layer(original[name]), scope)
    return _in_scope(function, scope)


def _behind_hub_layer(item: Any) -> Any:
    """With the `kernels` package, a function that the hub may replace is a layer that calls it."""
    if isinstance(item, nn.Module) and hasattr(item, "kernel_layer_name"):
        return inspect.getclosurevars(type(item).forward).nonlocals.get("func")
    return item


def _definition(item: Any) -> Any:
    item = _behind_hub_layer(item)
    return inner if inspect.isfunction(item) and inspect.isfunction(inner := inspect.unwrap(item)) else None


def _in_scope(function: Any, scope: dict[str, Any]) -> Function:
    """Its decorators stay around it."""
    closure = function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        copy, scope = types.CellType(_in_scope(inner, scope)), function.__globals__
        closure = tuple(copy if cell.cell_contents is inner else cell for cell in closure)
    result = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
