"""Rotary embedding, the norm before it and the cache write after it."""

import operator
from dataclasses import dataclass, replace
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
    is_tensor,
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
from fusewright.ops.rotary.fp8_cache import recognize_quantized
from fusewright.ops.rotary.spec import Pairs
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
    pairs: Pairs = "halves"
    rotary_dim: int | None = None
    tokens_first: bool = (
        False  # `x` and the tables are `[batch, tokens, heads, head_dim]`, though `out` is not
    )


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
    scale: Node | None  # by which they are quantized
    out: Node


def recognize_rope(out: Node) -> RopeMatch | None:
    if _swaps_heads_and_tokens(out):
        found = recognize_rope(operand(out))
        return replace(found, out=out, tokens_first=not found.tokens_first) if found else None
    found = _whole_rope(out) or _partial_rope(out)
    return found if found and all(len(shape(node)) == 4 for node in (found.x, found.cos, found.sin)) else None


def _swaps_heads_and_tokens(node: Node) -> bool:
    return is_op(node, aten.permute) and list(argument(node, "dims")) == [0, 2, 1, 3]


def _whole_rope(out: Node) -> RopeMatch | None:
    for found in _PLUS.matches(out, {}):
        zipped = _zipped(found["y"])
        high, low = zipped or _joined_halves(found["y"]) or (None, None)
        negated = high and _NEGATED.match(high)
        if (
            negated
            and low
            and (_source_of_pairs if zipped else _source_of_halves)(low, negated["x"]) == found["x"]
        ):
            return RopeMatch(
                found["x"], found["cos"], found["sin"], out, "interleaved" if zipped else "halves"
            )
    zipped = _zipped(behind(out, is_float_cast))
    first, second = zipped or _joined_halves(behind(out, is_float_cast)) or (None, None)
    for found in _MINUS.matches(first, {}):
        if next(_PLUS.matches(second, found | {"x": found["y"], "y": found["x"]}), None):
            if x := _source_of_pairs(found["x"], found["y"]):
                return RopeMatch(x, found["cos"], found["sin"], out, "interleaved" if zipped else "unzipped")
            if not zipped and (x := _source_of_halves(found["x"], found["y"])):
                return RopeMatch(x, found["cos"], found["sin"], out)
    return None


def _partial_rope(out: Node) -> RopeMatch | None:
    first, rest = _joined_halves(out) or (None, None)
    found = _whole_rope(first) if first else None
    if found is None or rest is None or (passed := _piece(rest)) is None:
        return None
    size = static_size(width(found.x))
    is_split = (
        _piece(found.x) == (passed[0], 0) and passed[1] == size and same_size(width(passed[0]), width(out))
    )
    return replace(found, x=passed[0], out=out, rotary_dim=size) if is_split else None


def _zipped(node: Node) -> tuple[Node, Node] | None:
    """The two of `stack(..., -1).flatten(-2)`."""
    columns = _joined_halves(operand(node)) if is_op(node, aten.reshape, aten.view) else None
    if columns is None or not all(
        is_op(column, aten.unsqueeze) and same_size(width(column), 1) for column in columns
    ):
        return None
    return operand(columns[0]), operand(columns[1])


def _source_of_pairs(even: Node, odd: Node) -> Node | None:
    first, second = (_piece(behind(node, is_widening), step=2) for node in (even, odd))
    if first is None or second != (first[0], 1) or first[1] != 0:
        return None
    return first[0] if same_size(width(first[0]), 2 * width(odd)) else None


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


def _piece(node: Node, step: int = 1) -> tuple[Node, Any] | None:
    """The tensor of which `node` is every `step`th column, and the first of them."""
    if is_op(node, aten.slice) and argument(node, "step") == step:
        cut, start = node, argument(node, "start") or 0
    elif (
        step == 1 and is_op(node, operator.getitem) and is_op(node.args[0], aten.split, aten.split_with_sizes)
    ):
        cut = operand(node)
        start = sum(chunk.shape[-1] for chunk in value(cut)[: node.args[1]])
    else:
        return None
    source = behind(operand(cut), is_widening)
    return (source, start) if argument(cut, "dim") in (-1, len(shape(source)) - 1) else None


def recognize_head_norm(rope: RopeMatch) -> HeadNorm | None:
    swaps = _swaps_heads_and_tokens(rope.x)
    out, tokens_first = operand(rope.x) if swaps else rope.x, swaps != rope.tokens_first
    found = norm_ending_in(out)
    if found is None or value(found[1].x).dtype != value(out).dtype:
        return None
    source = next(
        (node for node in ahead(found[1].x, is_row_view) if same_shape(shape(node), shape(out))), None
    )
    return HeadNorm(*found, source, tokens_first) if source else None


def multiplies_by_table(node: Node) -> bool:
    """By something that differs along a head and is shared by all heads, as any RoPE does."""
    if not is_op(node, aten.mul) or not all(map(is_tensor, node.args)):
        return False
    shapes = [shape(factor) for factor in node.all_input_nodes]
    is_wide = all(len(sizes) >= 4 and not same_size(sizes[-1], 1) for sizes in shapes)
    return is_wide and not same_shape(shapes[0], shapes[-1])


def recognize_cache_write(node: Node) -> CacheWrite | None:
    if is_op(node, aten.index_copy) and argument(node, "dim") in (2, -2):
        return CacheWrite(
            operand(node), argument(node, "index"), *recognize_quantized(argument(node, "source")), node
        )
    if not is_op(node, aten.index_put) or argument(node, "accumulate"):
        return None
    *leading, positions = argument(node, "indices")
    values = recognize_quantized(argument(node, "values"))
    return CacheWrite(operand(node), positions, *values, node) if leading == [None, None] else None
