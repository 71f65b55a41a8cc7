"""Fresh memory that is full of NaN, so that reading it, or leaving it unwritten, shows."""

from typing import Any

import torch

from fusewright.compat.dispatch import TorchDispatchMode, call_kernel

aten = torch.ops.aten
_ALLOCATORS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class PoisonedMemory(TorchDispatchMode):
    """Scoped to a `with` block, unlike torch's deterministic mode, and active inside providers' ops too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "fusewright" and not args[0].is_meta:
            with self:
                return call_kernel(func, args, kwargs)
        result = func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATORS and result.is_floating_point():
            result.fill_(float("nan"))
        return result
