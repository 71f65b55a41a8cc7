"""Patterns that read like the mathematics: `X / (exp(-X) + 1)`.

Sums and products match in either order, and casts between floating types are stepped over.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusewright.graph.nodes import (
    argument,
    aten,
    behind,
    constant,
    is_float_cast,
    is_op,
    is_tensor,
    is_widening,
)

Bindings = dict[str, Any]


class Pattern(ABC):
    @abstractmethod
    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]: ...

    def match(self, item: Any) -> Bindings | None:
        return next(self.matches(item, {}), None)

    def __add__(self, other: "Pattern | float") -> "Pattern":
        return call(aten.add, self, other) | call(aten.add, other, self)

    def __mul__(self, other: "Pattern | float") -> "Pattern":
        return call(aten.mul, self, other) | call(aten.mul, other, self)

    def __truediv__(self, other: "Pattern | float") -> "Pattern":
        return call(aten.div, self, other)

    def __pow__(self, exponent: float) -> "Pattern":
        return call(aten.pow, self, exponent)

    def __neg__(self) -> "Pattern":
        return call(aten.neg, self)

    def __or__(self, other: "Pattern") -> "Pattern":
        return _Either(self, other)


@dataclass(frozen=True)
class Var(Pattern):
    """Any tensor, behind its exact casts. The same name is the same node."""

    name: str

    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]:
        if is_tensor(item):
            node = behind(item, is_widening)
            if bound.get(self.name, node) is node:
                yield bound | {self.name: node}


@dataclass(frozen=True)
class Num(Pattern):
    """Any constant."""

    name: str

    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]:
        number = constant(item)
        if number is not None and bound.get(self.name, number) == number:
            yield bound | {self.name: number}


@dataclass(frozen=True)
class _Literal(Pattern):
    number: float

    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]:
        found = constant(item)
        if found is not None and math.isclose(found, self.number, rel_tol=1e-6):
            yield bound


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]:
        yield from self.first.matches(item, bound)
        yield from self.second.matches(item, bound)


@dataclass(frozen=True)
class _Call(Pattern):
    op: Any
    operands: tuple[Pattern, ...]

    def matches(self, item: Any, bound: Bindings) -> Iterator[Bindings]:
        if not is_tensor(item):
            return
        node = behind(item, is_float_cast)
        if not is_op(node, self.op) or len(node.args) < len(self.operands):
            return
        if argument(node, "alpha") not in (None, 1) or argument(node, "rounding_mode") is not None:
            return
        partial = [bound]
        for pattern, given in zip(self.operands, node.args, strict=False):
            partial = [more for so_far in partial for more in pattern.matches(given, so_far)]
        yield from partial


def call(op: Any, *operands: Pattern | float) -> Pattern:
    return _Call(op, tuple(item if isinstance(item, Pattern) else _Literal(item) for item in operands))


def at_least(x: Pattern, bound: Pattern | float) -> Pattern:
    return call(aten.clamp_min, x, bound) | call(aten.maximum, x, bound) | call(aten.maximum, bound, x)


def at_most(x: Pattern, bound: Pattern | float) -> Pattern:
    return call(aten.clamp_max, x, bound) | call(aten.minimum, x, bound) | call(aten.minimum, bound, x)
