"""`gated_norm`: the norm after a recurrence."""

from dataclasses import replace

from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.nodes import is_view, static_size, trail, width
from fusewright.ops.gated_norm import inputs
from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.op import Op
from fusewright.ops.region import Plan
from fusewright.ops.traced import Traced

NORM_AND_GATE = Traced(GatedNormSpec, switch="fuse_recurrent", ends_layer=True)
_WIDEST_GROUP = 2**14


def gate_source(gate: Node, group: int) -> Node:
    """Before its reshapes, which would copy a slice of merged projections."""
    return [node for node in trail(gate, is_view) if (static_size(width(node)) or -1) % group == 0][-1]


def _plan(config: Config, node: Node) -> Plan | None:
    plan = NORM_AND_GATE.match(config, node)
    if plan is None or plan.declined:
        return plan
    spec, (x, gate, weight) = NORM_AND_GATE.as_call(*node.args)
    return replace(
        plan, regions=(replace(plan.regions[0], operands=(x, gate_source(gate, spec.group), weight)),)
    )


GATED_NORM = Op(
    GatedNormSpec,
    "run_gated_norm",
    inputs.gated_norm_inputs,
    inputs.examples,
    lambda spec, *_: f"a group is wider than {_WIDEST_GROUP}" if spec.group > _WIDEST_GROUP else None,
    lambda config, _: {21: lambda node: _plan(config, node)},  # after a scan could take it
    NORM_AND_GATE,
)
