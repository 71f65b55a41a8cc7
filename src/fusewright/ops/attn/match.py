"""An attention node, with the dequantization of an FP8 cache before it."""

import functools
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fusewright.config import Config
from fusewright.graph.nodes import describe, is_float_cast, only_user
from fusewright.ops.attn.library import ATTENTION
from fusewright.ops.attn.spec import AttentionSpec
from fusewright.ops.op import Matcher
from fusewright.ops.region import Plan
from fusewright.ops.rotary.fp8_cache import recognize_dequantized
from fusewright.reporting.site import Code, Reason


def rounds(config: Config, _: Graph) -> dict[int, Matcher]:
    return {20: functools.partial(_plan, config), 21: _left_dequantized}


def attention_call(node: Node) -> tuple[AttentionSpec, tuple[Any, ...]]:
    """On the caches themselves, if the node's keys and values are both dequantized."""
    spec, (q, k, v, mask, sinks, *scales) = ATTENTION.as_call(*node.args)
    keys, values = recognize_dequantized(k), recognize_dequantized(v)
    if keys.scale is None or values.scale is None:
        return spec, (q, k, v, mask, sinks, *scales)
    return spec, (q, keys.x, values.x, mask, sinks, keys.scale, values.scale)


def _plan(config: Config, node: Node) -> Plan | None:
    if (plan := ATTENTION.match(config, node)) is None or not plan.regions:
        return plan
    (alone,), operands = plan.regions, attention_call(node)[1]
    return (
        plan
        if operands == alone.operands
        else replace(plan, regions=(replace(alone, operands=operands), alone))
    )


def _left_dequantized(node: Node) -> Plan | None:
    user = only_user(node)
    if recognize_dequantized(node).scale is None or (user and is_float_cast(user)):
        return None
    if not (reader := next((own for own in node.users if own.target is not ATTENTION.op), None)):
        return None  # that attention's site has the reason
    why = f"every step dequantizes a whole FP8 cache, which {describe(reader)} reads"
    return Plan((node,), ("quant",), declined=Reason(Code.UNSUPPORTED, why))
