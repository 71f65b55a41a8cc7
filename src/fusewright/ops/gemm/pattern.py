"""Linear layers: a GEMM against the transpose of a graph input, or our own `linear` node."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusewright.compat.inductor import SCALED_MATMULS
from fusewright.dtypes import FLOAT_DTYPES
from fusewright.graph.nodes import (
    argument,
    aten,
    behind,
    describe,
    is_op,
    is_row_view,
    keeps_values,
    operand,
    same_shape,
    shape,
    value,
)
from fusewright.ops.gemm.library import LINEAR
from fusewright.ops.gemm.spec import LinearSpec
from fusewright.ops.packed.op import PACKED_LINEAR
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.weight import QuantWeight
from fusewright.reporting.site import Code, Reason


@dataclass(frozen=True)
class LinearMatch:
    out: Node
    spec: LinearSpec | PackedLinearSpec
    x: Node
    companion: Node | None  # the scale of `x`, or the order of its columns
    own: tuple[Any, ...]  # the weight, and the layer's other operands or None

    def shares_launch_with(self, other: "LinearMatch") -> bool:
        return self._kind() == other._kind()

    def _kind(self) -> Any:
        fakes = [node and value(node) for node in self.own]
        kind = (
            QuantWeight.of(self.spec.format, *fakes).kind if isinstance(self.spec, PackedLinearSpec) else None
        )
        return (
            self.spec,
            self.x,
            self.companion,
            kind,
            [None if fake is None else fake.dtype for fake in fakes],
        )


def recognize_linear(node: Node) -> LinearMatch | Reason | None:
    """A product of two activations is no linear layer, and gets no remark."""
    if node.target is LINEAR.op:
        spec, (x, x_scale, (weight,), scales, biases) = LINEAR.as_call(*node.args)
        return _match(node, spec, x, weight, next(iter(biases), None), x_scale, *scales)
    if node.target is PACKED_LINEAR.op:
        spec, (x, order, *lists) = PACKED_LINEAR.as_call(*node.args)
        return LinearMatch(
            node, spec, behind(x, is_row_view), order, tuple(next(iter(own), None) for own in lists)
        )
    if is_op(node, *SCALED_MATMULS):
        return _scaled(node)
    if not is_op(node, aten.mm, aten.addmm) or value(node).dtype not in FLOAT_DTYPES:
        return None
    *biases, x, right = (source for source in node.args[:3] if isinstance(source, Node))
    weight = _transposed_input(right)
    plain = argument(node, "alpha") in (None, 1) and argument(node, "beta") in (None, 1)
    if weight is None or not plain or any(not same_shape(shape(bias), shape(node)[1:]) for bias in biases):
        return None
    return _match(node, LinearSpec(value(node).dtype), x, weight, biases[0] if biases else None)


def _scaled(node: Node) -> LinearMatch | Reason:
    weight = _transposed_input(operand(node, 1))
    if weight is None and operand(node, 1).op == "placeholder":
        return Reason(Code.UNSUPPORTED, f"the weight of {describe(node)} is stored transposed")
    if weight is None:
        return Reason(
            Code.UNSUPPORTED, f"the weight of {describe(node)} is computed in the graph; store it as FP8"
        )
    listed = [argument(node, name) for name in ("scale_a", "scale_b")]
    scales = [scale for item in listed for scale in (item if isinstance(item, list | tuple) else [item])]
    per_block = any(sum(not same_shape([size], [1]) for size in shape(scale)) > 1 for scale in scales)
    if len(scales) != 2 or per_block or argument(node, "scale_result") is not None:
        return Reason(
            Code.UNSUPPORTED, f"the scales of {describe(node)} are not per tensor, token or channel"
        )
    spec = LinearSpec(value(node).dtype, fast_accum=bool(argument(node, "use_fast_accum")))
    return _match(node, spec, operand(node), weight, argument(node, "bias"), *scales)


def _match(
    out: Node, spec: LinearSpec, x: Node, weight: Node, bias: Node | None, *scales: Any
) -> LinearMatch:
    """Each layer reads its input through views of its own, so siblings are found behind them."""
    x_scale = scales[0] and behind(scales[0], keeps_values) if scales else None
    return LinearMatch(
        out, spec, behind(x, is_row_view), x_scale, (weight, scales[1] if scales[1:] else None, bias)
    )


def _transposed_input(node: Node) -> Node | None:
    if not is_op(node, aten.permute) or list(argument(node, "dims")) != [1, 0]:
        return None
    weight = operand(node)
    return weight if weight.op in ("placeholder", "get_attr") else None
