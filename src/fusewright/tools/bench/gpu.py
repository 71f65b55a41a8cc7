"""The GPU that a benchmark runs on."""

import importlib.metadata
from typing import Any

import torch

from fusewright import __version__
from fusewright.errors import BenchmarkError
from fusewright.target import default_device, detect_target
from fusewright.tools.roofline import memory_bandwidth

FORMAT = 1


def require_gpu() -> torch.device:
    device = default_device()
    if not detect_target(device).is_gpu:
        raise BenchmarkError("measuring needs a GPU, and torch sees none")
    return device


def heading() -> dict[str, Any]:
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
        "bytes_per_second": memory_bandwidth(),
    }
