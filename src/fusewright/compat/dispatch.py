"""torch's dispatcher."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

FUNCTIONALIZED = auto_functionalized
FUNCTIONALIZED_V2 = auto_functionalized_v2


def call_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """Call an op's implementation directly, so that an active dispatch mode sees the ops inside it."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@functools.cache
def argument_schema(op: Any) -> tuple[tuple[str, Any], ...]:
    """The name and default of each argument of an op."""
    return tuple((argument.name, argument.default_value) for argument in op._schema.arguments)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What matmuls are cast to on this device, if autocast is on."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def mutated_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_write]


def unwrapped(items: Iterable[Any]) -> Iterator[Any]:
    """In place of a subclass that only wraps tensors, as torchao's and DTensor do, those tensors."""
    for item in items:
        if type(item) in (Tensor, torch.nn.Parameter) or not is_traceable_wrapper_subclass(item):
            yield item
        else:
            yield from unwrapped(getattr(item, name) for name in item.__tensor_flatten__()[0])


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, fast: bool, out: Tensor) -> None:
    torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=out.dtype, use_fast_accum=fast, out=out)


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory under a storage that holds just this tensor, if it is a contiguous part of a larger."""
    if view.is_meta or not view.is_contiguous() or view.nbytes == view.untyped_storage().nbytes():
        return view
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    with torch.inference_mode(view.is_inference()):
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())
