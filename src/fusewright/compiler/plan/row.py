"""Regions of the row op: `[residual add] -> core -> any of: plain output, zero pad, FP8 quantise`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fusewright.compat.inductor import is_all_reduce_result
from fusewright.compiler.graph.nodes import (
    ahead,
    aten,
    behind,
    describe,
    is_glue,
    is_op,
    is_pointwise,
    is_view,
    keeps_rows,
    keeps_values,
    value,
)
from fusewright.compiler.graph.subgraph import between
from fusewright.compiler.plan.region import Plan, Region, cycle_through, switched_off, used_outside
from fusewright.compiler.recognize.gate import GateMatch, recognize_gate
from fusewright.compiler.recognize.norm import (
    AddMatch,
    NormMatch,
    is_norm_anchor,
    recognize_add,
    recognize_norm,
)
from fusewright.compiler.recognize.pad import padded_width, pads_of
from fusewright.compiler.recognize.quant import (
    QuantMatch,
    is_quant_anchor,
    quant_anchors_after,
    recognize_quant,
)
from fusewright.config import Config
from fusewright.definitions.row import RowSpec
from fusewright.reporting.site import Code, DroppedPart, Reason


@dataclass(frozen=True)
class _Parts:
    core: NormMatch | GateMatch | None
    add: AddMatch | None = None
    pads: tuple[Node, ...] = ()
    quantisers: tuple[QuantMatch, ...] = ()  # all equal

    def without(self, part: str) -> "_Parts":
        if part == "pad":
            return replace(self, pads=(), quantisers=() if self.quantises_padding else self.quantisers)
        return replace(self, add=None) if part == "add" else replace(self, quantisers=())

    @property
    def quantises_padding(self) -> bool:
        return bool(self.quantisers) and self.quantisers[0].source in self.pads


class RowPlanner:
    """Plans the sites of one graph. Each add and each quantiser gets one owner, in graph order."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._owned: set[Node] = set()

    def plan_core(self, anchor: Node, *, bare_gates: bool = False) -> Plan | None:
        """Gates with no epilogue have a round of their own, after linear layers have taken theirs."""
        if anchor in self._owned:
            return None
        core = recognize_norm(anchor) if is_norm_anchor(anchor) else recognize_gate(anchor)
        if isinstance(core, Reason):
            self._owned.add(anchor)
            return Plan((anchor,), ("rms_norm",), declined=core)
        if core is None:
            return None
        add = recognize_add(core.x) if isinstance(core, NormMatch) else None
        if add and add.total in self._owned:
            add = None
        pads, dropped = _equal_pads(core.out)
        quantisers, misses = self._equal_quantisers((core.out, *pads))
        if isinstance(core, GateMatch) and not (pads or quantisers or bare_gates):
            return None
        self._owned.add(anchor)
        parts = _Parts(core, add, pads, quantisers)
        if add:
            self._owned.add(add.total)
        dropped += [DroppedPart("quant", reason) for reason in misses] + self._collectives(parts)
        return self._plan(anchor, parts, dropped, "fuse_norm" if isinstance(core, NormMatch) else "fuse_act")

    def plan_quantiser(self, anchor: Node) -> Plan | None:
        """For the quantisers that no core has taken."""
        if not is_quant_anchor(anchor) or anchor in self._owned:
            return None
        match = recognize_quant(anchor)
        if isinstance(match, Reason):
            return Plan((anchor,), ("quant",), declined=match)
        quantisers, _ = self._equal_quantisers((match.source,), match)
        return self._plan(anchor, _Parts(None, quantisers=quantisers), [], "fuse_quant")

    def _equal_quantisers(
        self, sources: tuple[Node, ...], first: QuantMatch | None = None
    ) -> tuple[tuple[QuantMatch, ...], list[Reason]]:
        """The first quantiser of `sources` with its equals, and why any others were not understood."""
        anchors = [
            node for source in sources for node in quant_anchors_after(source) if node not in self._owned
        ]
        outcomes = [recognize_quant(node) for node in anchors if first is None or node is not first.codes]
        matches = [first] if first else []
        matches += [match for match in outcomes if isinstance(match, QuantMatch) and match.source in sources]
        equal = tuple(match for match in matches if match.equals(matches[0]))
        self._owned.update(match.codes for match in equal)
        return equal, [outcome for outcome in outcomes if isinstance(outcome, Reason)][:1]

    def _collectives(self, parts: _Parts) -> list[DroppedPart]:
        if not _follows_all_reduce(parts):
            return []
        if not self._config.enabled("fuse_allreduce_rms"):
            return [DroppedPart("all_reduce", switched_off("fuse_allreduce_rms"))]
        return [DroppedPart("all_reduce", Reason(Code.UNSUPPORTED, "no provider fuses collectives"))]

    def _plan(self, anchor: Node, found: _Parts, dropped: list[DroppedPart], switch: str) -> Plan:
        largest = _region(found)
        if not self._config.enabled(switch):
            return Plan((anchor,), largest.spec.parts, dropped=tuple(dropped), declined=switched_off(switch))
        parts = found
        if found.core is not None:
            for part in ("add", "pad", "quant"):
                if off := self._blocking_switch(parts, part):
                    parts = parts.without(part)
                    lost = (
                        set(largest.spec.parts) - set(_region(parts).spec.parts) - {d.part for d in dropped}
                    )
                    dropped += [DroppedPart(name, switched_off(off)) for name in sorted(lost)]
        regions = tuple(largest if subset is found else _region(subset) for subset in _shrinking(parts))
        return Plan((anchor,), regions[0].spec.parts, regions, tuple(dropped))

    def _blocking_switch(self, parts: _Parts, part: str) -> str | None:
        assert parts.core is not None
        if part == "add" and parts.add:
            switch, link = "fuse_add_norm", between([parts.add.total, *_weights(parts)], [parts.core.out])
        elif part == "pad" and parts.pads:
            switch, link = "fuse_act_padding", between([parts.core.out], parts.pads)
        elif part == "quant" and parts.quantisers:
            switch = "fuse_norm_quant" if isinstance(parts.core, NormMatch) else "fuse_act_quant"
            first = parts.quantisers[0]
            link = [
                n for n in between([first.source], [first.codes]) if n in ahead(first.source, keeps_values)
            ]
        else:
            return None
        if not self._config.enabled(switch):
            return switch
        return (
            "eliminate_noops"
            if any(map(is_view, link)) and not self._config.enabled("eliminate_noops")
            else None
        )


