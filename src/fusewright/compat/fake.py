"""Fake tensors, which stand in for a model's weights."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.compat.dynamo import is_users_file

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_ITEM = torch.ops.aten._local_scalar_dense.default


def lacks_values(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def _zero_of(tensor: Tensor) -> Any:
    return False if tensor.dtype == torch.bool else 0.0 if tensor.is_floating_point() else 0


class MetaReadsZero(TorchDispatchMode):
    """Lets a model that reads a number from a tensor make a probe on the meta device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _zero_of(args[0]) if func is _ITEM and args[0].is_meta else func(*args, **kwargs or {})


def plain_fake_mode() -> FakeTensorMode:
    """Higher-order ops have rules for this class alone, and none for `Weightless`."""
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


class Weightless(FakeTensorMode):
    """It is not active while a model runs, so what a model computes from its tokens alone stays real.

    A number that the model reads from a fake tensor is zero, and `guessed` lists the lines that did so.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.guessed: dict[str, None] = {}
        self.observer: Callable[[Any, Any, Any], None] | None = None
        self._depth = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.observer and not self._depth:  # deeper ops are a decomposition's, which a cache may skip
            self.observer(func, args, kwargs)
        self._depth += 1
        try:
            return super().dispatch(func, types, args, kwargs)
        except DataDependentOutputException:
            if func is not _ITEM:
                raise
            self.guessed[model_line(traceback.extract_stack())] = None
            return _zero_of(args[0])
        finally:
            self._depth -= 1

    def fill(self, model: nn.Module) -> None:
        """Swap meta tensors for fake ones on the CPU. Inductor deletes whatever computes a meta tensor."""
        made: dict[int, tuple[Tensor, Tensor]] = {}
        for module in model.modules():
            tables: tuple[Any, ...] = module._parameters, module._buffers, vars(module)
            for table in tables:
                for name, item in table.items():
                    if isinstance(item, Tensor) and item.is_meta:
                        table[name] = made.setdefault(id(item), (item, self._like(item)))[1]

    def _like(self, tensor: Tensor) -> Tensor:
        own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        with self:
            fake = torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device="cpu")
        if isinstance(tensor, DTensor):
            layout = tensor.device_mesh, tensor.placements
            fake = DTensor.from_local(fake, *layout, shape=tensor.shape, stride=tensor.stride())
        return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def model_line(frames: traceback.StackSummary) -> str:
    """The innermost line that is neither torch's nor ours."""
    own = [frame for frame in frames if is_users_file(frame.filename)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else "an unknown line"
