"""What Dynamo knows about the nodes of a graph that it has traced."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._guards import TracingContext
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_ALIGNMENT = 64  # bytes; more than Inductor assumes of any input
_LOCAL_EFFECTS = ("_log_api_usage_once", "setitem", "_enter_autocast", "_exit_autocast")


def example(node: Node) -> Any:
    """A fake of the node's value."""
    return node.meta.get("example_value")


def fake_for_backend(node: Node) -> Any:
    """Dynamo gives its backend a new fake mode."""
    value, mode = example(node), TracingContext.get().fake_mode
    return mode.from_tensor(value) if mode and isinstance(value, Tensor) else value


def input_meta(node: Node) -> dict[str, Any]:
    """For an input that stands for `node` in another graph."""
    return {key: node.meta[key] for key in ("example_value", "tensor_dict") if key in node.meta}


def is_size(node: Node) -> bool:
    """A size, or a condition on sizes."""
    return isinstance(example(node), SymInt | torch.SymBool | int)


def symbol(node: Node) -> Hashable:
    """The expression of a varying size, in which sizes that were found equal are one."""
    value = example(node)
    return value.node.expr if isinstance(value, SymInt) else None


def symbol_arguments(arguments: Sequence[Node]) -> dict[Hashable, Node]:
    return {symbol(node): node for node in reversed(arguments) if isinstance(example(node), SymInt)}


def symbols_in(value: Any) -> list[Hashable]:
    return sorted(free_symbols(value), key=str) if isinstance(value, Tensor | SymInt) else []


def _plain(tensor: Any) -> list[Tensor]:
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor] if isinstance(tensor, Tensor) else []
    return [inner for name in tensor.__tensor_flatten__()[0] for inner in _plain(getattr(tensor, name))]


def layout(value: Any) -> Hashable:
    """All that compiled code assumes about an input."""
    if not isinstance(value, Tensor):
        return str(value) if isinstance(value, SymInt) else id(value)
    kind = repr((type(value), value.dtype, value.device, value.shape, value.stride(), value.requires_grad))
    if is_traceable_wrapper_subclass(value):
        names, settings = value.__tensor_flatten__()
        return kind, repr(settings), *(layout(getattr(value, name)) for name in names)
    return kind, str(value.storage_offset() * value.itemsize % _ALIGNMENT)


def storages(nodes: Iterable[Node]) -> list[Hashable]:
    return [StorageWeakRef(tensor.untyped_storage()) for node in nodes for tensor in _plain(example(node))]


def changes_state(node: Node) -> bool:
    """Whether a node with no value may change how later ones run. Gradients may be switched off again."""
    name = getattr(node.target, "__name__", str(node.target))
    if (
        node.users
        or example(node) is not None
        or name in _LOCAL_EFFECTS
        or name.startswith(("_assert", "_check"))
    ):
        return False
    if name == "_set_grad_enabled":
        return bool(node.args[0])
    return node.op == "call_function" and not isinstance(
        node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket
    )
