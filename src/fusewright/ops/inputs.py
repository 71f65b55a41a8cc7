"""One run of a check, and what all kinds of sample share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.graph.nodes import is_tensor, shape, static_size, value
from fusewright.graph.subgraph import size_hint
from fusewright.ops.region import Region
from fusewright.ops.spec import Spec

ROW_KINDS = 5
_LARGEST_SPAN = 2**23  # elements, gaps included


def traced_shape(node: Node) -> list[int]:
    return [size_hint(size) for size in shape(node)]


def capped_shape(node: Node, limits: dict[int, int]) -> list[int]:
    """The traced shape, with each dimension in `limits` at its limit unless it is fixed and smaller."""
    sizes = traced_shape(node)
    for dim, limit in limits.items():
        sizes[dim] = min(static_size(shape(node)[dim]) or limit, limit)
    return sizes


@dataclass(frozen=True)
class Rows:
    """Runs a region that was traced with `traced` rows on `count` rows.

    A region treats all rows alike, so the leading dimensions of each shape can be swapped for others.
    """

    traced: int
    count: int

    def resize(self, sizes: Sequence[int]) -> list[int]:
        if self.count != self.traced:
            for end in range(1, len(sizes) + 1):
                leading = math.prod(sizes[:end])
                if (leading % self.traced == 0) if self.traced else leading == 0:
                    per_row = leading // self.traced if self.traced else 1
                    return [*[1] * (end - 1), per_row * self.count, *sizes[end:]]
        return list(sizes)


@dataclass(frozen=True)
class CheckCase:
    inputs: list[Any]  # one value for each of the region's inputs
    seed: int
    rows: Rows | None = None  # how the region's own reshapes follow a changed token count
    rehearsal: int = 0  # see `AllReduceSpec`

    @classmethod
    def of(
        cls, region: Region, tensors: dict[Node, Tensor], seed: int, rows: Rows | None = None
    ) -> "CheckCase":
        inputs = [tensors[node] if is_tensor(node) else size_hint(value(node)) for node in region.inputs]
        return cls(inputs, seed, rows)


class Noise:
    """Random numbers that leave torch's own generator alone."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, sizes: Sequence[int]) -> Tensor:
        return torch.randn(sizes, generator=self._generator, dtype=torch.float32, device=self._device)

    def weight(self, sizes: Sequence[int]) -> Tensor:
        return self.normal(sizes) * 0.5 + 0.75

    def uneven(self, sizes: Sequence[int]) -> Tensor:
        return self.normal(sizes).clamp(-1.5, 1.5).exp2()

    def hard_rows(self, sizes: Sequence[int], faint: float, first_kind: int) -> Tensor:
        """In turn: unit scale; as small as `faint`; with outliers; all zero; with a scale for each group."""
        noise = self.normal(sizes)
        rows = noise.view(-1, noise.shape[-1])
        columns = torch.arange(rows.shape[1], device=self._device)
        outliers = torch.where(columns % 61 == 7, 24.0, 1.0)
        kinds: list[Any] = [1.0, faint, outliers, 0.0, 0.25 + columns // 32 % 7]
        for index, factor in enumerate(kinds):
            rows[(index - first_kind) % ROW_KINDS :: ROW_KINDS] *= factor
        return noise


def has_symbolic_rows(x: Node) -> bool:
    return any(static_size(size) is None for size in shape(x)[:-1])


def laid_out(data: dict[Node, Tensor]) -> dict[Node, Tensor]:
    return {node: in_layout_of(value(node), values) for node, values in data.items()}


def in_layout_of(fake: Tensor, data: Tensor) -> Tensor:
    """`data` with the dtype, device and strides of `fake`. The gaps between elements hold NaN."""
    traced = [size_hint(size) for size in fake.shape]
    strides = [size_hint(stride) for stride in fake.stride()]
    if list(data.shape) != traced or _span(traced, strides) > _LARGEST_SPAN:
        strides = _similar_strides(data.shape, traced, strides)
    for dim, stride in enumerate(strides):
        if stride == 0:
            data = data.narrow(dim, 0, 1)
    sizes = [
        max(a, b if stride == 0 else 1) for a, b, stride in zip(data.shape, traced, strides, strict=True)
    ]
    gap = math.nan if fake.is_floating_point() else 0
    storage = torch.full([_span(sizes, strides)], gap, dtype=fake.dtype, device=fake.device)
    storage.as_strided(data.shape, strides).copy_(data)
    return storage.as_strided(sizes, strides)


def _span(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))


def _similar_strides(sizes: Sequence[int], traced: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The same order of dimensions, with a small gap wherever the traced layout has one."""
    similar, step, traced_step = [0] * len(sizes), 1, 1
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], -dim)):
        gap = strides[dim] > traced_step
        similar[dim] = (step + 16 if step > 1 else min(strides[dim], 3)) if gap else step
        step, traced_step = similar[dim] * sizes[dim], strides[dim] * traced[dim]
    return similar


SpecAndOperands = tuple[Spec, tuple[Any, ...]]
Example = Callable[[], SpecAndOperands]
BF16, FP32 = torch.bfloat16, torch.float32


class Examples:
    """Makes the operands of `doctor`'s calls, which are the same everywhere.

    With `full`, sizes are a real model's. Otherwise they are the smallest that take the same paths.
    """

    def __init__(self, device: torch.device, fp8: torch.dtype, *, full: bool) -> None:
        self.device, self.fp8, self.noise = device, fp8, Noise(0)
        self.width, self.tokens, self.heads, self.keys = (4096, 32, 8, 1024) if full else (256, 3, 1, 128)
        self.experts_shape = (16, 2048, 768) if full else (3, 256, 128)
        self.large_experts = (2, 2048, 2048) if full else (2, 128, 128)

    def placed(self, values: Tensor, dtype: torch.dtype = BF16) -> Tensor:
        return values.to(dtype).to(self.device)

    def normal(self, *sizes: int, dtype: torch.dtype = BF16, spread: float = 1.0) -> Tensor:
        return self.placed(self.noise.normal(sizes) * spread, dtype)

    def scales(self, *sizes: int, typical: float = 1.0, dtype: torch.dtype = FP32) -> Tensor:
        return self.placed(self.noise.uneven(sizes).sqrt() * typical, dtype)
