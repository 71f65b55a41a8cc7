"""Holds a provider's op to its definition on given operands, where there is no graph to compare it with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.compat.dispatch import TorchDispatchMode, tree_leaves, tree_map
from fusewright.compiler.check.compare import FP32_NOISE, compare, excuse_idle_scales
from fusewright.compiler.check.exact import widened
from fusewright.compiler.check.execute import WrongResult
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.dtypes import FLOAT_DTYPES
from fusewright.errors import first_line, is_out_of_memory
from fusewright.ops.spec import Spec, TorchOp


class _Unrounded(TorchDispatchMode):
    """Every floating type is fp64. A view stays narrow, since a weight is too large to widen whole."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            args, kwargs = tree_map(widened, (args, kwargs))
        return func(*args, **kwargs or {})


class Expected(NamedTuple):
    defined: list[Tensor]
    exact: list[Tensor]

    @classmethod
    def of(cls, spec: Spec, operands: tuple[Any, ...]) -> "Expected":
        with _Unrounded():
            exact = spec.reference(*operands)
        return cls(spec.reference(*operands), exact)

    def first_rows(self, count: int) -> "Expected":
        return Expected(*([tensor[:count] for tensor in own] for own in self))


def fault_in(op: TorchOp, spec: Spec, operands: tuple[Any, ...], expected: Expected) -> str | None:
    """What is wrong with the op's results, by the rule of the graph's check. Too little memory is raised."""
    kept = len(operands) - spec.mutated
    updated = [operand.clone() for operand in operands[kept:]]
    floats = {tensor.dtype for tensor in expected.defined} | {getattr(getattr(spec, "row", spec), "dtype", 0)}
    noise = max([FP32_NOISE, *(torch.finfo(dtype).eps for dtype in FLOAT_DTYPES if dtype in floats)])
    try:
        with PoisonedMemory():
            actual = [*tree_leaves(op(*operands[:kept], *updated, spec.encode())), *updated]
        actual = excuse_idle_scales(spec.outputs, actual, expected.defined)
        for name, got, source, truth in zip(spec.outputs, actual, *expected, strict=True):
            mixes = name == "out" and spec.reduces
            compare(name, got, source, truth, source.numel() // source.shape[-1], noise, mixes)
    except WrongResult as error:
        return str(error)
    except Exception as error:  # a provider's kernel may fail in any way
        if is_out_of_memory(error):
            raise
        return f"it raised {first_line(error)!r}"
    return None
