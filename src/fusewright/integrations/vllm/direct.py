"""Chooses a kernel for vLLM to call directly, by taking a graph of that one op through the pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import set_default_torch_dtype

from fusewright.compat.inductor import post_grad_graph, with_symbolic_tokens
from fusewright.compiler.pipeline import fuse
from fusewright.compiler.select import Selector
from fusewright.config import Config
from fusewright.graph.nodes import is_our_op
from fusewright.reporting.site import Code, Reason, Site
from fusewright.target import Target, default_device, target_for

Layout = tuple[torch.dtype, Sequence[int | None]]  # None stands for the token count


@dataclass(frozen=True)
class Kernel:
    """A provider's op, which has passed its check with these options."""

    op: Any
    spec: str

    def __call__(self, *operands: Any) -> Any:
        return self.op(*operands, self.spec)


class DirectKernels:
    """Layers of one form share a check, and one site in the report."""

    def __init__(self, config: Config, by_default: bool = False, host_bound: range = range(0)) -> None:
        self.by_default, self.host_bound = by_default, host_bound  # as in `Settings`
        self._config = replace(config, level=max(config.level, 1))  # a kernel may be asked for by name
        self._selector = Selector(self._config)
        self.chosen: dict[Hashable, Kernel | None] = {}
        self.sites: dict[str, Site] = {}

    @property
    def target(self) -> Target:
        return target_for(self._config.target, default_device())

    def choose(self, name: str, function: Callable[..., Any], *layouts: Layout) -> Kernel | None:
        """The op for `function` of tensors with these layouts. `name` must tell all forms apart."""
        if name not in self.chosen:
            device = default_device()

            def allocate(tokens: Any) -> list[Tensor]:
                shapes = ((dtype, [tokens if n is None else n for n in sizes]) for dtype, sizes in layouts)
                return [torch.empty(sizes, dtype=dtype, device=device) for dtype, sizes in shapes]

            with set_default_torch_dtype(torch.float32), torch.device("cpu"):  # vLLM builds under others
                graph = post_grad_graph(function, with_symbolic_tokens(allocate))
                site, *_ = fuse(graph, self._config, self._selector)
            whole = site.status == "fused" and not site.dropped_parts
            if site.status == "fused" and not whole:
                site = Site(status="declined", parts=site.parts, reason=site.dropped_parts[0].reason)
            node: Any = next(filter(is_our_op, graph.nodes), None)
            self.chosen[name] = Kernel(node.target, node.args[-1]) if whole else None
            self.sites[name] = replace(site, id=name, module=name, source=None)
        return self.chosen[name]

    def decline(self, name: str, part: str, why: str) -> None:
        reason = Reason(Code.UNSUPPORTED, f"vLLM keeps its own kernel, since {why}")
        self.sites[name] = Site(id=name, module=name, status="declined", parts=(part,), reason=reason)
