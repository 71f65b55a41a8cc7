"""What an explanation says of a site beyond its outcome: its savings, its graphs and its neighbors."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from fusewright.compat.dispatch import FUNCTIONALIZED, tree_leaves
from fusewright.compat.distributed import is_wait
from fusewright.compiler.select import Choice
from fusewright.graph.listing import listing
from fusewright.graph.nodes import aten, is_op, is_tensor, operand, value
from fusewright.graph.subgraph import size_hint
from fusewright.ops import OPS
from fusewright.reporting.site import Listing, Neighbor, Saving, Site


class Details:
    def __init__(self, graph: Graph) -> None:
        """Neighbors are noted before any rewrite, so that they do not depend on what fuses."""
        self._known: dict[Node, dict[str, Any]] = {
            node: {"position": position, "neighbours": _neighbors(node)}
            for position, node in enumerate(graph.nodes)
            if node.users
        }

    def add(self, sites: list[tuple[Node, Site]], choice: Choice) -> list[Site]:
        """For the sites of one choice, before it is committed. The first carries what they share."""
        first, *others = (replace(site, **self._known.get(anchor, {})) for anchor, site in sites)
        if choice.region is None or choice.replacement is None:
            return [first, *others]
        before, after = choice.region.original(), choice.replacement
        saved = Saving(*(old - new for old, new in zip(_cost(before), _cost(after), strict=True)))
        first = replace(first, saved=saved, listing=Listing(listing(before), listing(after)))
        return [first, *(replace(site, region=first.id) for site in others)]


def _neighbors(node: Node) -> tuple[Neighbor, ...]:
    return tuple(dict.fromkeys(found for op in OPS.values() if op.neighbors for found in op.neighbors(node)))


def _is_kernel(node: Node) -> bool:
    """Views, picking an item, and waiting for a collective launch nothing."""
    if node.target is FUNCTIONALIZED:
        return True
    is_free = getattr(node.target, "is_view", True) or is_wait(node)
    return not is_free and any(isinstance(item, Tensor) for item in tree_leaves(value(node)))


def _cost(graph: Graph) -> tuple[int, int]:
    """Launches and bytes, at one kernel for each op. Both sides must read each input once and write each
    output once, so that is left out, and so is the cache that `index_put` updates in place.
    """

    def maker(node: Node) -> Node:
        return node if _is_kernel(node) or not node.all_input_nodes else maker(operand(node))

    kernels = list(filter(_is_kernel, graph.nodes))
    outputs = set(map(maker, graph.output_node().all_input_nodes))
    moved = sum(_size(value(node)) for node in kernels if node not in outputs)
    read: set[Node] = set()
    for source in (source for node in kernels for source in node.all_input_nodes if is_tensor(source)):
        origin = maker(source)
        if not is_op(origin, aten.index_put) and (origin.op != "placeholder" or origin in read):
            moved += _size(value(source))
        read.add(origin)
    return len(kernels), moved


def _size(values: Any) -> int:
    def elements(tensor: Tensor) -> int:
        return math.prod(size_hint(n) for dim, n in enumerate(tensor.shape) if size_hint(tensor.stride(dim)))

    return sum(item.itemsize * elements(item) for item in tree_leaves(values) if isinstance(item, Tensor))
