"""Regions around a scan node: `[the arithmetic of its gates] -> scan -> [gated norm]`."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.nodes import (
    ahead,
    argument,
    aten,
    behind,
    is_op,
    is_view,
    only_user,
    operand,
    same_shape,
    same_size,
    shape,
)
from fusewright.graph.pattern import Var, call
from fusewright.ops.gated_norm.op import NORM_AND_GATE, gate_source
from fusewright.ops.region import Plan, Region, cycle_through
from fusewright.ops.scan.spec import ScanOperands, ScanSpec
from fusewright.ops.traced import Traced

SCAN = Traced(ScanSpec, switch="fuse_recurrent")

X, A, BIAS = Var("x"), Var("a"), Var("bias")
_RATE = -call(aten.exp, A)
_SUM = X + BIAS
_DECAY = _RATE * call(aten.where, call(aten.gt, _SUM, 20), _SUM, call(aten.log1p, call(aten.exp, _SUM)))
_SIGMOID = call(aten.sigmoid, X)


def plan(config: Config, node: Node) -> Plan | None:
    found = SCAN.match(config, node)
    if found is None or found.declined:
        return found
    alone = found.regions[0]
    with_gates = _with_gates(_with_groups(alone))
    regions = (_with_norm(with_gates), with_gates if with_gates.operands != alone.operands else None, alone)
    return replace(found, regions=tuple(filter(None, regions)))


def _with_groups(region: Region) -> Region:
    """A model may repeat `q` and `k` for each head of their group."""
    q, k = map(_before_repeats, region.operands[:2])
    return (
        replace(region, operands=(q, k, *region.operands[2:])) if same_shape(shape(q), shape(k)) else region
    )


def _before_repeats(heads: Node) -> Node:
    repeated = behind(heads, is_view)
    if not is_op(repeated, aten.expand) or not is_op(source := operand(repeated), aten.unsqueeze):
        return heads
    return operand(source) if argument(source, "dim") == 3 and len(shape(source)) == 5 else heads


def _with_gates(region: Region) -> Region:
    spec: Any = region.spec
    given: Any = ScanOperands(*region.operands)
    if given.beta is not None and (found := _SIGMOID.match(given.beta)):
        spec, given = replace(spec, beta_logits=True), given._replace(beta=found["x"])
    if given.rate is not None:
        if (found := _RATE.match(behind(given.rate, _only_broadcasts))) and same_shape(
            shape(found["a"]), shape(given.rate)
        ):
            spec, given = replace(spec, log_rate=True), given._replace(rate=found["a"])
    elif given.beta is not None and given.dt_bias is None and not spec.softplus:
        for found in _DECAY.matches(given.dt, {}):
            if len(shape(found["bias"])) == 1:
                spec = replace(spec, softplus=True, log_rate=True)
                given = given._replace(dt=found["x"], rate=found["a"], dt_bias=found["bias"])
                break
    return replace(region, spec=spec, operands=tuple(given))


def _only_broadcasts(node: Node) -> bool:
    return is_op(node, aten.select, aten.expand, aten.unsqueeze)


def _with_norm(region: Region) -> Region | None:
    """Where a head is one group, for one token of each sequence."""
    given: Any = ScanOperands(*region.operands)
    out = next((node for node, name in region.results.items() if name == "out"), None)
    views = list(ahead(out, is_view)) if out else []
    norm = only_user(views[-1]) if views and all(map(only_user, views)) else None
    if norm is None or norm.target is not NORM_AND_GATE.op or not same_size(shape(given.v)[1], 1):
        return None
    norm_spec, (x, gate, weight) = NORM_AND_GATE.as_call(*norm.args)
    if x is not views[-1] or shape(weight) != (norm_spec.group,):
        return None
    given = given._replace(gate=gate_source(gate, norm_spec.group), norm_weight=weight)
    spec: Any = region.spec
    return Region(
        replace(spec, norm=norm_spec),
        tuple(given),
        {norm if node is out else node: name for node, name in region.results.items()},
        refusal=cycle_through([given.gate], region.results),
    )
