"""What every op's definition offers."""

import dataclasses
import functools
import json
import types
import typing
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Spec(ABC):
    """The compile-time options of one op, as a frozen dataclass.

    A spec travels in the graph as JSON, so that cached code means the same in the next process.
    """

    op: ClassVar[str]
    operands: ClassVar[str]  # the tensor arguments, in torch's schema language

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The names under which the report lists this op."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""

    @abstractmethod
    def validate(self, *operands: Any) -> None:
        """Raise `ValueError`, naming the argument, unless the operands fit."""

    @abstractmethod
    def allocate(self, *operands: Any) -> list[Tensor]:
        """Uninitialised outputs, with the shapes and strides that every provider must return."""

    @abstractmethod
    def reference(self, *operands: Any) -> list[Tensor]:
        """The definition, rounding points included."""

    def encode(self) -> str:
        return json.dumps(_encode(self), separators=(",", ":"))

    @classmethod
    @functools.cache
    def decode(cls, text: str) -> Self:
        return typing.cast(Self, _decode(cls, json.loads(text)))


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        changed = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default]
        return {name: _encode(getattr(value, name)) for name in changed}
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def _decode(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    if kind is torch.dtype:
        return getattr(torch, value)
    if isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _decode(hints[name], item) for name, item in value.items()})
    return value
