"""Capturing a CUDA graph beside garbage and other threads, and failing to."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from fusewright.compat.capture import without_collecting
from fusewright.kernels import timing
from fusewright.models.running.replay import Replayed, is_capturing
from tests.support.environment import DEVICE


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
    replayed = Replayed(double, DEVICE, reasons.append)
    assert [replayed(x)[0].sum().item() for _ in range(3)] == [8, 8, 8]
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
        replayed = Replayed(double, DEVICE, reasons.append)
        assert [replayed(scores)[0].sum().item() for _ in range(3)] == [2000] * 3
    assert ([future.result().item() for future in draws], reasons) == ([1], [])


@pytest.mark.gpu
def test_a_spoilt_capture_is_reported_and_leaves_the_card_usable():
    x, reasons = torch.ones(4, device=DEVICE), []
    replayed = Replayed(lambda x: [x * x.sum().item()], DEVICE, reasons.append)
    assert [replayed(x)[0].sum().item() for _ in range(3)] == [16, 16, 16]
    assert [reason.startswith("capturing raised") for reason in reasons] == [True]
    assert 0 <= torch.rand(1, device=DEVICE).item() < 1
    block = torch.empty(2**30, dtype=torch.uint8, device=DEVICE)
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    sound = Replayed(lambda x: [x * 2], DEVICE, reasons.append)
    assert ([sound(x)[0].sum().item() for _ in range(3)], len(reasons)) == ([8, 8, 8], 1)
