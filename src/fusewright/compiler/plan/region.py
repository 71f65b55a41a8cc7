"""A region of the graph, and the ways of fusing one site."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Graph, Node

from fusewright.compiler.graph.nodes import REDUCTIONS, describe, is_op, value
from fusewright.compiler.graph.subgraph import Builder, between, depends_on
from fusewright.definitions.base import Spec
from fusewright.providers.base import Op
from fusewright.reporting.site import Code, DroppedPart, Reason


@dataclass(frozen=True)
class Region:
    """Nodes that one op can replace."""

    spec: Spec
    operands: tuple[Node | None, ...]
    results: Mapping[Node, str]  # each node to replace, and the name of the output that it equals
    parameters: tuple[Node, ...] = ()  # the operands that hold no tokens; the op takes them flat
    refusal: Reason | None = None  # why this region cannot be replaced
    no_gain: Reason | None = None  # why, by default, it is not worth replacing

    @cached_property
    def members(self) -> list[Node]:
        return between([node for node in self.operands if node is not None], self.results)

    @cached_property
    def inputs(self) -> list[Node]:
        """The operands, then the symbolic sizes that the members use."""
        used = [source for node in self.members for source in node.all_input_nodes]
        sizes = [node for node in used if isinstance(value(node), torch.SymInt)]
        return list(dict.fromkeys([*(node for node in self.operands if node is not None), *sizes]))

    def fake_operands(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(node and value(node) for node in self._arguments(Builder(self.inputs)))

    def original(self) -> Graph:
        builder = Builder(self.inputs)
        builder.copy(self.members)
        return builder.finish(builder.copies[node] for node in self.results)

    def replacement(self, op: Op) -> Graph:
        builder = Builder(self.inputs)
        fused = builder.call(op, *self._arguments(builder), self.spec.encode())
        names = self.spec.outputs
        outputs = {
            name: builder.item(fused, names.index(name)) for name in dict.fromkeys(self.results.values())
        }
        return builder.finish(
            [builder.conform(outputs[name], value(node)) for node, name in self.results.items()]
        )

    def _arguments(self, builder: Builder) -> list[Node | None]:
        flat = {
            node: builder.reshape(builder.copies[node], [value(node).numel()]) for node in self.parameters
        }
        return [node and flat.get(node, builder.copies[node]) for node in self.operands]


@dataclass(frozen=True)
class Plan:
    """One site. `regions` runs from the largest to the smallest, and is empty if `declined` says why."""

    anchor: Node
    parts: tuple[str, ...]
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
        if depends_on(node, results):
            return Reason(Code.CYCLE, f"the operand {describe(node)} is computed from the op's own output")
    return None


def switched_off(switch: str) -> Reason:
    return Reason(Code.DISABLED, f"{switch} is off; set it to true or raise the level")
