"""Cuts a traced model into subgraphs, so that the layers that repeat are compiled once.

Each cut follows an attention or a recurrence's norm, whose result no region reads. So a subgraph holds the
end of one layer and the start of the next, and the fusions that span two layers stay whole.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusewright.compat import traced
from fusewright.graph.provenance import module_path
from fusewright.ops import OPS
from fusewright.reporting.site import Site

_ATTENTIONS = (
    *(op.traced.op for op in OPS.values() if op.traced and op.traced.ends_layer),
    torch.nn.functional.scaled_dot_product_attention,
)
_FEWEST_LAYERS = 5  # below that, a compile's fixed cost outweighs the saving


class CannotSplit(Exception):
    """Says why a deep graph has to be compiled whole."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def sites_like(self, original: "Subgraph", sites: Iterable[Site]) -> list[Site]:
        """The `sites` of an equal subgraph, moved to this one's modules."""
        own: dict[Any, Any] = {
            module_path([theirs]): module_path([ours])
            for theirs, ours in zip(original.nodes, self.nodes, strict=True)
        }
        return [
            replace(
                site,
                id=own.get(site.id, site.id),
                module=own.get(site.module, site.module),
                region=site.region and own.get(site.region, site.region),
            )
            for site in sites
        ]


@dataclass(frozen=True)
class _Place:
    index: int


