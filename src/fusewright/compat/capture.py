"""What torch leaves to the code that captures a CUDA graph."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

import torch

# In torch 2.11 a capture takes over the card's random generator, and other threads' draws raise meanwhile.
GENERATOR = threading.RLock()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Destroying a graph spoils a capture under way, and a dropped model holds its graphs in a cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this lets other threads work on, and a failure leaves the card usable."""
    pool = pool or torch.cuda.graph_pool_handle()
    with GENERATOR, without_collecting(), torch.cuda.stream(stream):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(stream.device, pool)
                raise


def _recover(device: torch.device, pool: Any) -> None:
    """A spoilt capture can leave the allocator unable to free, and the generator unable to draw."""
    with contextlib.suppress(RuntimeError):  # where torch has seen to it
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()  # only the end of a sound capture frees the generator
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
