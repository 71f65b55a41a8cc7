"""One graph's way through recognize, plan, select, check and commit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch.fx import Graph, Node

from fusewright.compat.inductor import declare_opaque_ops, graph_kind, is_erased, stable_topological_sort
from fusewright.compiler.details import Details
from fusewright.compiler.graph.order import number_collectives, pin_order
from fusewright.compiler.graph.provenance import calling_frame, module_path
from fusewright.compiler.graph.subgraph import splice
from fusewright.compiler.plan.attention import plan_attention, plan_rope
from fusewright.compiler.plan.experts import plan_experts
from fusewright.compiler.plan.linear import LinearPlanner
from fusewright.compiler.plan.region import Plan
from fusewright.compiler.plan.row import RowPlanner
from fusewright.compiler.select import Selector
from fusewright.config import Config
from fusewright.reporting.site import Code, Reason, Site

_TRAINING = Reason(
    Code.TRAINING, "the graph records gradients; run it under torch.no_grad() or inference_mode()"
)


def prune(graph: Graph, config: Config) -> None:
    """Before `fuse`, since a dead reader would count as a consumer."""
    if graph_kind(graph) == "inference" and config.level > 0:
        graph.eliminate_dead_code()


def fuse(graph: Graph, config: Config, selector: Selector, details: Details | None = None) -> list[Site]:
    """Rewrite `graph`, and return its sites. An `id` holds the site's scope until the report completes it.

    Each site is committed before the next is recognised, so no record points at a replaced node.
    """
    kind = graph_kind(graph)
    if kind == "backward":
        return []
    number_collectives(graph)
    rows, linears = RowPlanner(config), LinearPlanner(config, graph)
    rounds: tuple[Callable[[Node], Plan | None], ...] = (
        partial(plan_rope, config),
        partial(plan_attention, config),
        partial(plan_experts, config),
        partial(linears.plan, with_norm=True),
        rows.plan_core,
        rows.plan_quantiser,
        linears.plan,
        partial(rows.plan_core, bare_gates=True),
        rows.plan_all_reduce,
    )
    sites: list[Site] = []
    for find in rounds:
        for node in list(graph.nodes):
            plan = None if is_erased(node) or not node.users else find(node)
            if plan is None:
                continue
            if kind == "training":
                plan = Plan(plan.anchors, plan.parts, declined=_TRAINING)
            choice = selector.choose(plan)
            found = [(anchor, located(choice.site, anchor)) for anchor in plan.anchors]
            for anchor, parts in choice.region.absorbed.items() if choice.region else ():
                found.append((anchor, located(replace(choice.site, parts=parts), anchor)))
            sites += details.add(found, choice) if details else [site for _, site in found]
            if choice.region and choice.replacement:
                splice(choice.replacement, choice.region.inputs, list(choice.region.results), plan.anchors[0])
    if any(site.status == "fused" for site in sites):
        pin_order(graph)
        stable_topological_sort(graph)
        declare_opaque_ops(graph)
    return sites


def located(site: Site, anchor: Node) -> Site:
    module = module_path([anchor, *anchor.all_input_nodes])
    source, function = calling_frame(anchor, innermost=site.parts[0] == "linear") or (None, "unknown")
    return replace(site, id=module or function, module=module, source=source)
