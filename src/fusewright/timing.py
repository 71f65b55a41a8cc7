"""Timing on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.compat.capture import without_collecting

_SAMPLES = 15


def captured(work: Callable[[], object]) -> Callable[[], None]:
    """`work` must have run before. Its results stay allocated, so that each call in it writes its own."""
    graph = torch.cuda.CUDAGraph()
    with without_collecting(), torch.cuda.graph(graph):
        results = work()

    def replay(_keep: object = results) -> None:
        graph.replay()

    return replay


def wall_seconds(work: Callable[[], object]) -> float:
    """`work` waits for its own results."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def seconds(
    work: Callable[[], object], repeats: int = 1, before: Callable[[], object] = lambda: None
) -> float:
    """The median time of one call, when `repeats` run back to back."""
    times = []
    for _ in range(_SAMPLES + 2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        work()  # keeps the GPU busy while the timed calls are queued
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(times[2:])


def per_call(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """The seconds of `call` on one of `inputs`, which take turns in a CUDA graph."""
    return seconds(captured(lambda: list(map(call, inputs))), 2) / len(inputs)
