"""What every op's definition offers."""

import dataclasses
import functools
import json
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fusewright.dtypes import dtype_name
from fusewright.target import Target

TorchOp = Callable[..., Any]  # one of `torch.ops.fusewright`


def working_dtype(x: Tensor, out_dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes that a reference computes in and returns. An fp64 input asks for an exact result."""
    return (x.dtype, x.dtype) if x.dtype == torch.float64 else (torch.float32, out_dtype)


def on_one_device(**operands: Sequence[Tensor | None]) -> None:
    placed = [(name, t.device) for name, tensors in operands.items() for t in tensors if t is not None]
    first, home = placed[0]
    for name, device in placed:
        if device != home:
            raise ValueError(f"{name} is on {device}, but {first} is on {home}")


class Spec(ABC):
    """The compile-time options of one op, as a frozen dataclass.

    A spec travels in the graph as JSON, so that cached code means the same in the next process.
    """

    op: ClassVar[str]
    operands: ClassVar[str]  # the tensor arguments, in torch's schema language
    mutated: ClassVar[int] = 0  # how many of the last operands are updated; they are the last outputs too
    reduces: ClassVar[bool] = True  # each value of "out" sums a row, so its error is a draw of chance

    @property
    def parts(self) -> tuple[str, ...]:
        """The names under which the report lists this op."""
        return (self.op,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out",)

    @abstractmethod
    def validate(self, *operands: Any) -> None:
        """Raise `ValueError`, naming the argument, unless the operands fit."""

    @abstractmethod
    def allocate(self, *operands: Any) -> list[Tensor]:
        """The new outputs, uninitialized, with the shapes and strides that every provider must return."""

    @abstractmethod
    def reference(self, *operands: Any) -> list[Tensor]:
        """The definition, rounding points included."""

    def run_reference(self, *operands: Any) -> list[Tensor]:
        """The definition as the op runs it: mutated operands are updated, and only the rest is returned."""
        results = self.reference(*operands)
        for index in range(-self.mutated, 0):
            operands[index].copy_(results[index])
        return results[: len(results) - self.mutated]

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


@dataclass(frozen=True)
class Call:
    """One use of an op. While compiling, operands are fake tensors whose token count may be symbolic."""

    spec: Spec
    operands: tuple[Any, ...]
    target: Target

    @property
    def device(self) -> torch.device:
        device: torch.device = self.operands[0].device
        return device


def register_op(
    name: str,
    arguments: str,
    is_list: bool,
    as_call: TorchOp,
    run: TorchOp,
    fake: TorchOp = lambda spec, *operands: spec.allocate(*operands),
) -> Any:
    """As `torch.ops.fusewright.<name>`. `as_call` turns its arguments into the spec and operands of `run`."""

    def called(work: TorchOp, *given: Any) -> Any:
        spec, operands = as_call(*given)
        spec.validate(*operands)
        outputs = work(spec, *operands)
        return outputs if is_list else outputs[0]

    qualified, schema = f"fusewright::{name}", f"({arguments}) -> Tensor{'[]' * is_list}"
    # Every provider takes any strides, so Inductor need not copy an operand to restore them.
    torch.library.define(qualified, schema, tags=torch.Tag.flexible_layout)
    torch.library.impl(qualified, "CompositeExplicitAutograd", lambda *given: called(run, *given))
    torch.library.register_fake(qualified, lambda *given: called(fake, *given))
    return getattr(torch.ops.fusewright, name).default
