"""One call of a vLLM op in a graph, beside its pattern in plain torch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusewright.compat.dispatch import (
    FUNCTIONALIZED,
    FUNCTIONALIZED_V2,
    argument_schema,
    mutated_arguments,
    tree_leaves,
)
from fusewright.compat.inductor import post_grad_graph, real_tensors
from fusewright.compiler.check.compare import FP32_NOISE
from fusewright.compiler.check.judge import Criteria, fault_in
from fusewright.graph.listing import op_name
from fusewright.graph.nodes import argument, is_single_element, same_shape, shape, value
from fusewright.graph.subgraph import Builder, same_strides
from fusewright.integrations.vllm.patterns import PATTERNS, Unsupported
from fusewright.ops.inputs import CheckCase, Noise, in_layout_of, traced_shape
from fusewright.ops.row.inputs import row_counts


def name_of(node: Node) -> str:
    """The op's, also where a wrapper has made it functional."""
    if node.target in (FUNCTIONALIZED, FUNCTIONALIZED_V2):
        return str(getattr(node.args[0], "overloadpacket", ""))
    return op_name(node)


class VllmCall:
    def __init__(self, node: Node) -> None:
        """Raises `Unsupported`."""
        self.node, self.name = node, name_of(node)
        wrapped = node.target is FUNCTIONALIZED
        op: Any = node.args[0] if wrapped else node.target
        self._arguments = {
            name: node.kwargs.get(name, default) if wrapped else argument(node, name)
            for name, default in argument_schema(op)
        }
        self.written: list[Any] = [self._arguments[name] for name in mutated_arguments(op)]
        self.inputs = node.all_input_nodes
        self._first_item = int(wrapped)  # the wrapper's first item is what the op itself returns
        self.pattern = post_grad_graph(self._trace, [value(source) for source in self.inputs])
        self.outputs: list[Node] = tree_leaves(self.pattern.output_node().args)
        for ours, theirs in zip(map(value, self.outputs), self._declared(), strict=True):
            if ours.dtype != theirs.dtype or not same_shape(ours.shape, theirs.shape):
                raise Unsupported(
                    f"gives {list(theirs.shape)} of {theirs.dtype}, not {list(ours.shape)} of {ours.dtype}"
                )
            if "quant" in PATTERNS[self.name][0] and not same_strides(ours, theirs):
                raise Unsupported(f"lays out a result with the strides {list(theirs.stride())}")

    def _trace(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self.inputs, tensors, strict=True))
        return tree_leaves(PATTERNS[self.name][1](*map_arg(list(self._arguments.values()), given.get)))

    def _declared(self) -> list[Tensor]:
        return tree_leaves(value(self.node))[self._first_item :]

    def results(self) -> Iterator[tuple[Node, Node]]:
        """Each node of the graph that holds a result, with the pattern's node for it.

        That is a placeholder for an argument that the op declares as mutated, but hands on as it is.
        """
        if isinstance(value(self.node), Tensor):
            yield self.node, self.outputs[0]
            return
        for item in list(self.node.users):
            index: Any = item.args[1]
            yield item, self.outputs[index - self._first_item]

    @property
    def form(self) -> str:
        """Equal for calls that differ only in which tensors they are given."""

        def layout(node: Node) -> str:
            return str((value(node).dtype, shape(node), value(node).stride()))

        return f"{self.name}{map_arg(list(self._arguments.values()), layout)}"

    def disagreement(self) -> str | None:
        """How vLLM's kernel differs from the pattern, which is what replacements are checked against."""
        computed = [output for output in self.outputs if output.op != "placeholder"]
        theirs, ours = Builder(self.inputs), Builder(self.pattern.find_nodes(op="placeholder"))
        theirs.copy([self.node])
        ours.copy(node for node in self.pattern.nodes if node.op == "call_function")
        whole, count = theirs.copies[self.node], len(computed)
        items = (theirs.item(whole, self._first_item + index) for index in range(count))
        kernel = theirs.finish([whole] if isinstance(value(whole), Tensor) else list(items))
        pattern = ours.finish(ours.copies[output] for output in computed)
        x = next(node for node in self.inputs if node not in self.written)
        names = ("codes", "scales") if "quant" in PATTERNS[self.name][0] else ("out", "residual")
        noise = max(torch.finfo(value(x).dtype).eps, FP32_NOISE)
        criteria = Criteria(names[:count], (True,) * count, noise, mixes=False, padded=False)
        with real_tensors():
            faults = (fault_in(kernel, pattern, case, criteria) for case in self._cases(x))
            return next(filter(None, faults), None)

    def _cases(self, x: Node) -> Iterator[CheckCase]:
        for rows, kind in row_counts(x):
            noise, inputs = Noise(kind), []
            for node in self.inputs:
                sizes = traced_shape(node)
                if is_single_element(node):
                    data = torch.full(sizes, 0.0061, device="cpu")
                elif len(sizes) == 1:
                    data = noise.weight(sizes)
                else:
                    data = noise.hard_rows(rows.resize(sizes), 2**-8, kind)
                inputs.append(in_layout_of(value(node), data))
            yield CheckCase(inputs, kind, rows)
