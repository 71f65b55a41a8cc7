"""One region: `[all-reduce] -> [residual add] -> core -> any of: plain output, zero pad, FP8 quantize`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.nodes import ahead, aten, describe, is_glue, is_op, is_pointwise, keeps_values, value
from fusewright.ops.all_reduce.match import out_of_turn, spec_around
from fusewright.ops.all_reduce.pattern import AllReduceMatch
from fusewright.ops.region import Region, cycle_through, used_outside
from fusewright.ops.row.patterns.act_and_mul import ActAndMulMatch
from fusewright.ops.row.patterns.norm import AddMatch, NormMatch
from fusewright.ops.row.patterns.pad import padded_width
from fusewright.ops.row.patterns.quant import QuantMatch
from fusewright.ops.row.spec import RowSpec
from fusewright.reporting.site import Code, Reason


@dataclass(frozen=True)
class RowParts:
    core: NormMatch | ActAndMulMatch | None
    add: AddMatch | None = None
    pads: tuple[Node, ...] = ()
    quantizers: tuple[QuantMatch, ...] = ()  # all equal
    all_reduce: AllReduceMatch | None = None  # of `add.x`, or without an add of the norm's input

    def without(self, part: str) -> "RowParts":
        if part == "pad":
            return replace(self, pads=(), quantizers=() if self.quantizes_padding else self.quantizers)
        if part == "quant":
            return replace(self, quantizers=())
        return replace(self, all_reduce=None, add=None if part == "add" else self.add)

    @property
    def quantizes_padding(self) -> bool:
        return bool(self.quantizers) and self.quantizers[0].source in self.pads


def shrinking(parts: RowParts) -> Iterator[RowParts]:
    """The all-reduce is worth more than any epilogue, so it goes after them."""
    yield from _fewer_epilogues(parts)
    if parts.all_reduce:
        yield from _fewer_epilogues(parts.without("all_reduce"))
    if parts.add:
        yield parts.without("quant").without("pad").without("add")


def _fewer_epilogues(parts: RowParts) -> Iterator[RowParts]:
    yield parts
    if parts.core is None:
        return
    if parts.pads and parts.quantizers:
        yield parts.without("quant")
        if not parts.quantizes_padding:
            yield parts.without("pad")
    bare = parts.without("quant").without("pad")
    if bare != parts:
        yield bare


def row_region(parts: RowParts, config: Config) -> Region:
    core, add, reduced = parts.core, parts.add, parts.all_reduce
    first = parts.quantizers[0] if parts.quantizers else None
    roles: dict[Node, str] = dict.fromkeys(parts.pads, "padded")
    for quantizer in parts.quantizers:
        roles |= {quantizer.codes: "codes"} | dict.fromkeys(quantizer.scales, "scales")
    rows: tuple[Node | None, ...]
    if core is None:
        assert first is not None
        rows = (first.source, None)
    else:
        roles[core.out] = "out"
        rows = (core.gate, core.up) if isinstance(core, ActAndMulMatch) else (core.x, None)
    if add:
        rows = (add.x, add.residual)
        roles |= dict.fromkeys((add.total, *add.narrowed), "residual")
    if reduced:
        rows = (*reduced.shares, reduced.bias, rows[1])
        roles[reduced.total] = "total"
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
        value(core.out if core else parts.quantizers[0].source).dtype,
        norm,
        core.core if isinstance(core, ActAndMulMatch) else None,
        plain="out" in results.values(),
        padded="padded" in results.values(),
        pad_to=padded_width(parts.pads[0]) if parts.pads else None,
        quant=first.quant if first else None,
        quant_padded=parts.quantizes_padding,
    )
    if reduced is None:
        return Region(spec, operands, results, parameters, refusal, _no_gain(spec, core))
    refusal = reduced.unsupported or out_of_turn(reduced, filter(None, operands[2:])) or refusal
    whole = spec_around(spec, reduced, "total" in results.values(), config)
    return Region(whole, operands, results, parameters, refusal)


def _no_gain(spec: RowSpec, core: NormMatch | ActAndMulMatch | None) -> Reason | None:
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
