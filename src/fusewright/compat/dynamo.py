"""Dynamo: its frames, its symbolic floats and its cache of compiled code."""

import inspect
import itertools
import os
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusewright.dtypes import is_fp8

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_RESUMED = "torch_dynamo_resume_in"
_USES_CONSTANTS = ("sqrt", "rms_norm", "sigmoid", "tanh", "erf")
_serial_numbers = itertools.count()


def specialize_kernel_constants(module: GraphModule) -> None:
    """Under `dynamic=True` a Python float becomes a tensor input. Keep epsilons and limits as constants."""
    for node in module.graph.nodes:
        number = node.meta.get("example_value")
        if isinstance(number, torch.SymFloat) and number.node.hint is not None and _feeds_a_kernel(node, 6):
            guard_scalar(number)


def _feeds_a_kernel(node: Node, steps: int) -> bool:
    dtype = getattr(node.meta.get("example_value"), "dtype", None)
    if dtype is not None and is_fp8(dtype):
        return True
    if any(name in str(getattr(node.target, "__name__", node.target)) for name in _USES_CONSTANTS):
        return True
    return steps > 0 and any(_feeds_a_kernel(user, steps - 1) for user in node.users)


def is_propagating_shapes(op: Any) -> bool:
    """Whether Dynamo runs a call of `op` that it has already recorded, only for its result's shape."""
    return getattr(torch._dynamo.utils.get_current_node(), "target", None) is op


def is_users_file(path: str) -> bool:
    """Neither torch's nor ours."""
    return not any(map(Path(path).is_relative_to, _LIBRARIES))


def ends_the_call(module: GraphModule) -> bool:
    """Whether the graph being compiled is the last fragment of the user's compiled function."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or reason.graph_break:
        return False
    running = [TracingContext.get().traced_code[0].co_name]
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        if is_users_file(frame.f_code.co_filename):
            running.append(frame.f_code.co_name)
        frame = frame.f_back
    return all(name.startswith(_RESUMED) for name in running[:-1])


def is_whole_call(module: GraphModule, function: Callable[..., Any]) -> bool:
    """Whether the graph being compiled holds all that a call of `function` does."""
    return TracingContext.get().traced_code[0] is function.__code__ and graph_break(module) is None


def graph_break(module: GraphModule) -> str | None:
    """What cut this graph short, and where."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    frames = [f" at {Path(frame.filename).name}:{frame.lineno}" for frame in reason.user_stack[-1:]]
    return reason.reason.strip().splitlines()[0] + "".join(frames)


def loses_side_effects(function: Any) -> bool:
    """Before torch 2.13, traced code changes a copy of a default argument, and not the argument."""
    defaults = [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    return torch.__version__ < "2.13" and any(isinstance(item, list | dict | set) for item in defaults)


def without_giving_up() -> Any:
    """Behind a graph break, Dynamo compiles a layer anew for each `layer_idx`, and stops after eight."""
    settings: Any = torch._dynamo.config
    return settings.patch(allow_unspec_int_on_nn_module=True, recompile_limit=64)


def mark_varying(tensor: torch.Tensor, dims: Iterable[int]) -> None:
    """Compile for any size of these dimensions at once, unless the code itself fixes them."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def layout_guard(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that its arguments have these tensors' types, dtypes, devices, sizes and strides."""
    # A subclass may keep them in Python.
    if any(type(tensor) is not torch.nn.Parameter for tensor in tensors):
        return lambda *_: False
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def private_caller(label: str) -> Callable[..., Any]:
    """A new function `(function, args, kwargs)` that returns whether it ran compiled, and the call's result.

    Dynamo keeps compiled code, its recompile limit and what it has seen vary for each code object and its
    name. Compiling through a function of its own keeps one model from affecting another.
    """

    def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return torch.compiler.is_dynamo_compiling(), function(*args, **kwargs)

    code = call.__code__.replace(co_name=f"{label}_{next(_serial_numbers)}")
    return types.FunctionType(code, call.__globals__)


def would_compile() -> bool:
    """False where the user has switched Dynamo off, or watches the ops in a dispatch mode."""
    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return not (is_off or torch._C._len_torch_dispatch_stack()) and eval_frame._stance.stance != "force_eager"


def call_compiled(compiled: Callable[..., Any], *args: Any) -> Any:
    """Before 2.14, torch takes another thread's FX trace for this one's, and refuses to run. So wait."""
    try:
        return compiled(*args)
    except RuntimeError as error:
        if "using FX to symbolically trace" not in str(error):
            raise
    with compile_lock:
        return compiled(*args)
