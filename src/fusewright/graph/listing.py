"""A graph as text."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusewright.dtypes import dtype_name
from fusewright.graph.nodes import describe
from fusewright.graph.provenance import calling_frame


class Verbatim(str):
    """Stands without quotes in a list of arguments."""

    def __repr__(self) -> str:
        return str(self)


def arguments(args: Any, kwargs: Any) -> str:
    return ", ".join([*map(repr, args), *(f"{name}={item!r}" for name, item in kwargs.items())])


def op_name(node: Node) -> str:
    if node.op != "call_function":
        return f"the graph's {'output' if node.op == 'output' else 'input'}"
    target: Any = node.target
    return str(getattr(target, "overloadpacket", None) or target.__name__)


def source_line(node: Node) -> str | None:
    frame = calling_frame(node, innermost=True)
    return frame[0] if frame else None


def listing(graph: Graph, *, with_lines: bool = False) -> str:
    """One line for each node, under the name that a reason calls it by."""
    lines = []
    for node in graph.nodes:
        given = arguments(*map_arg((node.args, node.kwargs), lambda source: Verbatim(describe(source))))
        fake = node.meta.get("val")
        kind = f": {dtype_name(fake.dtype)}{list(fake.shape)}" if isinstance(fake, Tensor) else ""
        call = f" = {op_name(node)}({given})" if node.op == "call_function" else ""
        where = f"  # {line}" if with_lines and (line := source_line(node)) else ""
        lines.append(f"return {given}" if node.op == "output" else f"{describe(node)}{kind}{call}{where}")
    return "\n".join(lines) + "\n"
