"""Rotary embedding of the two halves of a head, the norm before it and the cache write after it."""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusewright.graph.nodes import (
    ahead,
    argument,
    aten,
    behind,
    is_float_cast,
    is_op,
    is_row_view,
    is_widening,
    operand,
    same_shape,
    same_size,
    shape,
    static_size,
    value,
    width,
)
from fusewright.graph.pattern import Var, call
from fusewright.ops.row.patterns.norm import NormMatch, norm_ending_in

X, Y, COS, SIN = Var("x"), Var("y"), Var("cos"), Var("sin")
_PLUS = X * COS + Y * SIN
_MINUS = call(aten.sub, X * COS, Y * SIN)
_NEGATED = -X


@dataclass(frozen=True)
class RopeMatch:
    x: Node
    cos: Node
    sin: Node
    out: Node


@dataclass(frozen=True)
class HeadNorm:
    anchor: Node
    match: NormMatch
    x: Node
    tokens_first: bool  # `x` is `[batch, tokens, heads, head_dim]`


@dataclass(frozen=True)
class CacheWrite:
    cache: Node
    positions: Node
    values: Node
    out: Node


def recognize_rope(out: Node) -> RopeMatch | None:
    for found in _PLUS.matches(out, {}):
        high, low = _joined_halves(found["y"]) or (None, None)
        negated = high and _NEGATED.match(high)
        if negated and low and _source_of_halves(low, negated["x"]) == found["x"]:
            return RopeMatch(found["x"], found["cos"], found["sin"], out)
    first, second = _joined_halves(behind(out, is_float_cast)) or (None, None)
    for found in _MINUS.matches(first, {}):
        swapped = found | {"x": found["y"], "y": found["x"]}
        x = _source_of_halves(found["x"], found["y"])
        if x is not None and next(_PLUS.matches(second, swapped), None):
            return RopeMatch(x, found["cos"], found["sin"], out)
    return None


def _joined_halves(node: Node) -> tuple[Node, Node] | None:
    if not is_op(node, aten.cat) or argument(node, "dim") not in (-1, len(shape(node)) - 1):
        return None
    chunks = argument(node, "tensors")
    return (chunks[0], chunks[1]) if len(chunks) == 2 else None


def _source_of_halves(low: Node, high: Node) -> Node | None:
    first, second = _piece(behind(low, is_widening)), _piece(behind(high, is_widening))
    if first is None or second is None or first[0] is not second[0]:
        return None
    half = static_size(width(low))
    whole = half is not None and same_size(width(high), half) and same_size(width(first[0]), 2 * half)
    return first[0] if whole and (first[1], second[1]) == (0, half) else None


def _piece(node: Node) -> tuple[Node, Any] | None:
    """The tensor of which `node` is adjacent columns, and the first of them."""
    if is_op(node, aten.slice) and argument(node, "step") == 1:
        cut, start = node, argument(node, "start") or 0
    elif is_op(node, operator.getitem) and is_op(node.args[0], aten.split, aten.split_with_sizes):
        cut = operand(node)
        start = sum(chunk.shape[-1] for chunk in value(cut)[: node.args[1]])
    else:
        return None
    source = behind(operand(cut), is_widening)
    return (source, start) if argument(cut, "dim") in (-1, len(shape(source)) - 1) else None


def recognize_head_norm(x: Node) -> HeadNorm | None:
    tokens_first = is_op(x, aten.permute) and list(argument(x, "dims")) == [0, 2, 1, 3]
    out = operand(x) if tokens_first else x
    found = norm_ending_in(out)
    if found is None or value(found[1].x).dtype != value(out).dtype:
        return None
    source = next(
        (node for node in ahead(found[1].x, is_row_view) if same_shape(shape(node), shape(out))), None
    )
    return HeadNorm(*found, source, tokens_first) if source else None


def recognize_cache_write(node: Node) -> CacheWrite | None:
    if is_op(node, aten.index_copy) and argument(node, "dim") in (2, -2):
        return CacheWrite(operand(node), argument(node, "index"), argument(node, "source"), node)
    if not is_op(node, aten.index_put) or argument(node, "accumulate"):
        return None
    *leading, positions = argument(node, "indices")
    values = argument(node, "values")
    return CacheWrite(operand(node), positions, values, node) if leading == [None, None] else None
