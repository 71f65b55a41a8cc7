"""Capturing a CUDA graph while Python has garbage."""

import contextlib
import gc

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
    replayed = Replayed(double, reasons.append)
    assert [replayed(x)[0].sum().item() for _ in range(3)] == [8, 8, 8]
    assert (old, reasons) == ([], [])
