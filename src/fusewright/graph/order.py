"""Keeps collectives in the order in which they were traced, which is the one that all ranks share."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusewright.compat.distributed import is_torch_collective, is_wait
from fusewright.graph.nodes import is_all_reduce_op, is_tensor, nearest_sources, value

TURN = "collective_turn"  # in a node's `meta`


@torch.library.custom_op("fusewright::after", mutates_args=())
def _after(x: Tensor, earlier: Tensor) -> Tensor:
    """A copy of `x` that no scheduler can make before `earlier`."""
    return x.clone()


_after.register_fake(lambda x, earlier: x.clone())


def _is_collective(node: Node) -> bool:
    return is_torch_collective(node) or is_all_reduce_op(node)


def number_collectives(graph: Graph) -> None:
    for number, node in enumerate(filter(_is_collective, graph.nodes)):
        node.meta[TURN] = number


def turn(node: Node) -> int:
    number: int = node.meta[TURN]
    return number


def collectives_behind(nodes: Iterable[Node]) -> set[Node]:
    """The nearest ones on each path. Any that lie behind those have earlier turns."""
    return set(nearest_sources(nodes, _is_collective))


def pin_order(graph: Graph) -> None:
    """Inductor orders its own collectives, but takes ours for ordinary ops. Where data flow does not already
    tie one of ours to its neighbor, as it does in a transformer, a copy does.
    """
    for earlier, later in itertools.pairwise(sorted(filter(_is_collective, graph.nodes), key=turn)):
        has_ours = is_all_reduce_op(earlier) or is_all_reduce_op(later)
        if not has_ours or earlier in collectives_behind(later.all_input_nodes):
            continue
        result = next(filter(is_tensor, (*filter(is_wait, earlier.users), earlier, *earlier.users)))
        source = next(filter(is_tensor, later.all_input_nodes))
        with graph.inserting_before(later):
            copy = graph.call_function(torch.ops.fusewright.after.default, (source, result))
        with value(source).fake_mode:
            copy.meta["val"] = value(source).clone()
        later.replace_input_with(source, copy)
