"""Questions about single nodes. None of them adds a guard on a symbolic size."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.compat.dispatch import FUNCTIONALIZED, argument_schema
from fusewright.dtypes import PLAIN_DTYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type
RESHAPES = (aten.reshape, aten.view, aten.squeeze, aten.unsqueeze)
REDUCTIONS = (aten.mean, aten.sum, aten.amax, aten.amin, aten.max)

Step = Callable[[Node], bool]


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_op(node: object, *ops: Any) -> bool:
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    return getattr(node.target, "overloadpacket", node.target) in ops


def is_our_op(node: Node) -> bool:
    op = node.args[0] if node.target is FUNCTIONALIZED else node.target
    return getattr(op, "namespace", None) == "fusewright"


def is_all_reduce_op(node: Node) -> bool:
    """Any provider's op for an all-reduce and a norm."""
    return is_our_op(node) and str(node.target).startswith("fusewright.all_reduce_")


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def argument(node: Node, name: str) -> Any:
    """An argument by its name in the schema, whether given by position, by keyword or left out."""
    for position, (parameter, default) in enumerate(argument_schema(node.target)):
        if parameter == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)
    return None


def operand(node: Node, position: int = 0) -> Node:
    found = node.args[position]
    assert isinstance(found, Node)
    return found


def same_size(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def width(node: Node) -> Any:
    return shape(node)[-1] if shape(node) else 1


def static_size(size: Any) -> int | None:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def is_single_element(node: Node) -> bool:
    return all(same_size(size, 1) for size in shape(node))


def _is_wide_float(node: Node) -> bool:
    return value(node).dtype in PLAIN_DTYPES


def is_float_cast(node: Node) -> bool:
    """A cast between floating types other than FP8."""
    return is_op(node, CAST) and _is_wide_float(node) and _is_wide_float(operand(node))


def is_widening(node: Node) -> bool:
    """A cast that changes no value."""
    if not is_float_cast(node):
        return False
    before, after = value(operand(node)).dtype, value(node).dtype
    return bool(before == after or before.itemsize < after.itemsize)


def is_narrowing(node: Node) -> bool:
    return is_float_cast(node) and not is_widening(node)


def is_view(node: Node) -> bool:
    """Keeps every element, in row-major order."""
    if is_op(node, aten.expand, aten.slice):
        return same_size(value(node).numel(), value(operand(node)).numel())
    return is_op(node, *RESHAPES, aten.alias, aten.clone)


def is_row_view(node: Node) -> bool:
    return is_view(node) and bool(shape(operand(node))) and same_size(width(node), width(operand(node)))


def is_glue(node: Node) -> bool:
    """Changes a value by rounding at most."""
    return is_view(node) or is_float_cast(node)


def keeps_values(node: Node) -> bool:
    return is_view(node) or is_widening(node)


def keeps_rows(node: Node) -> bool:
    return is_row_view(node) or is_widening(node)


def trail(node: Node, step: Step) -> list[Node]:
    """`node`, then each first operand for as long as `step` allows."""
    nodes = [node]
    while step(nodes[-1]):
        nodes.append(operand(nodes[-1]))
    return nodes


def behind(node: Node, step: Step) -> Node:
    return trail(node, step)[-1]


def ahead(node: Node, step: Step) -> Iterator[Node]:
    """`node`, and everything that it reaches through steps that `step` allows."""
    yield node
    for user in node.users:
        if user.args and user.args[0] is node and step(user):
            yield from ahead(user, step)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def constant(argument: object) -> float | None:
    """The number that an argument is, or that a constant tensor is filled with."""
    if isinstance(argument, int | float):
        return float(argument)
    if not isinstance(argument, Node):
        return None
    node = behind(argument, is_glue)
    if is_op(node, aten.full, aten.scalar_tensor) and isinstance(node.args[-1], int | float):
        return float(node.args[-1])
    return None


def narrowest(nodes: Iterable[Node]) -> torch.dtype:
    """The coarsest rounding that a value meets on its way through `nodes`, and at best fp32."""
    dtypes = [torch.float32, *(value(node).dtype for node in nodes)]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def reduces_last_dim(node: Node) -> bool:
    dims = argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims or []
    rank = len(shape(operand(node)))
    return len(dims) == 1 and dims[0] in (-1, rank - 1)


def is_item(node: Node, index: int) -> bool:
    return is_op(node, operator.getitem) and bool(node.args[1] == index)


def describe(node: Node) -> str:
    return f"%{node.name}"


def nearest_sources(nodes: Iterable[Node], wanted: Step) -> Iterator[Node]:
    """On each path back from `nodes`, the first node that is `wanted`."""
    seen = set(pending := list(nodes))
    while pending:
        if wanted(node := pending.pop()):
            yield node
        else:
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