class PiecewiseGraph:
    """`subgraphs` in their order, and for each the first of its equals in `originals`."""

    def __init__(self, module: GraphModule, runs: list[list[Node]]) -> None:
        self._module = module
        self._arguments = module.graph.find_nodes(op="placeholder")
        self._symbols = traced.symbol_arguments(self._arguments)
        # Fixed now, since compiling one subgraph may find more sizes equal.
        self._stand_ins = {node: self._symbols.get(traced.symbol(node), node) for node in self._arguments}
        self._sizes = _from_sizes_alone(module.graph)  # each subgraph computes those that it needs
        first_run = set(runs[0])
        later = (node for run in runs[1:] for node in run)
        self._windows = {node: None for node in module.graph.nodes if self._is_window(node)}
        self._windows |= {node: None for node in later if _is_layers_slice(node, first_run)}
        runs = [
            [node for node in run if node not in self._sizes and node not in self._windows] for run in runs
        ]
        self.subgraphs = [
            self._subgraph(self._with_sizes(nodes)) for nodes in _counters_first(runs, self._sizes)
        ]
        first: dict[Hashable, Subgraph] = {}
        self.originals = {
            subgraph: first.setdefault(self._outline(subgraph), subgraph) for subgraph in self.subgraphs
        }
        if 2 * len(first) > len(self.subgraphs):
            raise CannotSplit("its layers differ, or have sizes that vary apart")

    def extract(self, subgraph: Subgraph, arguments: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
        """The subgraph as a graph, and its example inputs. `arguments` are those of the whole graph."""
        graph, given = Graph(), dict(zip(self._arguments, arguments, strict=True))
        copies = {node: graph.placeholder(node.name) for node in subgraph.inputs}
        for node, copy in copies.items():
            copy.meta = traced.input_meta(node)
        for node in subgraph.nodes:
            copies[node] = graph.node_copy(node, lambda source: copies[self._standing_for(source)])
        graph.output(tuple(copies[node] for node in subgraph.outputs))
        inputs = [given[node] if node in given else traced.fake_for_backend(node) for node in subgraph.inputs]
        return GraphModule(self._module, graph), inputs

    def joined(self, compiled: dict[Subgraph, Callable[..., Any]]) -> Callable[..., Any]:
        """The whole graph's function, from those of the originals."""
        graph = Graph()
        functions = {original: graph.placeholder(f"piece_{index}") for index, original in enumerate(compiled)}
        values = {node: graph.placeholder(node.name) for node in self._arguments}

        def copy_outside(nodes: Iterable[Node]) -> None:
            for node in self._with_sizes(nodes):
                if node not in values:
                    values[node] = graph.node_copy(node, values.__getitem__)

        for subgraph in self.subgraphs:
            copy_outside(node for node in subgraph.inputs if node in self._windows)
            arguments = (functions[self.originals[subgraph]], *(values[node] for node in subgraph.inputs))
            results = graph.call_function(operator.call, arguments)
            for index, node in enumerate(subgraph.outputs):
                values[node] = graph.call_function(operator.getitem, (results, index))
        copy_outside([self._module.graph.output_node()])
        return functools.partial(GraphModule({}, graph).forward, *compiled.values())

    def _standing_for(self, node: Node) -> Node:
        """Sizes that were found equal are one input, or each layer's cache would bring its own."""
        return self._stand_ins.get(node, node)

    def _outline(self, subgraph: Subgraph) -> Hashable:
        """Equal for subgraphs that one compiled graph can run."""
        places: dict[Node, Any] = {
            node: _Place(i) for i, node in enumerate((*subgraph.inputs, *subgraph.nodes))
        }

        def call(node: Node) -> Hashable:
            arguments = map_arg((node.args, node.kwargs), lambda source: places[self._standing_for(source)])
            return node.op, node.target, repr(arguments), node.stack_trace

        layouts = tuple(traced.layout(traced.example(node)) for node in subgraph.inputs)
        return layouts, tuple(map(call, subgraph.nodes)), tuple(places[node] for node in subgraph.outputs)

    def _is_window(self, node: Node) -> bool:
        """A layer's part of a shared cache. Each starts elsewhere, so it is taken outside the subgraphs."""
        return (
            node.target == "narrow"
            and all(source.op == "placeholder" or source in self._sizes for source in node.all_input_nodes)
            and all(user.target in _ATTENTIONS for user in node.users)
        )

    def _with_sizes(self, nodes: Iterable[Node]) -> list[Node]:
        found: dict[Node, None] = {}
        for node in nodes:
            sizes = (source for source in node.all_input_nodes if source in self._sizes)
            found |= dict.fromkeys([*self._with_sizes(sizes), node])
        return list(found)

    def _subgraph(self, nodes: list[Node]) -> Subgraph:
        own = set(nodes)
        read = {self._standing_for(s): None for node in nodes for s in node.all_input_nodes if s not in own}
        outputs = [node for node in nodes if node not in self._sizes and not own.issuperset(node.users)]
        for node in (*read, *outputs):
            if node.op != "placeholder" and not isinstance(traced.example(node), Tensor | SymInt):
                raise CannotSplit("a value that is neither a tensor nor a size spans its layers")
        for node in filter(traced.changes_state, nodes):
            raise CannotSplit(f"{getattr(node.target, '__name__', node.target)} changes a setting of torch")
        memory = traced.storages(
            n for n in read if n not in self._windows and not isinstance(traced.example(n), nn.Parameter)
        )
        if len(set(memory)) < len(memory):  # a write to one would have to show in the other
            raise CannotSplit("two inputs of a layer share their memory")
        made = set(traced.storages(outputs)).difference(traced.storages(read))
        if any(made.intersection(traced.storages([n])) and _may_change_strides(n) for n in nodes):
            raise CannotSplit("a strided tensor that is written in place spans its layers")
        sizes = {symbol: None for node in read for symbol in traced.symbols_in(traced.example(node))}
        if not self._symbols.keys() >= sizes.keys():
            raise CannotSplit("a size between its layers depends on data")
        return Subgraph(nodes, list({self._symbols[symbol]: None for symbol in sizes} | read), outputs)


def cut(module: GraphModule) -> PiecewiseGraph | None:
    """`None` for a graph that is too shallow to gain, or that records gradients."""
    runs: list[list[Node]] = [[]]
    for node in module.graph.nodes:
        if node.op not in ("placeholder", "output"):
            runs[-1].append(node)
            if node.target in _ATTENTIONS:
                runs.append([])
    if len(runs) <= _FEWEST_LAYERS or torch.is_grad_enabled():
        return None
    return PiecewiseGraph(module, [run for run in runs if run])


def _may_change_strides(node: Node) -> bool:
    """Compiled, an in-place op is its functional form, whose result may be contiguous."""
    name, value = getattr(node.target, "__name__", str(node.target)), traced.example(node)
    return name.partition(".")[0].endswith("_") and isinstance(value, Tensor) and not value.is_contiguous()


def _is_layers_slice(node: Node, first_run: set[Node]) -> bool:
    """Of an input that was computed for all layers at once. Its index would make each layer differ."""
    if node.target is not operator.getitem or len(node.all_input_nodes) != 1 or node.args[0] not in first_run:
        return False
    has_index = isinstance(node.args[1], tuple) and any(type(item) is int for item in node.args[1])
    return has_index and all(user.target is operator.mul for user in node.users)


def _from_sizes_alone(graph: Graph) -> set[Node]:
    known: set[Node] = set()
    for node in graph.nodes:
        if traced.is_size(node) and known.issuperset(node.all_input_nodes):
            known.add(node)
    return {node for node in known if node.op != "placeholder"}


def _counters_first(runs: list[list[Node]], sizes: set[Node]) -> list[list[Node]]:
    """Move each layer's arithmetic on its cache's counter to the first subgraph, where all share a launch."""
    moved: dict[Node, None] = {}
    in_use: set[Hashable] = set()  # by the nodes that stay, which no moved node may overtake
    for node in (node for run in runs[1:] for node in run):
        sources, memory = node.all_input_nodes, traced.storages(node.all_input_nodes)
        is_free = all(source.op == "placeholder" or source in moved or source in sizes for source in sources)
        if is_free and all(map(_is_integer, (node, *sources))) and in_use.isdisjoint(memory):
            moved[node] = None
        else:
            in_use.update(memory)
    return [[*runs[0], *moved], *([node for node in run if node not in moved] for run in runs[1:])]


def _is_integer(node: Node) -> bool:
    value = traced.example(node)
    return traced.is_size(node) or (isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64))
