"""The facts about this machine that a bug report needs."""

import importlib.metadata
import os
import platform
from dataclasses import asdict
from typing import Any

import torch

from fusewright import __version__
from fusewright.errors import ConfigError, first_line
from fusewright.providers.aiter.library import DISTRIBUTION
from fusewright.target import default_device, detect_target

_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm")
_PACKAGES = (*_TRITONS, DISTRIBUTION, "transformers", "accelerate", "compressed-tensors", "torchao")
# Named one by one, since the report is meant to be published.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "TRITON_INTERPRET",
    "AITER_TRITON_ONLY",
    "AITER_BYPASS_TUNE_CONFIG",
)


def chosen_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or default_device()).device  # with its index
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"cannot use device {name!r}: {first_line(error)}") from error


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {
        "fusewright": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    versions |= {
        name: own for name, own in (("cuda", torch.version.cuda), ("rocm", torch.version.hip)) if own
    }
    versions |= {
        name: found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)
    }
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "versions": versions,
        "platform": platform.platform(),
        "cards": [{"name": gpu.name, "memory": gpu.total_memory} for gpu in gpus],
        "device": str(device),
        "target": asdict(detect_target(device)),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