def plain_norm_region(norm: NormMatch) -> Region | None:
    """The norm with its residual add, for another op to build on."""
    parts = _Parts(norm, recognize_add(norm.x))
    region = _region(parts)
    return None if region.refusal or _follows_all_reduce(parts) else region


def _follows_all_reduce(parts: _Parts) -> bool:
    if not isinstance(parts.core, NormMatch):
        return False
    terms = (parts.add.x, parts.add.residual) if parts.add else (parts.core.x,)
    return any(is_all_reduce_result(behind(term, keeps_rows)) for term in terms)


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


def _shrinking(parts: _Parts) -> Iterator[_Parts]:
    yield parts
    if parts.core is None:
        return
    if parts.pads and parts.quantisers:
        yield parts.without("quant")
        if not parts.quantises_padding:
            yield parts.without("pad")
    bare = parts.without("quant").without("pad")
    if bare != parts:
        yield bare
    if bare.add:
        yield bare.without("add")


def _weights(parts: _Parts) -> list[Node]:
    return [parts.core.weight] if isinstance(parts.core, NormMatch) and parts.core.weight else []


def _region(parts: _Parts) -> Region:
    core, add = parts.core, parts.add
    first = parts.quantisers[0] if parts.quantisers else None
    roles: dict[Node, str] = dict.fromkeys(parts.pads, "padded")
    for quantiser in parts.quantisers:
        roles |= {quantiser.codes: "codes"} | dict.fromkeys(quantiser.scales, "scales")
    rows: tuple[Node, Node | None]
    if core is None:
        assert first is not None
        rows = (first.source, None)
    else:
        roles[core.out] = "out"
        rows = (core.gate, core.up) if isinstance(core, GateMatch) else (core.x, None)
    if add:
        rows = (add.x, add.residual)
        roles |= dict.fromkeys((add.total, *add.narrowed), "residual")
    weight = core.weight if isinstance(core, NormMatch) else None
    constants = (weight, *((first.static_scale, first.zero_point) if first else (None, None)))
    parameters = tuple(node for node in constants if node is not None)
    operands = (*rows, *constants)
    outputs, refusal = used_outside([node for node in operands if node is not None], roles)
    refusal = refusal or cycle_through(parameters, roles)
    results = {node: roles[node] for node in outputs}

    norm = core.norm if isinstance(core, NormMatch) else None
    if norm and add:
        stored = [value(node).dtype for node in outputs if roles[node] == "residual"]
        widest = max(stored, key=lambda dtype: dtype.itemsize, default=None)
        widest = value(add.total).dtype if add.total in results else widest
        norm = replace(norm, sum_rounding=value(add.total).dtype, residual_dtype=widest)
    spec = RowSpec(
        value(core.out if core else rows[0]).dtype,
        norm,
        core.core if isinstance(core, GateMatch) else None,
        plain="out" in results.values(),
        padded="padded" in results.values(),
        pad_to=padded_width(parts.pads[0]) if parts.pads else None,
        quant=first.quant if first else None,
        quant_padded=parts.quantises_padding,
    )
    return Region(spec, operands, results, parameters, refusal, _no_gain(spec, core))


def _no_gain(spec: RowSpec, core: NormMatch | GateMatch | None) -> Reason | None:
    """An op is a barrier to Inductor's own fusion, so it must save more than it costs."""
    if spec.norm is None and (spec.quant is None or (spec.gate is None and spec.quant.scheme == "static")):
        return Reason(Code.NO_GAIN, "it is pointwise, which Inductor already does in one pass")
    if core is None or spec.parts != ("rms_norm",):
        return None
    views = list(ahead(core.out, lambda node: keeps_values(node) or is_op(node, aten.permute, aten.slice)))
    readers = [user for view in views for user in view.users if user not in views and not is_glue(user)]
    if readers and all(map(is_pointwise, readers)):
        return Reason(
            Code.NO_GAIN, f"Inductor fuses this norm into {describe(readers[0])}, which saves a kernel"
        )
    return None
