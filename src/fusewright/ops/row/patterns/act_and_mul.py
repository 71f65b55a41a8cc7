"""SwiGLU and GeGLU, found from the product of the activation and `up`."""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusewright.graph.nodes import (
    aten,
    is_float_cast,
    is_glue,
    is_narrowing,
    is_op,
    is_pointwise,
    is_tensor,
    narrowest,
    only_user,
    same_shape,
    shape,
    trail,
)
from fusewright.graph.pattern import Num, Pattern, Var, at_least, at_most, call
from fusewright.ops.row.spec import ActAndMul

X = Var("x")
_LONGEST_ACTIVATION = 8


def _gelu(cdf: Pattern) -> Pattern:
    return (X * 0.5) * (cdf + 1) | (X * (cdf + 1)) * 0.5 | X * ((cdf + 1) * 0.5)


_ACTIVATIONS: dict[Any, Pattern] = {
    "silu": X / (call(aten.exp, -X) + 1) | X * call(aten.sigmoid, X | X * Num("alpha")),
    "gelu": _gelu(call(aten.erf, X * math.sqrt(0.5) | X / math.sqrt(2))),
    "gelu_tanh": _gelu(call(aten.tanh, (X + (X * X * X | X**3) * 0.044715) * math.sqrt(2 / math.pi))),
}
_OFFSET = X + Num("offset")
_CAPPED = at_most(X, Num("high"))
_CLAMPED = at_most(at_least(X, Num("low")), Num("high"))


@dataclass(frozen=True)
class ActAndMulMatch:
    gate: Node
    up: Node
    out: Node
    core: ActAndMul


def recognize_act_and_mul(product: Node) -> ActAndMulMatch | None:
    """Products are common, so one that is no gate gets no remark."""
    if not is_op(product, aten.mul) or not all(map(is_tensor, product.args)) or not shape(product):
        return None
    left, right = product.all_input_nodes[0], product.all_input_nodes[-1]
    for activated, other in ((left, right), (right, left)):
        for name, pattern in _ACTIVATIONS.items():
            found = pattern.match(activated)
            if found is None:
                continue
            shifted = _OFFSET.match(other) or X.match(other)
            assert shifted is not None
            gate, up, limit = _without_clamps(found["x"], shifted["x"])
            if not (same_shape(shape(gate), shape(product)) and same_shape(shape(up), shape(product))):
                return None
            rounding = narrowest(trail(activated, is_float_cast))
            core = ActAndMul(name, rounding, found.get("alpha", 1.0), limit, shifted.get("offset", 0.0))
            user = only_user(product)
            return ActAndMulMatch(gate, up, user if user and is_narrowing(user) else product, core)
    return None


def gates_after(source: Node) -> list[ActAndMulMatch]:
    """The gates within a few elementwise steps of `source`."""
    found, level = [], [source]
    for _ in range(_LONGEST_ACTIVATION):
        users = dict.fromkeys(user for node in level for user in node.users)
        level = [user for user in users if is_glue(user) or is_pointwise(user)]
        found += [gate for gate in map(recognize_act_and_mul, level) if gate]
        if found:
            break
    return found


def _without_clamps(gate: Node, up: Node) -> tuple[Node, Node, float | None]:
    """Clamps other than gpt-oss's stay outside the region."""
    capped, clamped = _CAPPED.match(gate), _CLAMPED.match(up)
    if capped and clamped and capped["high"] == clamped["high"] == -clamped["low"]:
        return capped["x"], clamped["x"], capped["high"]
    return gate, up, None
