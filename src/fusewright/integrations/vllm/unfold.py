"""Writes vLLM's ops out in plain torch while the pass runs, and puts back those that it did not take.

So one set of recognizers, checks and reasons serves both, and vLLM's own fusions and kernels get the rest.
"""

import re
from typing import Any

from torch.fx import Graph, Node, map_arg

from fusewright.compat.dispatch import FUNCTIONALIZED_V2
from fusewright.compat.inductor import is_erased, stable_topological_sort
from fusewright.compiler.pipeline import located
from fusewright.graph.subgraph import provenance_of
from fusewright.integrations.vllm.call import VllmCall, name_of
from fusewright.integrations.vllm.functional import as_first_version
from fusewright.integrations.vllm.patterns import PATTERNS, Unsupported
from fusewright.reporting.site import Code, Reason, Site

# These need no test: an IR op is spelled by its own definition, and a collective must not run in a pass.
_TRUSTED = ("vllm_ir.", "vllm.all_reduce")
_PLUMBING = (
    r"ir/|distributed/|_aiter_ops|\S*custom_ops?\.py|model_executor/(parameter|layers/(utils|linear|fusion))"
)
_PLUMBING_FRAME = re.compile(rf' *File "[^"]*/vllm/({_PLUMBING}).*?(?= *File "|\Z)', re.DOTALL)


class _Unfolded:
    """The call stays in the graph, cut off from its readers and from all that it only reads."""

    def __init__(self, call: VllmCall) -> None:
        self._node = node = call.node
        graph, results = node.graph, list(call.results())
        copies = dict(zip(call.pattern.find_nodes(op="placeholder"), call.inputs, strict=True))
        with graph.inserting_before(node):
            graph.graph_copy(call.pattern, copies)
        inner = [copy for original, copy in copies.items() if original.op != "placeholder"]
        for copy in inner:
            copy.meta = {"val": copy.meta["val"]} | provenance_of(node)
        self._handed_on = [(old, copies[new]) for old, new in results if new.op == "placeholder"]
        self._results = [(old, copies[new]) for old, new in results if new.op != "placeholder"]
        for old, new in self._results:
            old.replace_all_uses_with(new)
        for copy in reversed(inner):
            if not copy.users:
                graph.erase_node(copy)
        self._inner = [copy for copy in inner if not is_erased(copy)]
        # An input may be replaced by a fusion before it. Whichever node reads it then knows by what.
        self._readers = {
            source: (copy, position)
            for copy in self._inner
            for position, source in enumerate(copy.args)
            if isinstance(source, Node) and source in call.inputs and source not in call.written
        }
        self._arguments = node.args, node.kwargs
        self._rewire(node.args, node.kwargs, lambda source: None if source in self._readers else source)

    def _rewire(self, args: Any, kwargs: Any, change: Any) -> None:
        self._node.args, self._node.kwargs = map_arg((args, kwargs), change)

    def close(self) -> None:
        if any(map(is_erased, self._inner)):
            self._drop()
        else:
            self._restore()

    def _drop(self) -> None:
        graph = self._node.graph
        for old, source in self._handed_on:
            old.replace_all_uses_with(source)
        for node in (*self._node.users, self._node):
            graph.erase_node(node)

    def _restore(self) -> None:
        current = {source: copy.args[position] for source, (copy, position) in self._readers.items()}
        self._rewire(*self._arguments, lambda source: current.get(source, source))
        for old, new in self._results:
            new.replace_all_uses_with(old, delete_user_cb=lambda user: user not in self._inner)
        for copy in reversed(self._inner):
            if not copy.users:  # dead-code elimination would keep a collective
                copy.graph.erase_node(copy)


class Unfolder:
    def __init__(self) -> None:
        self._disagreements: dict[str, str | None] = {}

    def unfold(self, graph: Graph) -> tuple[list[_Unfolded], list[Site]]:
        """With a site for each op that had to stay as it is."""
        unfolded, declined = [], []
        for node in graph.nodes:
            if trace := node.meta.get("stack_trace"):  # so that a site's line is the model's
                node.meta["stack_trace"] = _PLUMBING_FRAME.sub("", trace)
        for found in [node for node in graph.nodes if name_of(node) in PATTERNS and node.users]:
            node, call = self._tested(found)
            if isinstance(call, VllmCall):
                unfolded.append(_Unfolded(call))
            else:
                check: Any = "failed" if call.code == Code.CHECK_FAILED else "unchecked"
                site = Site(status="declined", parts=PATTERNS[name_of(node)][0], check=check, reason=call)
                declined.append(located(site, node))
        return unfolded, declined

    def _tested(self, node: Node) -> tuple[Node, VllmCall | Reason]:
        """With the node that now holds the call."""
        try:
            node = as_first_version(node) if node.target is FUNCTIONALIZED_V2 else node
            return node, self._compared(VllmCall(node))
        except Unsupported as unsupported:
            return node, Reason(Code.UNSUPPORTED, f"{name_of(node)} {unsupported}")

    def _compared(self, call: VllmCall) -> VllmCall | Reason:
        if call.name.startswith(_TRUSTED):
            return call
        if call.form not in self._disagreements:
            self._disagreements[call.form] = call.disagreement()
        if fault := self._disagreements[call.form]:
            message = f"{call.name} does not compute what Fusewright takes it for: {fault}"
            return Reason(Code.CHECK_FAILED, message)
        return call


def fold(graph: Graph, unfolded: list[_Unfolded]) -> None:
    for call in reversed(unfolded):
        call.close()
    if unfolded:
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
