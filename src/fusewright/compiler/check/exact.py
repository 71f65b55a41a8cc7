"""Nodes in fp64, as the truth that both the original and the replacement are measured against."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusewright.compat.inductor import SCALED_MATMULS
from fusewright.graph.nodes import argument, aten, is_op
from fusewright.ops import OPS
from fusewright.ops.weight import QuantWeight

_AS_CALL = {op.traced.op: op.traced.as_call for op in OPS.values() if op.traced}


def widened(item: Any) -> Any:
    if isinstance(item, torch.dtype) and item.is_floating_point:
        return torch.float64
    return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item


def exact_product(node: Node, values: Mapping[Node, Any]) -> Tensor | list[Tensor] | None:
    """The result of a node that has no fp64 form, or whose weight must be widened piece by piece."""
    args: Any = map_arg(node.args, values.__getitem__)
    if node.target in _AS_CALL:
        spec, (first, *others) = _AS_CALL[node.target](*args)
        results = spec.reference(first.double(), *others)
        return results[0] if len(results) == 1 else results
    if is_op(node, aten.mm):
        return QuantWeight(args[1].T).multiply(args[0].double())
    if is_op(node, aten.addmm):
        return QuantWeight(args[2].T, bias=args[0]).multiply(args[1].double())
    if not is_op(node, *SCALED_MATMULS):
        return None
    given: Any = map_arg(
        [argument(node, name) for name in ("scale_a", "scale_b", "bias")], values.__getitem__
    )
    x_scale, scale = (item[0] if isinstance(item, list | tuple) else item for item in given[:2])
    result = QuantWeight.dense(args[1].T, scale).multiply(args[0].double() * x_scale.reshape(-1, 1))
    return result if given[2] is None else result + given[2]
