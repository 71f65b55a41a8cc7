"""What torch leaves to the code that captures a CUDA graph."""

import contextlib
import ctypes
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

# Before 2.13, torch's capture takes over the GPU's random generator, and other threads' draws raise.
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


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def stream_id(device: torch.device) -> int | None:
    """The current stream's address. `torch.cuda.current_stream` is too slow for each decode step."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None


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


class GraphPool:
    """Captures graphs that share their memory, and so must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        # Streams are handed out in turn from a few for each priority, and users' have the default one.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._first: Graph | None = None  # torch cannot use a pool again once all its graphs are gone

    def renew(self) -> None:
        """Later graphs get new memory. The old is freed with the last graph that uses it."""
        self._first = None

    def capture(self, code: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[[], None], list[Any]]:
        """The replay, and its outputs. Other threads may work on, and a failure leaves the GPU usable."""
        device = self._stream.device
        graph = DriverGraph(device) if _USES_DRIVER else torch.cuda.CUDAGraph()
        pool = self._first.pool() if self._first else torch.cuda.graph_pool_handle()
        with _CAPTURING, without_collecting(), torch.cuda.stream(self._stream):
            if not self._first:  # the allocator frees nothing during a capture
                torch.cuda.empty_cache()
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                outputs = list(code(*args))
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    _recover(graph, device, pool)
                    raise
        self._first = self._first or graph
        return graph.replay, outputs


def _recover(spoiled: Graph, device: torch.device, pool: Any) -> None:
    """A spoiled capture can leave the allocator unable to free, and the generator unable to draw."""
    if isinstance(spoiled, DriverGraph):
        return
    with contextlib.suppress(RuntimeError):  # where torch has seen to it
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph = torch.cuda.CUDAGraph()  # only the end of a sound capture frees the generator
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
