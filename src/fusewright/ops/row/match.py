"""Sites of the row op: which parts stand round each core, and which of them may be fused."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.listing import op_name, source_line
from fusewright.graph.nodes import ahead, behind, describe, is_glue, is_view, keeps_values
from fusewright.graph.order import TURN
from fusewright.graph.subgraph import between
from fusewright.ops.all_reduce.match import plan_lone_all_reduce, turn_of
from fusewright.ops.all_reduce.pattern import recognize_all_reduce
from fusewright.ops.region import Plan, Region, switched_off
from fusewright.ops.row.patterns.act_and_mul import ActAndMulMatch, recognize_act_and_mul
from fusewright.ops.row.patterns.norm import NormMatch, is_norm_anchor, recognize_add, recognize_norm
from fusewright.ops.row.patterns.pad import padded_width, pads_of
from fusewright.ops.row.patterns.quant import (
    QuantMatch,
    is_quant_anchor,
    quant_anchors_after,
    recognize_quant,
)
from fusewright.ops.row.region import RowParts, row_region, shrinking
from fusewright.reporting.site import Code, DroppedPart, Neighbor, Reason


class RowPlanner:
    """Plans the sites of one graph. Each add and each quantizer gets one owner, in graph order."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._owned: set[Node] = set()

    def rounds(self) -> dict[int, Callable[[Node], Plan | None]]:
        """A linear layer takes its norm in round 40, and its activation in 70."""
        bare_gates = functools.partial(self.plan_core, bare_gates=True)
        return {50: self.plan_core, 60: self.plan_quantizer, 80: bare_gates, 90: self.plan_all_reduce}

    def plan_core(self, anchor: Node, *, bare_gates: bool = False) -> Plan | None:
        """Gates with no epilogue have a round of their own, after linear layers have taken theirs."""
        if anchor in self._owned:
            return None
        core = recognize_norm(anchor) if is_norm_anchor(anchor) else recognize_act_and_mul(anchor)
        if isinstance(core, Reason):
            self._owned.add(anchor)
            return Plan((anchor,), ("rms_norm",), declined=core)
        if core is None:
            return None
        add = recognize_add(core.x) if isinstance(core, NormMatch) else None
        if add and add.total in self._owned:
            add = None
        pads, dropped = _equal_pads(core.out)
        quantizers, misses = self._equal_quantizers((core.out, *pads))
        if isinstance(core, ActAndMulMatch) and not (pads or quantizers or bare_gates):
            return None
        self._owned.add(anchor)
        parts = _with_all_reduce(RowParts(core, add, pads, quantizers), self._owned)
        if add:
            self._owned.add(add.total)
        dropped += [DroppedPart("quant", reason) for reason in misses]
        if parts.all_reduce:
            self._owned.update(parts.all_reduce.collectives)
            anchor.meta[TURN] = turn_of(parts.all_reduce)  # the op that replaces it inherits this
        return self._plan(anchor, parts, dropped, "fuse_norm" if isinstance(core, NormMatch) else "fuse_act")

    def plan_quantizer(self, anchor: Node) -> Plan | None:
        """For the quantizers that no core has taken."""
        if not is_quant_anchor(anchor) or anchor in self._owned:
            return None
        match = recognize_quant(anchor)
        if isinstance(match, Reason):
            return Plan((anchor,), ("quant",), declined=match)
        quantizers, _ = self._equal_quantizers((match.source,), match)
        return self._plan(anchor, RowParts(None, quantizers=quantizers), [], "fuse_quant")

    def plan_all_reduce(self, anchor: Node) -> Plan | None:
        return None if anchor in self._owned else plan_lone_all_reduce(anchor)

    def _equal_quantizers(
        self, sources: tuple[Node, ...], first: QuantMatch | None = None
    ) -> tuple[tuple[QuantMatch, ...], list[Reason]]:
        """The first quantizer of `sources` with its equals, and why any others were not understood."""
        anchors = [
            node for source in sources for node in quant_anchors_after(source) if node not in self._owned
        ]
        outcomes = [recognize_quant(node) for node in anchors if first is None or node is not first.codes]
        matches = [first] if first else []
        matches += [match for match in outcomes if isinstance(match, QuantMatch) and match.source in sources]
        equal = tuple(match for match in matches if match.equals(matches[0]))
        self._owned.update(match.codes for match in equal)
        return equal, [outcome for outcome in outcomes if isinstance(outcome, Reason)][:1]

    def _plan(self, anchor: Node, found: RowParts, dropped: list[DroppedPart], switch: str) -> Plan:
        largest = row_region(found, self._config)
        if not self._config.enabled(switch):
            return Plan((anchor,), largest.spec.parts, dropped=tuple(dropped), declined=switched_off(switch))
        parts = found
        if found.core is not None:
            for part in ("all_reduce", "add", "pad", "quant"):
                if off := self._blocking_switch(parts, part):
                    parts = parts.without(part)
                    kept = row_region(parts, self._config).spec.parts
                    lost = set(largest.spec.parts) - set(kept) - {d.part for d in dropped}
                    dropped += [DroppedPart(name, switched_off(off)) for name in sorted(lost)]
        regions = tuple(
            largest if subset is found else row_region(subset, self._config) for subset in shrinking(parts)
        )
        return Plan((anchor,), regions[0].spec.parts, regions, tuple(dropped))

    def _blocking_switch(self, parts: RowParts, part: str) -> str | None:
        assert parts.core is not None
        if part == "all_reduce" and parts.all_reduce and isinstance(parts.core, NormMatch):
            reduced, term = parts.all_reduce, parts.add.x if parts.add else parts.core.x
            switch, link = (
                "fuse_allreduce_rms",
                between([*reduced.collectives, *filter(None, [reduced.bias])], [term]),
            )
        elif part == "add" and parts.add:
            switch, link = "fuse_add_norm", between([parts.add.total, *_weights(parts)], [parts.core.out])
        elif part == "pad" and parts.pads:
            switch, link = "fuse_act_padding", between([parts.core.out], parts.pads)
        elif part == "quant" and parts.quantizers:
            switch = "fuse_norm_quant" if isinstance(parts.core, NormMatch) else "fuse_act_quant"
            first = parts.quantizers[0]
            link = [
                n for n in between([first.source], [first.codes]) if n in ahead(first.source, keeps_values)
            ]
        else:
            return None
        if not self._config.enabled(switch):
            return switch
        is_blocked = any(map(is_view, link)) and not self._config.enabled("eliminate_noops")
        return "eliminate_noops" if is_blocked else None


