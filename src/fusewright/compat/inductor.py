"""Inductor: hooking in, compiling, and carrying remarks through its cache."""

import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.utils import counters
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import fwd_only, stable_topological_sort
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["CustomGraphPass", "stable_topological_sort"]

SCALED_MATMULS = (torch.ops.aten._scaled_mm, torch.ops.aten._scaled_mm_v2)
_HOOK = "post_grad_custom_pre_pass"


class CacheRemarks:
    """Text that travels with a compiled graph through Inductor's cache.

    Inductor stores what a compile added to its counters and adds it again on a hit, so a remark is a
    counter's name. Only remarks left after this object was made are taken.
    """

    _PREFIX = "fusewright:"

    def __init__(self) -> None:
        self._taken = {
            key: count for key, count in counters["inductor"].items() if key.startswith(self._PREFIX)
        }

    def leave(self, tag: str, text: str) -> None:
        counters["inductor"][f"{self._PREFIX}{tag}:{text}"] += 1

    def take(self, tag: str) -> Iterator[str]:
        prefix = f"{self._PREFIX}{tag}:"
        for key, count in list(counters["inductor"].items()):
            if key.startswith(prefix):
                yield from [key.removeprefix(prefix)] * (count - self._taken.get(key, 0))
                self._taken[key] = count


class _InTurn(CustomGraphPass):
    def __init__(self, passes: Sequence[Any]) -> None:
        self._passes = passes

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self._passes:
            graph_pass(graph)

    def uuid(self) -> Any:
        """A pass without an identity turns the cache off, as it would on its own."""
        parts = [item.uuid() if isinstance(item, CustomGraphPass) else None for item in self._passes]
        return None if None in parts else tuple(parts)


class _OuterProductsAsMul(CustomGraphPass):
    """A backport of torch 2.13's decomposition. As a matmul, a rotary table costs three launches."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target not in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default):
                continue
            depth = node.all_input_nodes[0].meta["val"].shape[-1]
            if isinstance(depth, int) and depth == 1:
                node.target = torch.ops.aten.mul.Tensor

    def uuid(self) -> Any:
        return "outer products as mul"


def declare_opaque_ops(graph: Graph) -> None:
    """Register now the fallbacks that Inductor would add as it meets each op.

    Before torch 2.13 it then prints the op's inputs, and theirs in turn. Behind a few layers of our ops,
    that takes exponential time.
    """
    if torch.__version__ >= "2.13" or not inductor_config.implicit_fallbacks:
        return
    from torch._inductor import lowering
    from torch._library.utils import get_layout_constraint_tag

    for node in graph.nodes:
        for op in (node.target, *node.args[:1]):  # an op that mutates is its wrapper's first argument
            known = lowering.lowerings, lowering.decompositions
            if isinstance(op, torch._ops.OpOverload) and not any(op in table for table in known):
                tag = get_layout_constraint_tag(op, with_default=True)
                lowering.make_fallback(op, lowering.tag_to_layout_constraint(tag), warn=False)


def settings_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """`torch.compile`'s `mode` and `options` as Inductor settings."""
    from_mode = torch._inductor.list_mode_options(mode) if mode and mode != "default" else {}
    return from_mode | {name.replace("-", "_"): value for name, value in (options or {}).items()}


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], graph_pass: CustomGraphPass, settings: dict[str, Any]
) -> Callable[..., Any]:
    """Compile with `graph_pass` after any that the user has installed. No global setting is left changed."""
    from torch._inductor.compile_fx import compile_fx

    installed = settings.get(_HOOK, getattr(inductor_config, _HOOK)) or []
    earlier = list(installed) if isinstance(installed, list | tuple) else [installed]
    if torch.__version__ < "2.13":
        earlier.append(_OuterProductsAsMul())
    hook = _InTurn([*earlier, graph_pass]) if earlier else graph_pass
    compiled: Any = compile_fx(module, example_inputs, config_patches=settings | {_HOOK: hook})
    return compiled


def cached_apart(facts: object) -> contextlib.AbstractContextManager[Any]:
    """Graphs compiled inside share no cache entry with those of other `facts`."""
    settings: Any = torch.compiler.config
    tag = settings.cache_key_tag + hashlib.sha256(repr(facts).encode()).hexdigest()
    context: contextlib.AbstractContextManager[Any] = settings.patch(cache_key_tag=tag)
    return context


def prepare_cpp_compiler() -> None:
    """Inductor probes the CPU and precompiles its header at the first kernel, which can overlap tracing."""
    source = """#include <torch/csrc/inductor/cpp_prefix.h>
    extern "C" void kernel() { at::vec::Vectorized<float>(0); }"""
    with contextlib.suppress(Exception):  # the first real kernel reports it
        from torch._inductor.codecache import CppPythonBindingsCodeCache

        CppPythonBindingsCodeCache.load_pybinding([], source)


def caches_are_on() -> bool:
    return bool(inductor_config.fx_graph_cache and not inductor_config.force_disable_caches)


class _PassHasRun(Exception):
    pass


def run_pass_only(
    module: GraphModule, example_inputs: Sequence[Any], graph_pass: CustomGraphPass, settings: dict[str, Any]
) -> Callable[..., Any]:
    """Take a copy of the graph as far as `graph_pass`, past every cache, and return the graph as it was."""
    from torch._inductor.compile_fx import _recursive_post_grad_passes, compile_fx
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.virtualized import V

    def stop_after_passes(graph: GraphModule, inputs: Sequence[Any], **options: Any) -> None:
        view_to_reshape(graph)
        with V.set_fake_mode(detect_fake_mode(inputs)), torch.no_grad():
            _recursive_post_grad_passes(graph, is_inference=options.get("is_inference", False))
        raise _PassHasRun

    patches = settings | {_HOOK: graph_pass, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    with torch._functorch.config.patch(enable_autograd_cache=False), contextlib.suppress(_PassHasRun):
        inner_compile: Any = stop_after_passes
        compile_fx(copy.copy(module), example_inputs, inner_compile, patches)
    return module.forward


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def graph_kind(graph: Graph) -> Literal["inference", "training", "backward"]:
    """From AOTAutograd's names for the inputs, since torch 2.11 does not tell a pass."""
    names = [node.name for node in graph.find_nodes(op="placeholder")]
    if any(name.startswith("tangents") for name in names):
        return "backward"
    return "training" if any(name.startswith("primals") for name in names) else "inference"


def is_erased(node: Node) -> bool:
    return node._erased


@contextlib.contextmanager
def faking(values: Sequence[Any]) -> Iterator[None]:
    """The fake mode of `values`. What torch asks about sizes to pick a view's strides adds no guard."""
    mode = next(value.fake_mode for value in values if hasattr(value, "fake_mode"))
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        yield


def post_grad_graph(function: Callable[..., Any], fakes: Sequence[Any]) -> Graph:
    """`function` of fake tensors, decomposed as the graphs that a pass sees are."""
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    with faking(fakes):
        module = fwd_only(function, fakes)
    view_to_reshape(module)
    return module.graph


def with_symbolic_tokens(make: Callable[[Any], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
    """The tensors that `make(tokens)` allocates, as fakes whose token count is not known."""
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, hint = ShapeEnv(), 7
    symbol = shapes.create_symbol(hint, ConstantSource("tokens"), DimDynamic.DYNAMIC)
    with FakeTensorMode(shape_env=shapes):
        return make(shapes.create_symintnode(symbol, hint=hint))


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Run ops for real in the middle of a compile, whatever modes the caller has on."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast(), torch.no_grad():
        yield
