"""RMSNorm, found from its inverse square root, and the residual add before it."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusewright.graph.nodes import (
    REDUCTIONS,
    ahead,
    aten,
    behind,
    constant,
    describe,
    is_float_cast,
    is_glue,
    is_item,
    is_narrowing,
    is_op,
    is_row_view,
    is_widening,
    keeps_rows,
    keeps_values,
    narrowest,
    only_user,
    operand,
    reduces_last_dim,
    same_shape,
    same_size,
    shape,
    static_size,
    trail,
    value,
    width,
)
from fusewright.graph.pattern import Num, Var
from fusewright.ops.row.spec import Norm
from fusewright.reporting.site import Code, Reason

X, Y = Var("x"), Var("y")
_PLUS_CONSTANT = X + Num("constant")
_LONGEST_TAIL = 8  # nodes from a norm's inverse square root to its result
_SQUARE = X**2 | X * X
_SCALED = X / Num("divisor") | X * Num("factor")


@dataclass(frozen=True)
class NormMatch:
    x: Node
    weight: Node | None
    out: Node
    norm: Norm


@dataclass(frozen=True)
class AddMatch:
    x: Node
    residual: Node
    total: Node  # the value that the norm reads
    narrowed: tuple[Node, ...]  # its casts to the residual stream's dtype, where the sum is kept in fp32


def is_norm_anchor(node: Node) -> bool:
    """LayerNorm is not a candidate, and neither is a square root that no reduction feeds."""
    if not (is_op(node, aten.rsqrt, aten.sqrt) or (is_op(node, aten.pow) and constant(node.args[1]) == -0.5)):
        return False
    variance, _ = _split_epsilon(node)
    if is_op(variance, aten.var) or (is_item(variance, 0) and is_op(variance.args[0], aten.var_mean)):
        return False
    return is_op(node, aten.rsqrt) or any(
        is_op(n, *REDUCTIONS) for n in (variance, *variance.all_input_nodes)
    )


def recognize_norm(anchor: Node) -> NormMatch | Reason:
    variance, eps = _split_epsilon(anchor)
    x = _squared_input(variance)
    if isinstance(x, Reason):
        return x
    if eps < 0:
        return _lookalike(anchor, f"has the negative epsilon {eps}")
    product = _scaling(anchor, x)
    if isinstance(product, Reason):
        return product
    normalized, gain = product
    rounding, out = torch.float32, normalized
    if gain is None:
        path = _straight_path(normalized)
        user = only_user(path[-1])
        if user is not None and (gain := _gain(user, path[-1])):
            rounding, out = narrowest(path), user
    out = next((node for node in _straight_path(out) if is_narrowing(node)), out)
    weight, offset = gain or (None, 0.0)
    return NormMatch(x, weight, out, Norm(eps, offset, rounding))


def norm_ending_in(out: Node) -> tuple[Node, NormMatch] | None:
    """The anchor and the match of the norm whose result is `out`."""
    level = [out]
    for _ in range(_LONGEST_TAIL):
        for anchor in filter(is_norm_anchor, level):
            match = recognize_norm(anchor)
            if isinstance(match, NormMatch) and match.out is out:
                return anchor, match
        level = list(dict.fromkeys(source for node in level for source in node.all_input_nodes))
    return None


def recognize_add(x: Node) -> AddMatch | None:
    add = operand(x) if is_narrowing(x) and only_user(operand(x)) else x
    terms = (X + Y).match(add) if is_op(add, aten.add) else None
    if terms is None or not all(same_shape(shape(term), shape(add)) for term in terms.values()):
        return None
    casts = [user for node in ahead(x, is_row_view) for user in node.users if is_narrowing(user)]
    narrowed = tuple(cast for cast in casts if value(cast).dtype == value(casts[0]).dtype)
    return AddMatch(terms["x"], terms["y"], x, narrowed)


def _lookalike(node: Node, difference: str) -> Reason:
    return Reason(Code.UNRECOGNIZED, f"not an RMSNorm: {describe(node)} {difference}")


def _split_epsilon(anchor: Node) -> tuple[Node, float]:
    radicand = behind(operand(anchor), is_glue)
    terms = _PLUS_CONSTANT.match(radicand)
    return (behind(terms["x"], is_glue), terms["constant"]) if terms else (radicand, 0.0)


def _squared_input(variance: Node) -> Node | Reason:
    scaled = _SCALED.match(variance)
    reduction = behind(scaled["x"], is_glue) if scaled else variance
    if is_op(reduction, aten.add):
        return _lookalike(reduction, "adds an epsilon that is not a constant; use a Python float")
    if not is_op(reduction, aten.sum if scaled else aten.mean):
        return _lookalike(variance, "is not a mean")
    if not reduces_last_dim(reduction):
        return _lookalike(reduction, "does not reduce the last dimension alone")
    square = _SQUARE.match(operand(reduction))
    if square is None:
        return _lookalike(reduction, "is not a mean of squares")
    x = behind(square["x"], keeps_rows)
    if scaled:
        count = static_size(width(x)) or math.nan
        if not math.isclose(scaled.get("divisor", count), count * count * scaled.get("factor", 1 / count)):
            return _lookalike(variance, f"does not divide by the width, {width(x)}")
    if is_op(x, aten.sub) and is_op(x.args[1], aten.mean):
        return _lookalike(x, "subtracts the mean, as LayerNorm does")
    return x


def _scaling(anchor: Node, x: Node) -> tuple[Node, tuple[Node, float] | None] | Reason:
    """The node that scales `x` by the inverse RMS, and the weight if that was applied first."""
    factor, inverted = anchor, not is_op(anchor, aten.sqrt)
    while (user := only_user(factor)) is not None:
        if is_op(user, aten.reciprocal):
            inverted = not inverted
        elif not (is_glue(user) or (X * 1).match(user)):
            break
        factor = user
    if user is None:
        return Reason(Code.INTERMEDIATE_USED, f"the inverse RMS {describe(factor)} has several users")
    if not is_op(user, aten.mul if inverted else aten.div) or not (inverted or user.args[1] is factor):
        return _lookalike(user, "does not scale by the inverse RMS")
    scaled = user.args[0] if user.args[1] is factor else user.args[1]
    per_row = (*shape(user)[:-1], 1)
    if not isinstance(scaled, Node) or not same_shape(shape(scaled), shape(user)):
        return _lookalike(user, "does not scale a whole row")
    if not same_shape(shape(factor), per_row[len(per_row) - len(shape(factor)) :]) or not same_size(
        value(factor).numel(), math.prod(per_row)
    ):
        return _lookalike(user, "does not scale each row by its own RMS")
    if behind(scaled, keeps_rows) is x:
        return user, None
    weighted = behind(scaled, is_widening)
    for side in weighted.all_input_nodes:
        if behind(side, keeps_rows) is x and (gain := _gain(weighted, side)):
            return user, gain
    return _lookalike(user, f"scales {describe(scaled)}, but the RMS is that of {describe(x)}")


def _straight_path(node: Node) -> list[Node]:
    """`node` and the casts and views after it, for as long as nothing else uses them."""
    path = [node]
    while (user := only_user(path[-1])) is not None and (is_float_cast(user) or is_row_view(user)):
        path.append(user)
    return path


def _gain(product: Node, rows: Node) -> tuple[Node, float] | None:
    """The weight and its offset, if `product` multiplies `rows` by one value for each column."""
    others = [node for node in product.all_input_nodes if node is not rows]
    if not is_op(product, aten.mul) or len(others) != 1 or not same_shape(shape(product), shape(rows)):
        return None
    if not same_size(width(others[0]), width(rows)):
        return None
    weight, offset = behind(others[0], keeps_values), 0.0
    if is_op(weight, aten.add) and (terms := _PLUS_CONSTANT.match(weight)):
        weight, offset = terms["x"], terms["constant"]
    views = trail(weight, keeps_values)
    # With one token, any activation has a weight's size. Only its rank or origin tells them apart.
    is_weight = any(len(shape(node)) == 1 for node in views) or views[-1].op != "call_function"
    return (views[-1], offset) if is_weight and same_size(value(weight).numel(), width(rows)) else None
