"""The all-reduce behind a norm's input. Functional, in-place and DTensor collectives all arrive as one op."""

from dataclasses import dataclass, replace

from torch.fx import Node

from fusewright.compat.distributed import is_all_reduce, is_wait
from fusewright.graph.nodes import (
    aten,
    behind,
    describe,
    is_op,
    is_row_view,
    keeps_rows,
    keeps_values,
    only_user,
    operand,
    same_shape,
    same_size,
    shape,
    trail,
    value,
    width,
)
from fusewright.graph.pattern import Var
from fusewright.reporting.site import Code, Reason

_SUM = Var("a") + Var("b")


@dataclass(frozen=True)
class AllReduceMatch:
    collectives: tuple[Node, ...]  # one, or two whose results are added, as routed and shared experts' are
    total: Node
    bias: Node | None = None
    unsupported: Reason | None = None

    @property
    def shares(self) -> tuple[Node, Node | None]:
        first, *others = map(operand, self.collectives)
        return first, others[0] if others else None

    @property
    def group(self) -> str:
        return str(self.collectives[0].args[2])


def recognize_all_reduce(term: Node) -> AllReduceMatch | None:
    """`term` as `sum(x) + sum(second) + bias`, in which only the first is needed."""
    node = behind(term, keeps_rows)
    if is_wait(node):
        return _single(node)
    terms = _SUM.match(node) if is_op(node, aten.add) else None
    if terms is None or any(value(side).dtype != value(node).dtype for side in terms.values()):
        return None
    for rows, other in (terms.values(), reversed(terms.values())):
        bias = behind(other, keeps_values)
        is_bias = same_shape(shape(bias), [width(node)]) and same_size(width(other), width(node))
        if is_bias and same_shape(shape(rows), shape(node)) and not is_wait(bias):
            found = recognize_all_reduce(rows)
            return replace(found, bias=bias) if found and found.bias is None else None
    return _pair(node, *terms.values())


def _single(wait: Node) -> AllReduceMatch | None:
    path = trail(wait, is_wait)
    collective, unsupported = path[-1], None
    if not is_all_reduce(collective):
        return None
    if collective.args[1] != "sum":
        unsupported = Reason(Code.UNSUPPORTED, f"{describe(collective)} is a {collective.args[1]}, not a sum")
    elif not all(map(only_user, path[1:])):
        unsupported = Reason(Code.INTERMEDIATE_USED, f"{describe(collective)} is awaited in several places")
    return AllReduceMatch((collective,), wait, unsupported=unsupported)


def _pair(add: Node, *sides: Node) -> AllReduceMatch | None:
    paths = [trail(side, is_row_view) for side in sides]
    first, second = (_single(path[-1]) if is_wait(path[-1]) else None for path in paths)
    if first is None or second is None or not same_shape(*map(shape, sides)):
        return None
    unsupported = first.unsupported or second.unsupported
    names = " and ".join(describe(found.collectives[0]) for found in (first, second))
    if first.group != second.group:
        unsupported = Reason(Code.UNSUPPORTED, f"{names} run over different groups")
    elif first.total is second.total or not all(only_user(node) for path in paths for node in path):
        unsupported = Reason(Code.INTERMEDIATE_USED, f"{names} cannot become one, since each is needed alone")
    return AllReduceMatch((*first.collectives, *second.collectives), add, unsupported=unsupported)
