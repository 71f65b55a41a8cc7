"""Offers vLLM's quantizers at AITER's range, as vLLM's own fusions with AITER do.

vLLM limits fnuz codes to 224 and gives dynamic scales a floor. AITER uses all 240, and has no floor.
Codes times scales mean the same either way, and vLLM reads them in no other way.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from fusewright.compat.inductor import is_erased
from fusewright.graph.nodes import aten, is_op
from fusewright.graph.subgraph import between
from fusewright.ops.row.patterns.quant import QuantMatch, is_quant_anchor, recognize_quant

_NO_FLOOR = 1e-10
_WITH_CONSTANTS = (aten.div, aten.clamp_min, aten.clamp_max)


@contextlib.contextmanager
def at_aiter_range(graph: Graph) -> Iterator[None]:
    """A quantizer that no region has taken by the end gets its own constants back."""
    matches = [recognize_quant(node) for node in graph.nodes if is_quant_anchor(node)]
    changes = {
        node: new for match in matches if isinstance(match, QuantMatch) for node, new in _changes(match)
    }
    before = {node: node.args[1] for node in changes}
    for node, constant in changes.items():
        node.update_arg(1, constant)
    yield
    for node, old in before.items():
        if not is_erased(node):
            node.update_arg(1, old)


def _changes(match: QuantMatch) -> Iterator[tuple[Node, float]]:
    quant = match.quant
    if quant.power_of_two_scales or quant.amax_max is not None:
        return
    operands = [node for node in (match.source, match.static_scale, match.zero_point) if node is not None]
    for node in between(operands, [match.codes]):
        if not is_op(node, *_WITH_CONSTANTS) or not isinstance(constant := node.args[1], int | float):
            continue
        if abs(constant) == quant.max_code:
            yield node, math.copysign(torch.finfo(quant.dtype).max, constant)
        elif constant == quant.scale_min > _NO_FLOOR:
            yield node, _NO_FLOOR
