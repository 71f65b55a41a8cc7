"""One graph's way through recognize, plan, select, check and commit."""

import re
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fusewright.compat.inductor import declare_opaque_ops, graph_kind, is_erased, stable_topological_sort
from fusewright.compiler.details import Details
from fusewright.compiler.select import Selector
from fusewright.config import Config
from fusewright.graph.listing import op_name
from fusewright.graph.order import number_collectives, pin_order
from fusewright.graph.provenance import calling_frame, module_path
from fusewright.graph.subgraph import splice
from fusewright.ops import OPS
from fusewright.ops.op import Matcher
from fusewright.ops.region import Plan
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

    Each site is committed before the next is recognized, so no record points at a replaced node.
    """
    kind = graph_kind(graph)
    if kind == "backward":
        return []
    number_collectives(graph)
    rounds: dict[int, list[Matcher]] = {}
    for op in OPS.values():
        for number, matcher in op.rounds(config, graph).items():
            rounds.setdefault(number, []).append(matcher)
    sites: list[Site] = []
    for _, matchers in sorted(rounds.items()):
        for node in list(graph.nodes):
            plans = () if is_erased(node) or not node.users else (find(node) for find in matchers)
            plan = next(filter(None, plans), None)
            if plan is None:
                continue
            if kind == "training":
                plan = Plan(plan.anchors, plan.parts, declined=_TRAINING)
            choice = selector.choose(plan)
            if not config.dump:
                choice = replace(choice, site=without_node_names(choice.site, graph))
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


def without_node_names(site: Site, graph: Graph) -> Site:
    """A node's name means something only beside a dump of its graph."""

    def plain(found: re.Match[str]) -> str:
        node = next((node for node in graph.nodes if node.name == found[1]), None)
        return found[0] if node is None else "an input" if node.op == "placeholder" else op_name(node)

    def worded(item: Any) -> Any:
        return replace(item, reason=Reason(item.reason.code, re.sub(r"%(\w+)", plain, item.reason.message)))

    return replace(
        worded(site) if site.reason else site,
        dropped_parts=tuple(map(worded, site.dropped_parts)),
        rejected_providers=tuple(map(worded, site.rejected_providers)),
    )


def located(site: Site, anchor: Node) -> Site:
    module = module_path([anchor, *anchor.all_input_nodes])
    source, function = calling_frame(anchor, innermost=site.parts[0] == "linear") or (None, "unknown")
    return replace(site, id=module or function, module=module, source=source)
