"""Counts captures and replays. Without a GPU, it also stands in for CUDA graphs."""

import weakref
from collections import Counter

import torch

from fusewright.compat import capture
from tests.support.environment import DEVICE


class SimulatedPool:
    """As on a GPU, a capture changes no memory, and a replay knows only the addresses that it was given."""

    def __init__(self, device):
        self.outputs = []

    def renew(self):
        self.outputs = []

    def capture(self, code, args):
        outputs = list(
            code(*(arg.clone() if type(arg) is torch.Tensor and arg.is_contiguous() else arg for arg in args))
        )
        frozen = [Memory(arg) if type(arg) in (torch.Tensor, torch.nn.Parameter) else arg for arg in args]
        neighbors = self.outputs
        neighbors += [output for output in outputs if isinstance(output, torch.Tensor)]

        def replay():
            for output in neighbors:
                output.fill_(torch.nan if output.is_floating_point() else -1)
            results = code(*(arg.tensor() if isinstance(arg, Memory) else arg for arg in frozen))
            for output, result in zip(outputs, results, strict=True):
                if isinstance(output, torch.Tensor):
                    output.copy_(result)

        return replay, outputs


class Memory:
    def __init__(self, tensor):
        self.storage, self.address = (
            weakref.ref(tensor.untyped_storage()),
            tensor.untyped_storage().data_ptr(),
        )
        self.dtype, self.layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = self.storage()
        assert storage is not None and storage.data_ptr() == self.address, "a replay used freed memory"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def count_graphs(monkeypatch):
    counts = Counter()

    class Counting(SimulatedPool if DEVICE.type == "cpu" else capture.GraphPool):
        def capture(self, code, args):
            replay, outputs = super().capture(code, args)
            counts["captures"] += 1
            counts["alive"] += 1

            def counted():
                counts["replays"] += 1
                replay()

            weakref.finalize(counted, counts.subtract, ["alive"])
            return counted, outputs

    monkeypatch.setattr(capture, "GraphPool", Counting)
    monkeypatch.setattr(capture, "can_capture", lambda device: True)
    return counts
