"""torch's dispatcher."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

__all__ = ["TorchDispatchMode", "argument_schema", "call_kernel", "tree_map"]


def call_kernel(op: Any, args: Any, kwargs: Any) -> Any:
    """Call an op's implementation directly, so that an active dispatch mode sees the ops inside it."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@functools.cache
def argument_schema(op: Any) -> tuple[tuple[str, Any], ...]:
    """The name and default of each argument of an op."""
    return tuple((argument.name, argument.default_value) for argument in op._schema.arguments)
