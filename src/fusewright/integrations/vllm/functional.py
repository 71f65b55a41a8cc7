"""Respells `auto_functionalized_v2`, which names the bases of what an op writes, as the first version."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from fusewright.compat.dispatch import FUNCTIONALIZED, argument_schema, mutated_arguments
from fusewright.graph.nodes import aten, same_shape, value
from fusewright.graph.subgraph import provenance_of
from fusewright.integrations.vllm.patterns import Unsupported


def as_first_version(node: Node) -> Node:
    """Returns the node that takes its place. Raises `Unsupported`, with the graph unchanged."""
    graph = node.graph
    op: Any = node.args[0]
    given: dict[str, Any] = dict(node.kwargs)
    bases, written = given["_all_bases"], mutated_arguments(op)
    indices = [given[f"_{name}_base_index"] for name in written]
    if len(set(indices) - {None}) != len(written):
        raise Unsupported("writes two results into one tensor")
    transposed = [
        _is_transposed(given, name, bases[index]) for name, index in zip(written, indices, strict=True)
    ]

    def call(result: Any, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        made = graph.call_function(target, args, kwargs)
        made.meta = {"val": result} | provenance_of(node)
        return made

    def turned(source: Node, wanted: bool) -> Node:
        return call(value(source).t(), aten.permute.default, source, [1, 0]) if wanted else source

    with graph.inserting_before(node):
        views = [turned(bases[index], wanted) for index, wanted in zip(indices, transposed, strict=True)]
        arguments = {name: given[name] for name, _ in argument_schema(op) if name in given}
        results = (None, *(_like(value(view)) for view in views))
        first = call(results, FUNCTIONALIZED, op, **arguments, **dict(zip(written, views, strict=True)))
        for item in list(node.users):
            position = indices.index(item.args[1] - 1)  # type: ignore[operator]
            result = call(results[position + 1], operator.getitem, first, position + 1)
            item.replace_all_uses_with(turned(result, transposed[position]))
            graph.erase_node(item)
    graph.erase_node(node)
    return first


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _is_transposed(given: dict[str, Any], name: str, base: Node) -> bool:
    """Whether the argument is its base's transpose, as column-major scales are, or else the base itself."""
    if f"_{name}_slice_dim" not in given and f"_{name}_size" not in given:
        return False
    if f"_{name}_size" in given and (whole := value(base)).dim() == 2:
        view = map_arg([given[f"_{name}_{fact}"] for fact in ("size", "stride", "storage_offset")], value)
        size, stride, offset = view
        wanted = (*whole.shape[::-1], *whole.stride()[::-1], whole.storage_offset())
        if same_shape((*size, *stride, offset), wanted):
            return True
    raise Unsupported(f"writes its {name} into part of a tensor")
