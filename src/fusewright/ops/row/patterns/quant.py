"""FP8 quantizers, found from the cast to FP8."""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fusewright.dtypes import FLOAT_DTYPES, is_fp8
from fusewright.graph.nodes import (
    CAST,
    ahead,
    argument,
    aten,
    behind,
    describe,
    is_glue,
    is_op,
    is_single_element,
    keeps_values,
    operand,
    same_shape,
    same_size,
    shape,
    static_size,
    trail,
    value,
    width,
)
from fusewright.graph.pattern import Num, Var, at_least, at_most, call
from fusewright.ops.row.patterns.scale import DynamicScale, copies_of_scale, measured_values, recognize_scale
from fusewright.ops.row.quant import GROUP_SIZES, Quant
from fusewright.reporting.site import Code, Reason

X, SCALE = Var("x"), Var("scale")
_LOW, _HIGH = Num("low"), Num("high")
_CLAMP = at_most(at_least(X, _LOW), _HIGH) | at_least(at_most(X, _HIGH), _LOW)
_RECIPROCAL = call(aten.reciprocal, SCALE)
_DIVISION = X / SCALE | X * (_RECIPROCAL | _RECIPROCAL * 1)
_SHIFTED = X + Var("zero_point")
_CLAMPS = (aten.clamp_min, aten.clamp_max, aten.minimum, aten.maximum)


@dataclass(frozen=True)
class QuantMatch:
    source: Node
    quant: Quant
    codes: Node
    scales: tuple[Node, ...] = ()
    static_scale: Node | None = None
    zero_point: Node | None = None

    def equals(self, other: "QuantMatch") -> bool:
        """Whether one op can serve both. The layout of the scales is a matter of glue."""
        layout = {name: getattr(self.quant, name) for name in ("column_major_scales", "aligned_scales")}
        same_layout = replace(other.quant, **layout)
        operands = (self.source, self.static_scale, self.zero_point)
        return self.quant == same_layout and operands == (other.source, other.static_scale, other.zero_point)


def is_quant_anchor(node: Node) -> bool:
    if not is_op(node, CAST):
        return False
    dtype, source = value(node).dtype, behind(operand(node), is_glue)
    if is_op(source, CAST) and value(operand(source)).dtype == dtype:
        return False  # codes that were widened and are cast back
    return bool(is_fp8(dtype) and value(operand(node)).dtype in FLOAT_DTYPES and shape(node))


def quant_anchors_after(source: Node) -> list[Node]:
    """The FP8 casts that a division of `source` leads to."""
    divisions = [
        u for node in ahead(source, keeps_values) for u in node.users if is_op(u, aten.div, aten.mul)
    ]
    reached = [
        node
        for division in divisions
        for node in ahead(division, lambda n: is_glue(n) or is_op(n, *_CLAMPS) or _is_shift(n))
    ]
    return list(dict.fromkeys(user for node in reached for user in node.users if is_quant_anchor(user)))


def recognize_quant(anchor: Node) -> QuantMatch | Reason:
    node, limit, zero_point = behind(operand(anchor), is_glue), None, None
    if clamp := _CLAMP.match(node):
        if clamp["low"] != -clamp["high"]:
            return _lookalike(node, f"clamps to [{clamp['low']}, {clamp['high']}], which is not symmetric")
        node, limit = behind(clamp["x"], is_glue), clamp["high"]
    if _is_shift(node):
        node, zero_point = behind(operand(node), is_glue), behind(operand(node, 1), _is_cast_or_view)
    division = _DIVISION.match(node)
    if division is None or not same_shape(shape(division["x"]), shape(node)):
        return _lookalike(node, "does not divide by a scale tensor")
    x, divisor = division["x"], division["scale"]
    scale = behind(divisor, lambda n: keeps_values(n) or _repeats_along_rows(n))
    dynamic = recognize_scale(scale)
    if isinstance(dynamic, Reason):
        return dynamic
    try:
        if dynamic is not None and zero_point is None:
            return _dynamic(anchor, x, divisor, scale, dynamic, limit)
        if not is_single_element(scale):
            return _lookalike(scale, "is neither one number nor a largest magnitude over a limit")
        quant = Quant("static", dtype=value(anchor).dtype, limit=limit)
        source = next(n for n in reversed(trail(x, keeps_values)) if shape(n))
        return QuantMatch(source, quant, anchor, static_scale=scale, zero_point=zero_point)
    except ValueError as error:
        return Reason(Code.UNSUPPORTED, f"{describe(anchor)}: {error}")


def _dynamic(
    anchor: Node, x: Node, divisor: Node, scale: Node, dynamic: DynamicScale, clamp: float | None
) -> QuantMatch | Reason:
    views = trail(x, keeps_values)
    if views[-1] is not measured_values(dynamic):
        return _lookalike(scale, f"is not the scale of {describe(x)}")
    options: dict[str, Any] = dict(dynamic.options)
    if (
        clamp is not None
        and clamp != options["limit"]
        and (clamp < options["limit"] or "amax_max" in options)
    ):
        return _lookalike(anchor, f"clamps to {clamp}, but its scale is made for {options['limit']}")
    span = width(dynamic.measured)
    per_row = same_size(width(x), span) and same_shape(shape(divisor), (*shape(x)[:-1], 1))
    if not (per_row or is_single_element(divisor) or same_shape(shape(divisor), shape(x))):
        return _lookalike(divisor, "does not give each row its own scale")
    group_size = _known_size(span, views)
    scales, layout = copies_of_scale(scale)
    for source in reversed(views):
        if same_size(width(source), span):
            quant = Quant("token", dtype=value(anchor).dtype, **options)
            return QuantMatch(source, quant, anchor, tuple(scales))
        if group_size in GROUP_SIZES and _divides(span, source, views):
            quant = Quant("group", group_size, value(anchor).dtype, **options | layout)
            return QuantMatch(source, quant, anchor, tuple(scales))
    return Reason(Code.UNSUPPORTED, f"{describe(scale)} is per group of {span}, not of one of {GROUP_SIZES}")


def _known_size(span: Any, views: list[Node]) -> int | None:
    """A view of width `s` as groups of 128 may have the width `s // (s // 128)`, but its argument is 128."""
    asked = (
        argument(view, "shape")[-1]
        for view in views
        if is_op(view, aten.reshape) and shape(view) and same_size(width(view), span)
    )
    return static_size(span) or next((size for size in asked if isinstance(size, int) and size > 0), None)


def _divides(group_size: Any, source: Node, views: list[Node]) -> bool:
    """A symbolic width is known to divide if some view splits it into groups."""
    splits = any(
        same_shape(shape(view)[:-2], shape(source)[:-1]) and same_size(width(view), group_size)
        for view in views
    )
    return splits or same_size(width(source) % group_size, 0)


def _lookalike(node: Node, difference: str) -> Reason:
    return Reason(Code.UNRECOGNIZED, f"not a known FP8 quantizer: {describe(node)} {difference}")


def _is_cast_or_view(node: Node) -> bool:
    return keeps_values(node) or (is_op(node, CAST) and is_fp8(value(operand(node)).dtype))


def _is_shift(node: Node) -> bool:
    terms = _SHIFTED.match(node) if is_op(node, aten.add) else None
    return terms is not None and is_single_element(terms["zero_point"])


def _repeats_along_rows(node: Node) -> bool:
    return is_op(node, aten.expand) and same_shape(shape(node)[:-1], shape(operand(node))[:-1])
