"""Runs a small graph on real tensors: as traced, with another number of rows, or in fp64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusewright.compat.dispatch import tree_map
from fusewright.compiler.graph.nodes import RESHAPES, aten, is_op, operand, shape
from fusewright.compiler.graph.subgraph import same_strides, size_hint


class WrongResult(Exception):
    """What is wrong with a replacement's results."""


def traced_shape(node: Node) -> list[int]:
    return [size_hint(size) for size in shape(node)]


@dataclass(frozen=True)
class Rows:
    """Runs a region that was traced with `traced` rows on `count` rows.

    A region treats all rows alike, so the leading dimensions of each shape can be swapped for others.
    """

    traced: int
    count: int

    def resize(self, sizes: Sequence[int]) -> list[int]:
        if self.count != self.traced:
            for end in range(1, len(sizes) + 1):
                leading = math.prod(sizes[:end])
                if (leading % self.traced == 0) if self.traced else leading == 0:
                    per_row = leading // self.traced if self.traced else 1
                    return [*[1] * (end - 1), per_row * self.count, *sizes[end:]]
        return list(sizes)


def execute(graph: Graph, inputs: Sequence[Any], rows: Rows, *, exact: bool = False) -> list[Tensor]:
    """With `exact`, every floating type is fp64, FP8 included, so nothing is rounded."""
    values = dict(
        zip(graph.find_nodes(op="placeholder"), tree_map(_widen, inputs) if exact else inputs, strict=True)
    )
    for node in graph.nodes:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        if node.op == "output":
            return list(args[0])
        if node.op == "call_function":
            if exact:
                args, kwargs = tree_map(_widen, (args, dict(kwargs)))
            values[node] = _call(node, args, kwargs, rows)
    raise ValueError("the graph has no output")


def _widen(item: Any) -> Any:
    if isinstance(item, torch.dtype) and item.is_floating_point:
        return torch.float64
    return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item


def _call(node: Node, args: Any, kwargs: Any, rows: Rows) -> Any:
    target: Any = node.target
    if is_op(node, aten.full):
        return target(rows.resize(traced_shape(node)), *args[1:], **kwargs)
    if is_op(node, *RESHAPES, aten.expand) and list(args[0].shape) != traced_shape(operand(node)):
        sizes = rows.resize(traced_shape(node))
        return args[0].expand(sizes) if is_op(node, aten.expand) else args[0].reshape(sizes)
    result = target(*args, **kwargs)
    if getattr(target, "namespace", None) == "fusewright":
        _check_contract(target, args, result)
    return result


def _check_contract(op: Any, args: Sequence[Any], outputs: list[Tensor]) -> None:
    """Inductor trusts an op's declared layout, and reuses memory on the promise that nothing aliases."""
    declared = op(*(torch.empty_like(arg, device="meta") if isinstance(arg, Tensor) else arg for arg in args))
    if len(outputs) != len(declared):
        raise WrongResult(f"it returns {len(outputs)} outputs, not {len(declared)}")
    storages = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, Tensor)}
    for index, (output, wanted) in enumerate(zip(outputs, declared, strict=True)):
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype) or not same_strides(output, wanted):
            raise WrongResult(f"output {index} is {_layout(output)}, but is declared as {_layout(wanted)}")
        if output.untyped_storage().data_ptr() in storages:
            raise WrongResult(f"output {index} shares memory with an input or another output")
        storages.add(output.untyped_storage().data_ptr())


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}"
