"""The torch.compile backend."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch.fx import GraphModule

from fusewright.compat import dynamo, inductor
from fusewright.compiler.fusion_pass import Findings, FusionPass
from fusewright.compiler.piecewise import CannotSplit, PiecewiseGraph, Subgraph, cut
from fusewright.config import ConfigLike
from fusewright.errors import FusionError, cause_of
from fusewright.graph.provenance import module_path
from fusewright.reporting.report import Report, require_found, require_fused
from fusewright.reporting.site import Code, Reason, Site

_log = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Compiled:
    """A graph's code, and what the pass has found in it."""

    code: Callable[..., Any]
    findings: Sequence[Findings] = ()
    meets_requirements: bool = True  # if not, the code raises


class Backend:
    """`torch.compile(fn, backend=Backend(config))`. Inductor compiles the graph, with our pass in front."""

    __name__ = "fusewright"

    def __init__(self, config: ConfigLike = None, *, generate_code: bool = True) -> None:
        """Without `generate_code`, graphs are planned and checked afresh, and then run as they were."""
        self.generates_code = generate_code
        self._pass = FusionPass(config, never_run=not generate_code)
        self.config = self._pass.config
        self.journal = self._pass.journal
        self.groups = self._pass.groups

    @property
    def report(self) -> Report:
        return self._pass.collected_report()

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        compiled = self.compile("graph", module, example_inputs, inductor.settings_for(mode, options)).code
        if self.config.require and dynamo.ends_the_call(module):
            try:
                require_found(self.journal.sites, self.config.require)
            except FusionError as error:
                return _raising(str(error))
        return compiled

    def compile(
        self,
        name: str,
        module: GraphModule,
        example_inputs: Sequence[Any],
        settings: dict[str, Any],
        *,
        piecewise: bool = False,
    ) -> Compiled:
        """Compile one graph, and report it under `name`. `piecewise` compiles equal layers once."""
        dynamo.specialize_kernel_constants(module)
        if where := dynamo.graph_break(module):
            self.journal.add_note(Reason(Code.GRAPH_BREAK, f"a graph break may hide sites: {where}"))
        graph = self._cut(name, module) if piecewise and self.generates_code else None
        first_new = len(self.journal.sites)
        self._pass.skip_remarks()
        self._pass.graph_name = name
        try:
            try:
                if graph:
                    compiled = self._compile_piecewise(name, graph, example_inputs, settings)
                else:
                    _log.info("Compiling %s", name)
                    compiled = Compiled(
                        self._compile_whole(module, example_inputs, settings), self._pass.take()
                    )
                self._pass.enter(name, compiled.findings)
            finally:
                self._pass.enter(name, self._pass.take())  # of a graph that has raised
            require_fused(self.journal.sites[first_new:], self.config.require)
        except Exception as error:
            cause = cause_of(error)
            if not isinstance(cause, FusionError):
                raise
            return Compiled(_raising(str(cause)), meets_requirements=False)
        return compiled

    def replay(self, name: str, compiled: Compiled) -> None:
        """Report a graph that another process has compiled."""
        self._pass.enter(name, [replace(findings, cached=True) for findings in compiled.findings])

    def _cut(self, name: str, module: GraphModule) -> PiecewiseGraph | None:
        try:
            return cut(module)
        except CannotSplit as why:
            self.journal.add_note(
                Reason(Code.SLOW_PATH, f"{name} compiles slowly, with all its layers in one graph: {why}")
            )
            return None

    def _compile_whole(
        self, module: GraphModule, example_inputs: Sequence[Any], settings: dict[str, Any]
    ) -> Callable[..., Any]:
        compile_graph = inductor.compile_graph if self.generates_code else inductor.run_pass_only
        # A cached graph brings its sites along, and Inductor's own key holds no module's name.
        with inductor.cached_apart(sorted({module_path([node]) or "" for node in module.graph.nodes})):
            return compile_graph(module, example_inputs, self._pass, settings)

    def _compile_piecewise(
        self, name: str, graph: PiecewiseGraph, example_inputs: Sequence[Any], settings: dict[str, Any]
    ) -> Compiled:
        compiled: dict[Subgraph, Callable[..., Any]] = {}
        found: dict[Subgraph, Findings] = {}
        sites, count = list[Site](), len(set(graph.originals.values()))
        for subgraph, original in graph.originals.items():
            if original not in compiled:
                _log.info("Compiling %s, subgraph %d of %d", name, len(compiled) + 1, count)
                compiled[original] = self._compile_whole(*graph.extract(original, example_inputs), settings)
                found[original] = Findings.merged(self._pass.take())
            sites += subgraph.sites_like(original, found[original].sites)
        return Compiled(graph.joined(compiled), [replace(Findings.merged(list(found.values())), sites=sites)])

    def reset(self) -> None:
        inductor.reset_cuda_graphs()

    def __deepcopy__(self, memo: Any) -> "Backend":
        """Transformers copies its `CompileConfig`, and Dynamo recompiles for every new backend object."""
        return self


def _raising(message: str) -> Callable[..., Any]:
    """Dynamo wraps, or even suppresses, what a backend raises. What the compiled code raises it passes on."""

    def refuse(*_: Any) -> NoReturn:
        raise FusionError(message)

    return refuse


def compile_with_defaults(
    module: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """The entry point behind `backend="fusewright"`."""
    return Backend()(module, example_inputs, **settings)
