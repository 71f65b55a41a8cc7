"""Describes Python values, classes and functions so that another process can tell whether it has the same."""

import enum
import functools
import hashlib
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch

_LITERALS = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))
_PRINTED = (*_LITERALS, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
_PATCHED_BY_DYNAMO = (torch.nn.Module, torch.Tensor)  # at its first compile; torch's version stands for them


class NotPortable(Exception):
    """A value has no meaning outside this process."""


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class Describer:
    """Equal text means equal values and code. It remembers what it has seen, so make one for each use."""

    def __init__(self, tensors: Callable[[torch.Tensor], object] | None = None) -> None:
        """A module stands for its class alone. Its state is for the caller to describe."""
        self._tensors = tensors
        self._seen: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if isinstance(value, _PRINTED):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "a cycle")
            self._seen[id(value)] = (value, digest(self._parts(value)))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            if self._tensors is None:
                raise NotPortable("a tensor is compiled in as a constant")
            return self._tensors(value)
        if isinstance(value, types.ModuleType):
            return value.__name__, _version(value.__name__)
        if isinstance(value, type):
            return [_class_parts(kind) for kind in value.__mro__]
        if isinstance(value, types.FunctionType | types.CodeType):
            return _routine_parts(value)
        if isinstance(value, types.MethodType):
            return self(value.__func__), self(value.__self__)
        if isinstance(value, weakref.ref):
            return self(value())
        if isinstance(value, functools.partial):
            return self(value.func), self(value.args), self(value.keywords)
        if isinstance(value, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return str(value)
        if isinstance(value, types.BuiltinFunctionType):
            return value.__module__, value.__qualname__
        kind = self(type(value))
        if isinstance(value, torch.nn.Module):
            return kind
        if isinstance(value, Mapping):
            return kind, [(self(key), self(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return kind, list(map(self, value))
        if isinstance(value, Set):
            return kind, sorted(map(self, value))
        if hasattr(value, "__dict__"):
            return kind, sorted((name, self(item)) for name, item in vars(value).items())
        if type(value) is not object and " at 0x" in repr(value):
            raise NotPortable(f"it depends on a {type(value).__name__} of this process")
        return kind, type(value) is object or repr(value)


def _version(module: str | None) -> str:
    package = sys.modules.get((module or "").partition(".")[0])
    return str(vars(package).get("__version__")) if package else ""


def _class_parts(kind: type) -> object:
    """Dynamo guards an object's class, but not the methods that it has inlined from it."""
    members = {} if kind in _PATCHED_BY_DYNAMO or kind.__module__ == "builtins" else vars(kind)
    routines = {name: _routine_parts(item) for name, item in members.items()}
    own = sorted((name, parts) for name, parts in routines.items() if parts)
    return kind.__module__, kind.__qualname__, _version(kind.__module__), own


def _routine_parts(item: Any, outer: tuple[Any, ...] = ()) -> list[object]:
    """Its code and literal defaults, and those of the functions that it wraps. Empty for anything else."""
    if isinstance(item, types.CodeType):
        return [_code_digest(item)]
    if isinstance(item, staticmethod | classmethod | property):
        return _routine_parts(item.fget if isinstance(item, property) else item.__func__)
    if not isinstance(item, types.FunctionType) or item in outer:
        return []
    defaults = (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
    held = [cell.cell_contents for cell in item.__closure__ or () if cell != types.CellType()]
    return [
        _code_digest(item.__code__),
        _version(item.__globals__.get("__name__")),
        [repr(value) for value in (*defaults, *held) if isinstance(value, _LITERALS)],
        *(_routine_parts(value, (*outer, item)) for value in held),
    ]


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> str:
    constants = [
        _code_digest(item)
        if isinstance(item, types.CodeType)
        else sorted(map(repr, item))
        if isinstance(item, frozenset)
        else repr(item)
        for item in code.co_consts
    ]
    names = (code.co_names, code.co_varnames, code.co_freevars)
    return digest(code.co_code, code.co_exceptiontable, constants, names)
