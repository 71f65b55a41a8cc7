"""Dynamic FP8 scales: the way from a row's or group's largest magnitude to the divisor."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusewright.graph.alignment import aligns_rows
from fusewright.graph.nodes import (
    ahead,
    argument,
    aten,
    behind,
    describe,
    is_glue,
    is_item,
    is_op,
    keeps_values,
    narrowest,
    only_user,
    operand,
    reduces_last_dim,
    trail,
)
from fusewright.graph.pattern import Num, Pattern, Var, at_least, at_most, call
from fusewright.reporting.site import Code, Reason

X, C = Var("x"), Num("constant")
_IF_ZERO = call(aten.where, call(aten.eq, X, 0), C, X) | call(
    aten.where, call(aten.gt, X, 0) | call(aten.ne, X, 0), X, C
)
_LOW, _HIGH = (call(aten.abs, at_most(Var("low"), 0)), call(aten.abs, at_least(Var("high"), 0)))
_LARGER_EXTREME = call(aten.maximum, _LOW, _HIGH) | call(aten.maximum, _HIGH, _LOW)

# From the divisor backwards. Each step is optional but for the division.
_STEPS: tuple[tuple[str, Pattern], ...] = (
    ("zero_scale", _IF_ZERO),
    ("scale_min", at_least(X, C)),
    ("power_of_two_scales", call(aten.exp2, call(aten.ceil, call(aten.log2, X)))),
    ("limit", X / C),
    ("inverse_limit", X * C),
    ("zero_amax", _IF_ZERO),
    ("amax_max", at_most(X, C)),
    ("amax_min", at_least(X, C)),
)


@dataclass(frozen=True)
class DynamicScale:
    measured: Node  # the tensor whose last dimension is reduced
    options: dict[str, Any]  # fields of `Quant`


def recognize_scale(scale: Node) -> DynamicScale | Reason | None:
    """`None` if no largest magnitude lies behind `scale`."""
    found: dict[str, Any] = {}
    rounded_through: list[Node] = []
    node = scale
    for name, pattern in _STEPS:
        path = trail(node, is_glue)
        if step := pattern.match(path[-1]):
            if not found.keys() & {"limit", "inverse_limit"}:
                rounded_through += path
            found[name], node = step.get("constant", True), step["x"]
    measured = _largest_magnitude(behind(node, is_glue))
    if not isinstance(measured, Node):
        return measured
    if found.get("inverse_limit"):
        found["limit"] = round(found.get("limit", 1.0) / found.pop("inverse_limit"), 3)
    if found.get("limit", 0) <= 0:
        return Reason(
            Code.UNRECOGNIZED, f"the scale {describe(scale)} is not a largest magnitude over a limit"
        )
    if "zero_amax" in found:
        found["zero_scale"] = found.pop("zero_amax") / found["limit"]
    return DynamicScale(measured, found | {"scale_rounding": narrowest(rounded_through)})


def copies_of_scale(scale: Node) -> tuple[list[Node], dict[str, Any]]:
    """The nodes that hold the scale's values, and the fields of `Quant` for their layout."""
    copies = list(ahead(scale, keeps_values))
    by_columns = [back for copy in copies for user in copy.users if (back := _transposed_copy(user))]
    is_aligned = any(aligns_rows(operand(back)) for back in by_columns)
    return copies + by_columns, {"column_major_scales": bool(by_columns), "aligned_scales": is_aligned}


def _laid_out_anew(there: Node) -> Node | None:
    copy = only_user(there)
    if copy is None or is_op(copy, aten.clone):
        return copy
    cut = only_user(copy)
    return cut if cut is not None and aligns_rows(cut) else None


def _transposed_copy(there: Node) -> Node | None:
    """The end of `s.t().contiguous().t()`."""
    copy = _laid_out_anew(there) if is_op(there, aten.permute) else None
    back = None if copy is None else only_user(copy)
    if back is None or not is_op(back, aten.permute):
        return None
    order = argument(there, "dims")
    last = len(order) - 1
    restored = [order[dim] for dim in argument(back, "dims")] == list(range(last + 1))
    return back if restored and list(order) == [last, *range(last)] else None


def _largest_magnitude(node: Node) -> Node | Reason | None:
    if extremes := _LARGER_EXTREME.match(node):
        low, high = behind(extremes["low"], is_glue), behind(extremes["high"], is_glue)
        if not (is_op(low, aten.amin) and is_op(high, aten.amax)):
            return None
        reductions, measured = [low, high], operand(high)
        if behind(operand(low), keeps_values) is not behind(measured, keeps_values):
            return None
    else:
        reduction = operand(node) if is_item(node, 0) else node
        if not is_op(reduction, aten.amax, aten.max):
            return None
        magnitude = behind(operand(reduction), keeps_values)
        if not is_op(magnitude, aten.abs):
            return Reason(Code.UNRECOGNIZED, f"{describe(reduction)} is a maximum, but not of magnitudes")
        reductions, measured = [reduction], operand(reduction)
    for reduction in reductions:
        if not reduces_last_dim(reduction):
            return Reason(
                Code.NOT_ROW_LOCAL,
                f"{describe(reduction)} takes the scale from more than one row; "
                "use a per-token, per-group or static scale",
            )
    return measured


def measured_values(scale: DynamicScale) -> Node:
    """The tensor whose magnitudes give the scale."""
    node = behind(scale.measured, keeps_values)
    return behind(operand(node), keeps_values) if is_op(node, aten.abs) else node
