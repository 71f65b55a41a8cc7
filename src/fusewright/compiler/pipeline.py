"""One graph's way through recognize, plan, select, check and commit."""

from dataclasses import replace

from torch.fx import Graph

from fusewright.compat.inductor import graph_kind, is_erased, stable_topological_sort
from fusewright.compiler.graph.provenance import calling_frame, module_path
from fusewright.compiler.graph.subgraph import splice
from fusewright.compiler.plan.region import Plan
from fusewright.compiler.plan.row import RowPlanner
from fusewright.compiler.select import Selector
from fusewright.config import Config
from fusewright.reporting.site import Code, Reason, Site

_TRAINING = Reason(
    Code.TRAINING, "the graph records gradients; run it under torch.no_grad() or inference_mode()"
)


def fuse(graph: Graph, config: Config, selector: Selector) -> list[Site]:
    """Rewrite `graph`, and return its sites. An `id` holds the site's scope until the report completes it.

    Each site is committed before the next is recognised, so no record points at a replaced node.
    """
    kind = graph_kind(graph)
    if kind == "backward":
        return []
    if kind == "inference" and config.level > 0:
        graph.eliminate_dead_code()  # a dead reader would count as a consumer
    planner = RowPlanner(config)
    sites = []
    for find in (planner.plan_core, planner.plan_quantiser):
        for node in list(graph.nodes):
            plan = None if is_erased(node) or not node.users else find(node)
            if plan is None:
                continue
            if kind == "training":
                plan = Plan(plan.anchor, plan.parts, declined=_TRAINING)
            choice = selector.choose(plan)
            sites.append(_located(choice.site, plan))
            if choice.region and choice.replacement:
                splice(choice.replacement, choice.region.inputs, list(choice.region.results), plan.anchor)
    if any(site.status == "fused" for site in sites):
        stable_topological_sort(graph)
    return sites


def _located(site: Site, plan: Plan) -> Site:
    module = module_path([plan.anchor, *plan.anchor.all_input_nodes])
    source, function = calling_frame(plan.anchor) or (None, "unknown")
    return replace(site, id=module or function, module=module, source=source)
