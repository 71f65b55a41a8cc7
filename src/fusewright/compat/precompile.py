"""Compiled graphs as torch's ahead-of-time precompile stores them, and the settings that they depend on."""

import contextlib
import functools
import importlib
import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_cacheable
from torch._inductor.codecache import compiled_fx_graph_hash
from torch.fx import Graph, GraphModule

from fusewright.errors import first_line
from fusewright.portable import Describer, NotPortable, digest

_CHANGE_NO_CODE = ("base_dir", "debug_dir_root", "recompile_limit", "accumulated_recompile_limit")


def torch_settings() -> str:
    """All that Inductor's own key holds beside a graph, and Dynamo's and AOTAutograd's settings."""
    graph = Graph()
    graph.output(())
    configs: list[Any] = [torch._dynamo.config, torch._functorch.config]
    items = [item for config in configs for item in sorted(config.save_config_portable().items())]
    settings = Describer()([(name, value) for name, value in items if name not in _CHANGE_NO_CODE])
    own = compiled_fx_graph_hash(GraphModule({}, graph), [], {}, [])[0]
    return digest(own, settings, torch.backends.cpu.get_cpu_capability())


def why_not_serializable(module: GraphModule) -> str | None:
    """Such as a function whose code torch does not see."""
    try:
        check_cacheable(module)
    except BypassAOTAutogradCache as error:
        return first_line(error)
    return None


def serializable() -> contextlib.AbstractContextManager[Any]:
    """What is compiled inside can be pickled. It then passes Inductor's own cache by."""
    settings: Any = torch._functorch.config
    context: contextlib.AbstractContextManager[Any] = settings.patch(bundled_autograd_cache=True)
    return context


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):
            return _code_from, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, GraphModule):
            source = value.__self__.graph.python_code("self")
            return _forward_from, (source.src, source.globals)
        if isinstance(value, types.FunctionType) and "<locals>" in value.__code__.co_qualname:
            if entry := getattr(value, "serialize", lambda: None)():
                return _compiled_from, (pickle.dumps(entry),)
            if value.__globals__["__name__"].startswith(("torch._functorch", "torch._dynamo")):
                raise NotPortable("torch's compile cache does not take its graph")
        return NotImplemented


def _code_from(bare: bytes, constants: tuple[Any, ...]) -> Any:
    """Dynamo's constants include what Python's own never are, such as dtypes."""
    return marshal.loads(bare).replace(co_consts=constants)


def _forward_from(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    exec(source, names)
    return functools.partial(names["forward"], None)


def _compiled_from(entry: bytes) -> Callable[..., Any]:
    with torch._inductor.config.patch(enable_autograd_for_aot=True):
        return deserialize_bundled_cache_entry(pickle.loads(entry))


def dumps(value: Any) -> bytes:
    """A pickle that may hold modules, bytecode and what the backend has compiled."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
