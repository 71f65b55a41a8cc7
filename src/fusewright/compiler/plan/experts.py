"""Regions at our `moe` and `route` nodes, each of which is replaced whole."""

from torch.fx import Node

from fusewright.compiler.graph.nodes import is_item
from fusewright.compiler.plan.region import Plan, Region, switched_off
from fusewright.config import Config
from fusewright.ops.library import CALLS, MOE, ROUTE


def plan_experts(config: Config, node: Node) -> Plan | None:
    if node.target is not MOE and node.target is not ROUTE:
        return None
    spec, operands = CALLS[node.target](*node.args)
    results = {node: "out"}
    if node.target is ROUTE:
        results = {user: "weights" if is_item(user, 0) else "ids" for user in node.users}
    anchors = tuple(results)[:1]
    if not config.enabled(switch := f"fuse_{spec.op}"):
        return Plan(anchors, spec.parts, declined=switched_off(switch))
    return Plan(anchors, spec.parts, (Region(spec, operands, results),))
