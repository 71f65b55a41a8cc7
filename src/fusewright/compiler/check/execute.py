"""Runs a small graph on real tensors: as traced, with another number of rows, or in fp64."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusewright.compat.dispatch import FUNCTIONALIZED, mutated_arguments, tree_leaves, tree_map
from fusewright.compat.distributed import is_all_reduce, is_wait, named_group
from fusewright.compiler.check.exact import exact_product, widened
from fusewright.graph.alignment import aligned, aligns_rows
from fusewright.graph.nodes import RESHAPES, aten, is_all_reduce_op, is_op, is_our_op, is_view, operand
from fusewright.graph.subgraph import same_strides
from fusewright.ops.all_reduce.spec import AllReduceSpec, synthetic_sum
from fusewright.ops.inputs import Rows, traced_shape


class WrongResult(Exception):
    """What is wrong with a replacement's results."""


def execute(
    graph: Graph, inputs: Sequence[Any], rows: Rows | None, *, exact: bool = False, rehearsal: int = 0
) -> list[Tensor]:
    """With `exact`, every floating type is fp64, FP8 included, so nothing is rounded.

    Nothing is communicated: a rank that hit the compile cache would never join in.
    """
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        if node.op == "output":
            return list(args[0])
        if node.op != "call_function":
            continue
        if rows and aligns_rows(node):  # its sizes are those of the traced row count
            source = values[operand(operand(node))]
            count = source.shape[1]
            values[node] = F.pad(source.contiguous(), (0, aligned(count) - count))[:, :count]
            continue
        if exact and (result := exact_product(node, values)) is not None:
            values[node] = result
            continue
        if exact and not is_op(node, aten.permute):  # a weight is too large to widen whole
            args, kwargs = tree_map(widened, (args, dict(kwargs)))
        if is_all_reduce_op(node):
            args = (*args[:-1], replace(AllReduceSpec.decode(args[-1]), rehearsal=rehearsal).encode())
        values[node] = _call(node, args, kwargs, rows)
    raise ValueError("the graph has no output")


def _call(node: Node, args: Any, kwargs: Any, rows: Rows | None) -> Any:
    target: Any = node.target
    if is_wait(node):
        return args[0]
    if is_all_reduce(node):
        return synthetic_sum(args[0], named_group(args[2]).size())
    if rows and is_op(node, aten.full):
        return target(rows.resize(traced_shape(node)), *args[1:], **kwargs)
    reshapes = is_op(node, *RESHAPES, aten.expand) or (is_op(node, aten.slice) and is_view(node))
    if rows and reshapes and list(args[0].shape) != traced_shape(operand(node)):
        sizes = rows.resize(traced_shape(node))
        if sizes[-1:] == traced_shape(operand(node))[-1:]:  # a test case may have cut an output head
            sizes[-1:] = args[0].shape[-1:]
        return args[0].expand(sizes) if is_op(node, aten.expand) else args[0].reshape(sizes)
    if not rows and is_op(node, aten.reshape, aten.view, aten.expand) and isinstance(args[0], Tensor):
        return target(args[0], _following(traced_shape(operand(node)), traced_shape(node), args[0].shape))
    if target is FUNCTIONALIZED:
        copies = {name: kwargs[name].clone() for name in mutated_arguments(args[0])}
        given = dict(kwargs) | copies
        result = _call_ours(args[0], list(given.values())) if is_our_op(node) else args[0](**given)
        return result, *copies.values()
    return _call_ours(target, args) if is_our_op(node) else target(*args, **kwargs)


def _following(source: list[int], result: list[int], given: Sequence[int]) -> list[int]:
    """The leading dimensions that a reshape keeps take the sizes that a test case gave them."""
    kept = len(list(itertools.takewhile(bool, map(operator.eq, source, result))))
    return [*given[:kept], *result[kept:]]


def _call_ours(op: Any, args: Sequence[Any]) -> Any:
    """Inductor trusts an op's declared layout, and reuses memory on the promise that nothing aliases."""
    result = op(*args)
    outputs = tree_leaves(result)
    declared = tree_leaves(op(*tree_map(_without_data, args)))
    if len(outputs) != len(declared):
        raise WrongResult(f"it returns {len(outputs)} outputs, not {len(declared)}")
    storages = {arg.untyped_storage().data_ptr() for arg in tree_leaves(args) if isinstance(arg, Tensor)}
    for index, (output, wanted) in enumerate(zip(outputs, declared, strict=True)):
        if (output.shape, output.dtype) != (wanted.shape, wanted.dtype) or not same_strides(output, wanted):
            raise WrongResult(f"output {index} is {_layout(output)}, but is declared as {_layout(wanted)}")
        if output.untyped_storage().data_ptr() in storages:
            raise WrongResult(f"output {index} shares memory with an input or another output")
        storages.add(output.untyped_storage().data_ptr())
    return result


def _without_data(item: Any) -> Any:
    return torch.empty_like(item, device="meta") if isinstance(item, Tensor) else item


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}"
