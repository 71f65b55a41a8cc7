"""An op whose reference is too slow to trace is one node of a graph, run by torch until it is fused."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.config import Config
from fusewright.graph.nodes import is_item
from fusewright.ops.region import Plan, Region, switched_off
from fusewright.ops.spec import Spec
from fusewright.target import detect_target


class Traced:
    def __init__(
        self,
        name: str,
        schema: str,
        as_call: Callable[..., tuple[Spec, tuple[Any, ...]]],
        library: Callable[..., list[Tensor]],
        *,
        ends_layer: bool = False,
    ) -> None:
        """`as_call` turns the node's arguments into a spec and its operands. `library` is like a launcher.

        `ends_layer` says that no region reads its result, so a deep graph can be split after it.
        """
        self.as_call, self.ends_layer, self._is_list = as_call, ends_layer, schema.endswith("[]")

        def run(*arguments: Any) -> Any:
            spec, operands = as_call(*arguments)
            outputs = library(spec, detect_target(operands[0].device), *operands)
            return outputs if self._is_list else outputs[0]

        def fake(*arguments: Any) -> Any:
            spec, operands = as_call(*arguments)
            spec.validate(*operands)
            outputs = spec.allocate(*operands)
            return outputs if self._is_list else outputs[0]

        torch.library.define(f"fusewright::{name}", schema, tags=torch.Tag.flexible_layout)
        torch.library.impl(f"fusewright::{name}", "CompositeExplicitAutograd", run)
        torch.library.register_fake(f"fusewright::{name}", fake)
        self.op = getattr(torch.ops.fusewright, name).default

    def match(self, config: Config, node: Node) -> Plan | None:
        """The node alone, under the switch that is named after its part."""
        if node.target is not self.op:
            return None
        spec, operands = self.as_call(*node.args)
        results = {node: spec.outputs[0]}
        if self._is_list:
            results = {
                user: name for user in node.users for i, name in enumerate(spec.outputs) if is_item(user, i)
            }
        anchors = tuple(results)[:1]
        if not config.enabled(switch := f"fuse_{spec.parts[0]}"):
            return Plan(anchors, spec.parts, declined=switched_off(switch))
        return Plan(anchors, spec.parts, (Region(spec, operands, results),))
