"""Small graphs that stand beside the real one: cutting them out, building them and splicing them in."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusewright.compat.inductor import faking
from fusewright.graph.nodes import CAST, aten, is_tensor, same_shape, same_size, shape, static_size, value
from fusewright.graph.order import TURN

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "mutation_region_id", TURN)


def between(inputs: Collection[Node], outputs: Iterable[Node]) -> list[Node]:
    """The nodes that compute `outputs` from `inputs`, operands first. Symbolic sizes are left out."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found and node not in inputs and not isinstance(value(node), torch.SymInt):
            for source in node.all_input_nodes:
                visit(source)
            found[node] = None

    for output in outputs:
        visit(output)
    return list(found)


class Builder:
    """A graph over copies of `inputs`, in which every node carries its fake value."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.graph = Graph()
        self.copies = {node: self.graph.placeholder(f"input{i}") for i, node in enumerate(inputs)}
        for node, copy in self.copies.items():
            copy.meta["val"] = value(node)
        self._inputs = list(self.copies.values())

    def copy(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        with faking([value(source) for source in self._inputs]):
            node.meta["val"] = target(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def item(self, node: Node, index: int) -> Node:
        return self.call(operator.getitem, node, index)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        if same_shape(shape(node), sizes):
            return node
        arguments = [self._size(size) for size in sizes]
        if arguments.count(-1) > 1:
            raise LookupError(f"the sizes {list(sizes)} are not known where the op runs")
        return self.call(aten.reshape.default, node, arguments)

    def conform(self, node: Node, wanted: torch.Tensor, *, keep_strides: bool) -> Node:
        """`node` with the shape, dtype and strides of the value that it stands in for."""
        node = self.reshape(node, wanted.shape)
        if value(node).dtype != wanted.dtype:
            node = self.call(CAST.default, node, wanted.dtype)
        if not keep_strides or same_strides(value(node), wanted):
            return node
        order = sorted(range(wanted.dim()), key=lambda dim: -size_hint(wanted.stride(dim)))
        node = self.call(aten.permute.default, node, order)
        node = self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, node, [order.index(dim) for dim in range(wanted.dim())])

    def finish(self, outputs: Iterable[Node]) -> Graph:
        self.graph.output(tuple(outputs))
        return self.graph

    def _size(self, size: Any) -> int | Node:
        if (known := static_size(size)) is not None:
            return known
        for source in self._inputs:
            if not is_tensor(source):
                if same_size(value(source), size):
                    return source
                continue
            for dim, candidate in enumerate(shape(source)):
                if same_size(candidate, size):
                    return self.call(aten.sym_size.int, source, dim)
        return -1


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    pairs = zip(a.shape, a.stride(), b.stride(), strict=True)
    return same_size(a.numel(), 0) or all(same_size(size, 1) or same_size(x, y) for size, x, y in pairs)


def size_hint(size: Any) -> int:
    """The size as traced. One that depends on data gets a small value from its range."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    shape_env, expression = size.node.shape_env, size.node.expr
    hints = shape_env.backed_var_to_val
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in expression.free_symbols}
    return int(expression.subs({s: hints.get(s, max(r.lower, min(r.upper, 8))) for s, r in ranges.items()}))


def provenance_of(node: Node) -> dict[str, Any]:
    """The part of its `meta` that whatever replaces a node inherits."""
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}


def splice(replacement: Graph, inputs: Sequence[Node], replaced: Sequence[Node], anchor: Node) -> None:
    """Put `replacement` in place of `replaced`. The caller sorts the graph when it has finished."""
    graph = anchor.graph
    obsolete = between(inputs, replaced)
    copies = dict(zip(replacement.find_nodes(op="placeholder"), inputs, strict=True))
    provenance = provenance_of(anchor)
    with graph.inserting_before(anchor):
        results: Any = graph.graph_copy(replacement, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta.update(provenance)
    for old, new in zip(replaced, results, strict=True):
        new.meta.update(provenance_of(old))
        old.replace_all_uses_with(new)
    for node in reversed(obsolete):
        if not node.users:
            graph.erase_node(node)
