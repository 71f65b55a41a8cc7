"""Timing on a GPU, under CUDA graphs."""

import importlib.metadata
import statistics
from collections.abc import Callable
from typing import Any

import torch

from fusewright import __version__
from fusewright.errors import BenchmarkError
from fusewright.target import default_device, detect_target

FORMAT = 1
_SAMPLES = 15


def require_gpu() -> torch.device:
    device = default_device()
    if not detect_target(device).is_gpu:
        raise BenchmarkError("benchmarks need a GPU, and torch sees none")
    return device


def cache_size(device: torch.device) -> int:
    size: int = torch.cuda.get_device_properties(device).L2_cache_size
    return size


def heading(bandwidth: float) -> dict[str, Any]:
    """What every stored result starts with."""
    import transformers
    import triton

    versions = {"fusewright": __version__, "torch": str(torch.__version__), "triton": triton.__version__}
    versions["transformers"] = transformers.__version__
    versions |= {d.name: d.version for d in importlib.metadata.distributions(name="torchao")}
    return {
        "format": FORMAT,
        "card": torch.cuda.get_device_name(),
        "versions": versions,
        "bytes_per_second": bandwidth,
    }


def captured(work: Callable[[], object]) -> Callable[[], None]:
    """`work` must have run before. Its results stay allocated, so that each call in it writes its own."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()

    def replay(_keep: object = results) -> None:
        graph.replay()

    return replay


def seconds(
    work: Callable[[], object], repeats: int = 1, before: Callable[[], object] = lambda: None
) -> float:
    """The median time of one call, when `repeats` run back to back."""
    times = []
    for _ in range(_SAMPLES + 2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        work()  # keeps the card busy while the timed calls are queued
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times[2:])


def memory_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by an elementwise kernel. A copy would become a slower memcpy."""
    source = torch.randn(2**28, device=device)
    result = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: torch.add(source, 1.0, out=result), repeats=4)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
