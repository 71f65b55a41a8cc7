"""What torch leaves to the code that captures a CUDA graph."""

import contextlib
import ctypes
import functools
import gc
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

# Before 2.13, torch's capture takes over the card's random generator, and other threads' draws raise.
_TAKES_GENERATOR = torch.__version__ < "2.13"
_USES_DRIVER = _TAKES_GENERATOR and torch.version.hip is None
_CAPTURING = threading.RLock()
# Held for a draw. Only where torch captures, and takes the generator, is there something to wait for.
DRAWING: Any = _CAPTURING if _TAKES_GENERATOR and not _USES_DRIVER else contextlib.nullcontext()
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_AUTO_FREE = ctypes.c_uint64(1)  # CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH, as torch sets it


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def stream_id(device: torch.device) -> int:
    """The current stream's address. `torch.cuda.current_stream` is too slow for each decode step."""
    return torch._C._cuda_getCurrentRawStream(device.index)


class DriverGraph:
    """`torch.cuda.CUDAGraph` without the random generator. Work that draws from it cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._executable = device, ctypes.c_void_p()

    def _stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(stream_id(self._device))

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        self._pool = pool
        torch._C._cuda_beginAllocateCurrentStreamToPool(self._device.index, pool)
        weakref.finalize(self, _release, self._executable, self._device.index, pool).atexit = False
        _call("cuStreamBeginCapture_v2", self._stream(), _THREAD_LOCAL)

    def capture_end(self) -> None:
        graph = ctypes.c_void_p()
        try:
            _call("cuStreamEndCapture", self._stream(), ctypes.byref(graph))
        finally:
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        try:
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, _AUTO_FREE)
        finally:
            _call("cuGraphDestroy", graph)

    def pool(self) -> Any:
        return self._pool

    def replay(self) -> None:
        with torch.cuda._DeviceGuard(self._device.index):
            _call("cuGraphLaunch", self._executable, self._stream())


def _release(executable: ctypes.c_void_p, device: int, pool: Any) -> None:
    if executable:
        _driver().cuGraphExecDestroy(executable)
    torch._C._cuda_releasePool(device, pool)


Graph = torch.cuda.CUDAGraph | DriverGraph


def new_graph(device: torch.device) -> Graph:
    return DriverGraph(device) if _USES_DRIVER else torch.cuda.CUDAGraph()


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
def capturing(graph: Graph, stream: torch.cuda.Stream, pool: Any = None) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this lets other threads work on, and a failure leaves the card usable."""
    pool = pool or torch.cuda.graph_pool_handle()
    with _CAPTURING, without_collecting(), torch.cuda.stream(stream):
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(graph, stream.device, pool)
                raise


def _recover(spoilt: Graph, device: torch.device, pool: Any) -> None:
    """A spoilt capture can leave the allocator unable to free, and the generator unable to draw."""
    if isinstance(spoilt, DriverGraph):
        return
    with contextlib.suppress(RuntimeError):  # where torch has seen to it
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()  # only the end of a sound capture frees the generator
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
