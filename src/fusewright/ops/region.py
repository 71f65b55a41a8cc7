"""A region of the graph, and the ways of fusing one site."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusewright.compat.dispatch import FUNCTIONALIZED, argument_schema, tree_leaves
from fusewright.graph.nodes import REDUCTIONS, aten, describe, is_op, is_our_op, nearest_sources, value
from fusewright.graph.subgraph import Builder, between
from fusewright.ops.spec import Spec, TorchOp
from fusewright.reporting.site import Code, DroppedPart, Reason


@dataclass(frozen=True)
class Region:
    """Nodes that one op can replace."""

    spec: Spec
    operands: tuple[Any, ...]  # each a node, a tuple of nodes or None
    results: Mapping[Node, str]  # each node to replace, and the name of the output that it equals
    parameters: tuple[Node, ...] = ()  # the operands that hold no tokens; the op takes them flat
    refusal: Reason | None = None  # why this region cannot be replaced
    no_gain: Reason | None = None  # why, by default, it is not worth replacing
    transposed: tuple[Node, ...] = ()  # the operands that the op takes with dimensions 1 and 2 swapped
    columns: Mapping[Node, tuple[int, int]] = field(default_factory=dict)  # results that slice an output
    absorbed: Mapping[Node, tuple[str, ...]] = field(default_factory=dict)  # more sites, with their parts
    anchor_parts: tuple[str, ...] = ()  # the parts of the plan's own sites, where those are not the op's

    @cached_property
    def _tensors(self) -> list[Node]:
        return [node for node in tree_leaves(self.operands) if node is not None]

    @cached_property
    def members(self) -> list[Node]:
        return between(self._tensors, self.results)

    @cached_property
    def inputs(self) -> list[Node]:
        """The operands, then the symbolic sizes that the members use."""
        used = [source for node in self.members for source in node.all_input_nodes]
        sizes = [node for node in used if isinstance(value(node), torch.SymInt)]
        return list(dict.fromkeys([*self._tensors, *sizes]))

    @cached_property
    def any_strides(self) -> set[Node]:
        """The results that need not keep their strides, since only our own ops read them."""
        return set(filter(_only_our_ops_read, self.results))

    def fake_operands(self) -> Any:
        return map_arg(self._arguments(Builder(self.inputs)), value)

    def original(self) -> Graph:
        builder = Builder(self.inputs)
        builder.copy(self.members)
        return builder.finish(builder.copies[node] for node in self.results)

    def replacement(self, op: TorchOp) -> Graph:
        builder = Builder(self.inputs)
        arguments = (*self._arguments(builder), self.spec.encode())
        if self.spec.mutated:  # Inductor turns this back into an update in place, after our pass
            named = {name: item for (name, _), item in zip(argument_schema(op), arguments, strict=True)}
            fused = builder.call(FUNCTIONALIZED, op, **named)
        else:
            fused = builder.call(op, *arguments)
        outputs = {
            name: builder.item(fused, self.spec.outputs.index(name))
            for name in dict.fromkeys(self.results.values())
        }
        results = []
        for node, name in self.results.items():
            result = outputs[name]
            if node in self.columns:
                result = builder.call(aten.slice.Tensor, result, -1, *self.columns[node])
            results.append(builder.conform(result, value(node), keep_strides=node not in self.any_strides))
        return builder.finish(results)

    def _arguments(self, builder: Builder) -> Any:
        adapted = {
            node: builder.reshape(builder.copies[node], [value(node).numel()]) for node in self.parameters
        }
        for node in self.transposed:
            adapted[node] = builder.call(aten.permute.default, builder.copies[node], [0, 2, 1, 3])
        return map_arg(self.operands, (builder.copies | adapted).__getitem__)


def _only_our_ops_read(node: Node) -> bool:
    return all(
        is_our_op(user) or (is_op(user, aten.reshape, aten.permute) and _only_our_ops_read(user))
        for user in node.users
    )


@dataclass(frozen=True)
class Plan:
    """`regions` runs from the largest to the smallest, and is empty if `declined` says why."""

    anchors: tuple[Node, ...]  # each is a site in the report
    parts: tuple[str, ...]  # a region may add others, which are planned anew if it is not used
    regions: tuple[Region, ...] = ()
    dropped: tuple[DroppedPart, ...] = ()
    declined: Reason | None = None


def used_outside(operands: Collection[Node], results: Collection[Node]) -> tuple[list[Node], Reason | None]:
    """The `results` that must be outputs, and the reason if replacing them would not be sound or of use.

    A view, cast or pointwise step that something else also reads simply stays in the graph.
    """
    members = between(operands, results)
    inside = set(members)
    kept: set[Node] = set()
    for node in reversed(members):
        if any(user not in inside or (user in kept and user not in results) for user in node.users):
            kept.add(node)
    outputs = [node for node in results if node in kept]
    for node in members:
        if node in kept and is_op(node, *REDUCTIONS):
            return outputs, Reason(
                Code.INTERMEDIATE_USED, f"the reduction {describe(node)} is also used elsewhere"
            )
    return outputs, None


def cycle_through(parameters: Collection[Node], results: Collection[Node]) -> Reason | None:
    """No path may leave a region and come back."""
    for node in parameters:
        if any(nearest_sources([node], results.__contains__)):
            return Reason(Code.CYCLE, f"the operand {describe(node)} is computed from the op's own output")
    return None


def switched_off(switch: str) -> Reason:
    return Reason(Code.DISABLED, f"{switch} is off; set it to true or raise the level")
