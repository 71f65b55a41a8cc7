"""Regions of the linear op: all the layers that read one input, and the gate that joins two of them."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from fusewright.config import Config
from fusewright.graph.nodes import ahead, behind, is_row_view, same_size, static_size, value, width
from fusewright.graph.subgraph import between
from fusewright.ops.gemm.library import LINEAR
from fusewright.ops.gemm.pattern import LinearMatch, recognize_linear
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.region import Plan, Region, cycle_through, switched_off
from fusewright.ops.row.match import plain_norm_region
from fusewright.ops.row.patterns.act_and_mul import ActAndMulMatch, gates_after
from fusewright.ops.row.patterns.norm import norm_ending_in
from fusewright.ops.row.patterns.pad import pads_of
from fusewright.ops.row.patterns.quant import quant_anchors_after
from fusewright.ops.row.spec import RowSpec
from fusewright.reporting.site import Code, Reason

_NORM_SWITCHES = ("fuse_norm_linear", "fuse_norm", "fuse_add_norm", "eliminate_noops")
_WIDEST_WITH_NORM = 4096  # beyond that, repeating the norm in every program costs more than its launch


class LinearPlanner:
    def __init__(self, config: Config, graph: Graph) -> None:
        self._config = config
        self._owned: set[Node] = set()
        # Inputs are in the order of their first use, which is how `prepare` lays weights out.
        self._order = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}

    def rounds(self) -> dict[int, Callable[[Node], Plan | None]]:
        return {40: functools.partial(self.plan, with_norm=True), 70: self.plan}

    def plan(self, anchor: Node, *, with_norm: bool = False) -> Plan | None:
        """Layers that can take their norm have a round before the norms'. The rest come after it, since FP8
        layers share an input only once their quantizers have been merged.
        """
        match = None if anchor in self._owned else recognize_linear(anchor)
        if match is None or (with_norm and not self._may_take_norm(match)):
            return None
        if isinstance(match, Reason):
            return Plan((anchor,), ("linear",), declined=match)
        if not self._config.enabled("fuse_linear"):
            return Plan((anchor,), ("linear",), declined=switched_off("fuse_linear"))
        group = self._siblings(match) if self._config.enabled("merge_projections") else [match]
        regions = [_region(group)]
        if self._config.enabled("fuse_act") and (gate := _joining_gate(group)):
            gate_first = sorted(group, key=lambda sibling: sibling.out is not behind(gate.gate, is_row_view))
            regions.insert(0, _region(gate_first, gate))
        if with_norm:
            if (largest := self._with_norm(regions[0], match.x)) is None:
                return None
            regions.insert(0, largest)
        anchors = tuple(sibling.out for sibling in group)
        self._owned.update(anchors)
        return Plan(anchors, ("linear",), tuple(regions))

    def _may_take_norm(self, match: LinearMatch | Reason) -> bool:
        if isinstance(match, Reason) or not all(map(self._config.enabled, _NORM_SWITCHES)):
            return False
        if not isinstance(match.spec, LinearSpec):
            return False
        x = value(match.x)
        gains = (static_size(x.shape[-1]) or 0) <= _WIDEST_WITH_NORM or bool(self._config.fuse_norm_linear)
        return gains and x.itemsize == 2 and same_size(x.numel(), x.shape[-1])

    def _with_norm(self, linear: Region, x: Node) -> Region | None:
        """Only where the layers are all that reads the norm."""
        found = norm_ending_in(x)
        if (
            found is None
            or linear.refusal
            or any(user not in linear.members for v in ahead(x, is_row_view) for user in v.users)
        ):
            return None
        anchor, norm = found[0], plain_norm_region(found[1], self._config)
        if norm is None or any(
            value(node).dtype != value(x).dtype for node in filter(None, norm.operands[:2])
        ):
            return None
        assert isinstance(norm.spec, RowSpec) and isinstance(linear.spec, LinearSpec)
        return replace(
            linear,
            spec=NormLinearSpec(norm.spec, linear.spec),
            operands=(*norm.operands[:3], linear.operands[2], linear.operands[4]),
            results=dict(linear.results)
            | {node: name for node, name in norm.results.items() if node is not x},
            parameters=norm.parameters,
            absorbed={anchor: (*norm.spec.parts, "linear")},
            anchor_parts=linear.spec.parts,
        )

    def _siblings(self, match: LinearMatch) -> list[LinearMatch]:
        readers = {user: None for view in ahead(match.x, is_row_view) for user in view.users}
        found = [recognize_linear(reader) for reader in readers if reader not in self._owned]
        group = [
            other for other in found if isinstance(other, LinearMatch) and match.shares_launch_with(other)
        ]
        if cycle_through(
            [node for operands in _operands(group) for node in operands], [m.out for m in group]
        ):
            return [match]
        return sorted(group, key=lambda sibling: self._order.get(sibling.own[0], 0))


def _operands(group: list[LinearMatch]) -> tuple[tuple[Node, ...], ...]:
    """The weights, and each other kind of operand."""
    columns = zip(*(match.own for match in group), strict=True)
    return tuple(tuple(node for node in column if node is not None) for column in columns)


def _joining_gate(group: list[LinearMatch]) -> ActAndMulMatch | None:
    """The gate that is the only reader of both results."""
    results = [match.out for match in group]
    for gate in gates_after(results[0]) if len(group) == 2 else ():
        if {behind(gate.gate, is_row_view), behind(gate.up, is_row_view)} == set(results):
            inside = {*results, *between(results, [gate.out])}
            has_epilogue = pads_of(gate.out) or quant_anchors_after(gate.out)  # then the row op takes it
            closed = all(user in inside for node in inside - {gate.out} for user in node.users)
            return (
                gate if closed and not has_epilogue and value(gate.out).dtype == group[0].spec.dtype else None
            )
    return None


def _region(group: list[LinearMatch], gate: ActAndMulMatch | None = None) -> Region:
    first = group[0]
    operands = (first.x, first.companion, *_operands(group))
    if gate:
        return Region(
            replace(first.spec, gate=gate.core), operands, {gate.out: "out"}, no_gain=_no_gain(group)
        )
    columns, start = {}, 0
    for match in group if len(group) > 1 else ():
        size = static_size(width(match.out))
        if size is None:
            refusal = Reason(Code.UNSUPPORTED, "a weight's size is symbolic; mark the weights static")
            return Region(first.spec, operands, {}, refusal=refusal)
        columns[match.out], start = (start, start + size), start + size
    results = dict.fromkeys((match.out for match in group), "out")
    return Region(first.spec, operands, results, columns=columns, no_gain=_no_gain(group))


def _no_gain(group: list[LinearMatch]) -> Reason | None:
    x, spec = value(group[0].x), group[0].spec
    if not isinstance(spec, LinearSpec):
        return None
    if x.dtype == torch.float32:
        return Reason(Code.NO_GAIN, "the vendor's library is as fast in fp32")
    tokens, crossover = static_size(x.numel() // x.shape[-1]), spec.crossover(x)
    if len(group) == 1 and group[0].out.target is not LINEAR.op and tokens is not None and tokens > crossover:
        return Reason(Code.NO_GAIN, f"the vendor's library is faster above {crossover} tokens")
    return None
