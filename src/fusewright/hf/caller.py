"""Runs one kind of call compiled: from the compile cache if another process has left it there."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.fx import GraphModule

from fusewright.compat import dynamo
from fusewright.compat.dispatch import tree_leaves
from fusewright.compiler.backend import Backend, Compiled
from fusewright.compiler.stored import environment, store_for
from fusewright.config import Config
from fusewright.errors import first_line
from fusewright.portable import Describer
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.calls import Variant

if TYPE_CHECKING:
    from fusewright.hf.warm_start import WarmStart

Function = Callable[..., Any]
_log = logging.getLogger("fusewright")
_INDUCTOR_SETTINGS = {
    # torchao turns this on for the process, and Inductor then dissolves one-token matmuls before our pass.
    "coordinate_descent_tuning": False,
    # Padding a matmul of odd width, such as a router, is decided by the token count, and so recompiles.
    "shape_padding": False,
}
# The few small kernels that are left, such as a `StaticCache`'s counters, then share launches.
_ON_A_GPU = {"aggressive_fusion": True, "combo_kernels": True}
_NOT_KEPT = "is not kept for the next start"


@dataclass(frozen=True)
class CallGraph:
    compiled: Compiled
    devices: frozenset[torch.device]
    is_whole: bool  # it holds all that the call does


def is_one_gpu(devices: frozenset[torch.device]) -> bool:
    return len(devices) == 1 and next(iter(devices)).type == "cuda"


class Caller:
    """Gives whether the call ran compiled, and its result. A fault of the cache only makes it compile."""

    def __init__(
        self, model: nn.Module, variant: Variant, backend: Backend, launcher: Callable[[CallGraph], Function]
    ) -> None:
        self._phase, self._backend, self._launcher = variant.phase, backend, launcher
        self._function = dynamo.private_caller(variant.phase)
        self._traced: Function | None = None
        self._loaded: list[tuple[Any, Function]] = []  # each behind its guards
        self._scope: dict[str, Any] = {}  # of the call that Dynamo is running
        self._warm: WarmStart | None = None
        if backend.generates_code and not torch.is_grad_enabled() and (store := store_for(backend.config)):
            try:
                from fusewright.hf import warm_start

                facts = (environment(backend.config), Describer()(variant))
                self._warm = warm_start.WarmStart(store, facts, model, self._function)
            except Exception as error:
                self._note(_NOT_KEPT, first_line(error))

    def __call__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scope = {"function": function, "args": args, "kwargs": kwargs}
        if self._warm and dynamo.would_compile() and (loaded := self._stored(self._warm, scope)):
            return loaded(function, args, kwargs)
        if self._traced is None:
            _log.info("Tracing %s", self._phase)
            self._traced = torch.compile(self._function, backend=self._compile)
        self._scope = scope
        try:
            return dynamo.call_compiled(self._traced, function, args, kwargs)
        finally:
            self._scope = {}

    def _stored(self, warm: "WarmStart", scope: dict[str, Any]) -> Function | None:
        for accepts, call in self._loaded:
            if accepts(scope):
                return call
        try:
            if guarded := warm.load(scope, self._replayed):
                self._loaded.append(guarded)
                return guarded[1]
        except Exception as error:
            self._note("is compiled again, since it did not load", first_line(error))
        return None

    def _replayed(self, graph: CallGraph) -> Function:
        self._backend.replay(self._phase, graph.compiled)
        return self._launcher(graph)

    def _compile(self, module: GraphModule, inputs: Sequence[Any]) -> Function:
        warm, is_whole = self._warm, dynamo.is_whole_call(module, self._function)
        trace = self._trace(warm, module, is_whole) if warm else None
        if not (warm and trace):
            return self._launcher(self._graph(module, inputs, is_whole))
        with warm.compiling():
            graph = self._graph(module, inputs, is_whole)
        code, unsaved = self._launcher(graph), [trace] if graph.compiled.meets_requirements else []

        def saving_first(*args: Any) -> Any:
            if unsaved:
                try:
                    warm.save(unsaved.pop(), self._scope, graph)
                except Exception as error:
                    self._note(_NOT_KEPT, first_line(error))
            return code(*args)

        return saving_first

    def _trace(self, warm: "WarmStart", module: GraphModule, is_whole: bool) -> Any:
        try:
            if is_whole:
                return warm.trace(module)
            self._note(_NOT_KEPT, "a graph break splits it")
        except Exception as error:
            self._note(_NOT_KEPT, first_line(error))
        return None

    def _graph(self, module: GraphModule, inputs: Sequence[Any], is_whole: bool) -> CallGraph:
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        devices = frozenset(value.device for value in values if isinstance(value, torch.Tensor))
        settings = _INDUCTOR_SETTINGS | (_ON_A_GPU if is_one_gpu(devices) else {})
        piecewise = _compiles_piecewise(self._backend.config, inputs)
        compiled = self._backend.compile(self._phase, module, inputs, settings, piecewise=piecewise)
        return CallGraph(compiled, devices, is_whole)

    def _note(self, what: str, why: str) -> None:
        self._backend.journal.add_note(Reason(Code.NOT_STORED, f"{self._phase} {what}: {why}"))


def _compiles_piecewise(config: Config, inputs: Sequence[Any]) -> bool:
    """Where all is left to Inductor, as on a CPU, calling the subgraphs makes decode 3% slower."""
    has_kernels = config.providers or any(isinstance(item, torch.Tensor) and item.is_cuda for item in inputs)
    return config.enabled("compile_layers_once") and bool(has_kernels or config.compile_layers_once)
