"""An op whose reference is too slow to trace is one node of a graph, run by torch until it is fused."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_args

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.nodes import is_item
from fusewright.ops.dispatch import ProviderLike, dispatch, is_traced, needs_gradients
from fusewright.ops.region import Plan, Region, switched_off
from fusewright.ops.spec import Spec, register_op
from fusewright.target import detect_target

_SCHEMA_TYPES: dict[Any, str] = {int: "int", float: "float", bool: "bool", torch.dtype: "ScalarType"}


class Traced:
    """The node's arguments are the op's operands, and then the fields of its spec.

    It changes no operand. The new values of those that the op updates are its last outputs.
    """

    def __init__(
        self,
        kind: Any,
        library: Callable[..., list[Tensor]] = lambda spec, _, *operands: spec.reference(*operands),
        *,
        ends_layer: bool = False,
        switch: str | None = None,
    ) -> None:
        """`library` is like a launcher. `ends_layer` lets a deep graph be split after the node.

        The default `switch` is named after the op's part.
        """
        self._kind, self.ends_layer, self._is_list = kind, ends_layer, kind.outputs is not Spec.outputs
        self._switch = switch
        self._paths, types = zip(*_fields(kind), strict=True)
        options = ", ".join(f"{own} {'_'.join(path)}" for path, own in zip(self._paths, types, strict=True))

        def run(spec: Spec, *operands: Any) -> list[Tensor]:
            return library(spec, detect_target(operands[0].device), *operands)

        def fake(spec: Spec, *operands: Any) -> list[Tensor]:
            return [*spec.allocate(*operands), *(x.new_empty(x.shape) for x in _updated(spec, operands))]

        arguments = f"{kind.operands.replace('(a!)', '')}, {options}"
        self.op = register_op(kind.op, arguments, self._is_list, self.as_call, run, fake)

    def __call__(self, spec: Spec, operands: tuple[Any, ...], provider: ProviderLike = None) -> Any:
        """The op's outputs. An inference graph gets the node, for the pass to find."""
        if not is_traced() or needs_gradients(operands):
            copies = [x.clone(memory_format=torch.contiguous_format) for x in _updated(spec, operands)]
            return dispatch(spec, (*operands[: len(operands) - spec.mutated], *copies), provider) + copies
        result = self.op(*operands, *self.options(spec))
        return result if self._is_list else [result]

    def options(self, spec: Spec) -> list[Any]:
        return [functools.reduce(getattr, path, spec) for path in self._paths]

    def as_call(self, *arguments: Any) -> tuple[Any, tuple[Any, ...]]:
        """The spec and operands that the node's arguments stand for."""
        count = len(self._paths)
        return _built(self._kind, iter(arguments[-count:])), arguments[:-count]

    def match(self, config: Config, node: Node) -> Plan | None:
        """The node alone."""
        if node.target is not self.op:
            return None
        spec, operands = self.as_call(*node.args)
        results = {node: "out"}
        if self._is_list:
            results = {
                own: name for own in node.users for i, name in enumerate(spec.outputs) if is_item(own, i)
            }
        anchors = tuple(results)[:1]
        if not config.enabled(switch := self._switch or f"fuse_{spec.parts[0]}"):
            return Plan(anchors, spec.parts, declined=switched_off(switch))
        return Plan(anchors, spec.parts, (Region(spec, operands, results),))


def _updated(spec: Spec, operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return operands[len(operands) - spec.mutated :]


def _fields(kind: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each one's path and schema type. Optional dataclasses, which only the pass adds, must come last."""
    for field in fields(kind):
        base, *others = get_args(field.type) or [field.type]
        if is_dataclass(field.type):
            yield from (((field.name, *path), own) for path, own in _fields(base))
        elif not is_dataclass(base):
            yield (field.name,), _SCHEMA_TYPES.get(base, "str") + "?" * (type(None) in others)


def _built(kind: Any, values: Iterator[Any]) -> Any:
    return kind(
        *[_built(f.type, values) if is_dataclass(f.type) else next(values, None) for f in fields(kind)]
    )
