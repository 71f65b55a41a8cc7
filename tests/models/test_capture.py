"""Capturing a CUDA graph beside garbage and other threads, and failing to."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from fusewright import timing
from fusewright.compat.capture import is_capturing, without_collecting
from fusewright.runtime.cuda_graphs import StepGraphs
from fusewright.runtime.shapes import StepShape
from tests.support.environment import DEVICE


def three_steps(code, x, reasons):
    """Their sums. The second is captured, and the third replayed."""
    graphs = StepGraphs(DEVICE, reasons.append)

    def step(inputs, launch):
        return launch(code, [inputs["x"]])[0].sum().item()

    return [graphs.run(StepShape(1, 1, 1), {"x": x}, step, pure=False) for _ in range(3)]


def drop_in_a_cycle(held):
    """And make enough new objects to set off the collector."""
    cycle = [held.pop()]
    cycle.append(cycle)
    del cycle
    return [[] for _ in range(3 * gc.get_threshold()[0])]


def test_garbage_waits_and_the_collector_is_left_as_it_was():
    freed = []

    class Graph:
        def __del__(self):
            freed.append(None)

    with contextlib.suppress(KeyError), without_collecting():
        with without_collecting():
            pass
        drop_in_a_cycle([Graph()])
        freed_inside = len(freed)
        raise KeyError
    drop_in_a_cycle([Graph()])
    assert (freed_inside, len(freed)) == (0, 2)


@pytest.mark.gpu
def test_an_old_graph_that_is_dropped_does_not_spoil_a_capture():
    x, reasons = torch.ones(4, device=DEVICE), []

    def double(x):
        if is_capturing() and old:
            drop_in_a_cycle(old)
        return [x * 2]

    double(x)
    old = [timing.captured(x.clone)]
    assert three_steps(double, x, reasons) == [8, 8, 8]
    assert (old, reasons) == ([], [])


@pytest.mark.gpu
def test_another_thread_can_draw_during_a_capture():
    scores, draws, reasons = torch.tensor([[0.0, 1000.0]], device=DEVICE), [], []

    def double(x):
        if is_capturing():
            draws.append(other.submit(torch.multinomial, scores, 1))
            wait(draws, timeout=0.5)
        return [x * 2]

    with ThreadPoolExecutor(1) as other:
        assert three_steps(double, scores, reasons) == [2000] * 3
    assert ([future.result().item() for future in draws], reasons) == ([1], [])


@pytest.mark.gpu
def test_a_spoiled_capture_is_reported_and_leaves_the_gpu_usable():
    x, reasons = torch.ones(4, device=DEVICE), []
    assert three_steps(lambda x: [x * x.sum().item()], x, reasons) == [16, 16, 16]
    assert ["capturing raised" in reason for reason in reasons] == [True]
    assert 0 <= torch.rand(1, device=DEVICE).item() < 1
    block = torch.empty(2**30, dtype=torch.uint8, device=DEVICE)
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    assert (three_steps(lambda x: [x * 2], x, reasons), len(reasons)) == ([8, 8, 8], 1)