def plain_norm_region(norm: NormMatch, config: Config) -> Region | None:
    """The norm with its residual add, for another op to build on. An all-reduce has the better claim."""
    parts = _with_all_reduce(RowParts(norm, recognize_add(norm.x)), ())
    if parts.all_reduce:
        return None
    region = row_region(parts, config)
    return None if region.refusal else region


def _with_all_reduce(parts: RowParts, owned: Collection[Node]) -> RowParts:
    """Of two terms that are both all-reduced, only the later has the other ready in time."""
    if not isinstance(parts.core, NormMatch):
        return parts
    add = parts.add
    sides = (add, replace(add, x=add.residual, residual=add.x)) if add else (None,)
    found = [
        (match, side)
        for side in sides
        if (match := recognize_all_reduce(side.x if side else parts.core.x))
        and not any(node in owned for node in match.collectives)
    ]
    match, add = max(found, key=lambda pair: turn_of(pair[0]), default=(None, add))
    return replace(parts, add=add, all_reduce=match)


def _equal_pads(source: Node) -> tuple[tuple[Node, ...], list[DroppedPart]]:
    pads = pads_of(source)
    if pads and padded_width(pads[0]) is None:
        message = f"the width of {describe(pads[0])} is symbolic; mark the last dimension static"
        return (), [DroppedPart("pad", Reason(Code.UNSUPPORTED, message))]
    others = [pad for pad in pads if padded_width(pad) != padded_width(pads[0])]
    dropped = [
        DroppedPart("pad", Reason(Code.UNSUPPORTED, f"{describe(pad)} pads to a second width"))
        for pad in others
    ]
    return tuple(pad for pad in pads if pad not in others), dropped


def _weights(parts: RowParts) -> list[Node]:
    return [parts.core.weight] if isinstance(parts.core, NormMatch) and parts.core.weight else []


def neighbors_of(anchor: Node) -> Iterator[Neighbor]:
    """Of a norm or a gate, which are the ops that others are fused onto."""
    core = recognize_norm(anchor) if is_norm_anchor(anchor) else recognize_act_and_mul(anchor)
    if not isinstance(core, NormMatch | ActAndMulMatch):
        return
    for source in (core.x,) if isinstance(core, NormMatch) else (core.gate, core.up):
        node = behind(source, is_glue)
        yield Neighbor("input", op_name(node), source_line(node))
    for view in ahead(core.out, is_glue):
        for user in view.users:
            if not is_glue(user):
                yield Neighbor("reader", op_name(user), source_line(user))
