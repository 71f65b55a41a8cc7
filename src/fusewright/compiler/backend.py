"""The torch.compile backend."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from fusewright.compat import dynamo, inductor
from fusewright.compiler.fusion_pass import FusionPass
from fusewright.compiler.piecewise import CannotSplit, PiecewiseGraph, Subgraph, cut
from fusewright.config import ConfigLike
from fusewright.errors import FusionError, cause_of
from fusewright.graph.provenance import module_path
from fusewright.reporting.report import Report, require_found, require_fused
from fusewright.reporting.site import Code, Reason, Site


class Backend:
    """`torch.compile(fn, backend=Backend(config))`. Inductor compiles the graph, with our pass in front."""

    __name__ = "fusewright"

    def __init__(self, config: ConfigLike = None, *, generate_code: bool = True) -> None:
        """Without `generate_code`, graphs are planned and checked afresh, and then run as they were."""
        self._generate_code = generate_code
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
        compiled = self.compile("graph", module, example_inputs, inductor.settings_for(mode, options))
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
    ) -> Callable[..., Any]:
        """Compile one graph, and report it under `name`. `piecewise` compiles equal layers once."""
        dynamo.specialize_kernel_constants(module)
        if where := dynamo.graph_break(module):
            self.journal.add_note(Reason(Code.GRAPH_BREAK, f"a graph break may hide sites: {where}"))
        graph = self._cut(name, module) if piecewise and self._generate_code else None
        first_new = len(self.journal.sites)
        self._pass.skip_remarks()
        self._pass.graph_name = name
        try:
            try:
                compiled = (
                    self._compile_piecewise(name, graph, example_inputs, settings)
                    if graph
                    else self._compile_whole(module, example_inputs, settings)
                )
            finally:
                self._pass.collect(name)
            require_fused(self.journal.sites[first_new:], self.config.require)
        except Exception as error:
            cause = cause_of(error)
            if not isinstance(cause, FusionError):
                raise
            return _raising(str(cause))
        return compiled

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
        compile_graph = inductor.compile_graph if self._generate_code else inductor.run_pass_only
        # A cached graph brings its sites along, and Inductor's own key holds no module's name.
        with inductor.cached_apart(sorted({module_path([node]) or "" for node in module.graph.nodes})):
            return compile_graph(module, example_inputs, self._pass, settings)

    def _compile_piecewise(
        self, name: str, graph: PiecewiseGraph, example_inputs: Sequence[Any], settings: dict[str, Any]
    ) -> Callable[..., Any]:
        compiled: dict[Subgraph, Callable[..., Any]] = {}
        found: dict[Subgraph, list[Site]] = {}
        sites, cached = list[Site](), True
        for subgraph, original in graph.originals.items():
            if original not in compiled:
                compiled[original] = self._compile_whole(*graph.extract(original, example_inputs), settings)
                taken = list(self._pass.take())
                found[original] = [site for own, _ in taken for site in own]
                cached &= all(was_cached for _, was_cached in taken)
            sites += subgraph.sites_like(original, found[original])
        self.journal.add_graph(name, sites, cached=cached)
        return graph.joined(compiled)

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
