"""Tensors and CUDA graphs for the small steps around a model's own. They last from call to call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime.cuda_graphs import Code, StepGraphs


class Workspace:
    def __init__(self, device: torch.device, graphs: StepGraphs | None) -> None:
        self.device, self._graphs = device, graphs
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """The same memory as the last time, unless it has to grow. Its contents are undefined."""
        if (name, dtype) not in self._buffers:
            self._buffers[name, dtype] = torch.empty(0, dtype=dtype, device=self.device)
        return self._buffers[name, dtype].resize_(shape)

    def holding(self, name: str, tensor: Tensor) -> Tensor:
        return self.buffer(name, *tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def call(self, code: Code, *args: Any) -> Sequence[Any]:
        """Under a CUDA graph, so `args` must hold every tensor that `code` touches."""
        return self._graphs.call(code, *args) if self._graphs else code(*args)
