"""A strict stand-in for AITER v0.1.20.post1, in plain torch.

Each function has that release's parameters, and computes as its kernel does, in fp32 from unrounded sums.
It asserts all that the kernel asserts or silently relies on. It uses none of Fusewright's definitions.
"""

import sys
from collections import Counter
from functools import wraps
from types import ModuleType

import torch

from fusewright.config import Config
from fusewright.providers.aiter import library
from fusewright.target import named_target
from tests.support.aiter import all_reduce, experts, rows

RELEASE = "0.1.20.post1"
MODULES = {
    "aiter": (
        rows.rms_norm,
        rows.rmsnorm2d_fwd_with_add,
        rows.rmsnorm2d_fwd_with_dynamicquant,
        rows.rmsnorm2d_fwd_with_add_dynamicquant,
        experts.ActivationType,
        experts.QuantType,
    ),
    "aiter.dist.device_communicators.custom_all_reduce": (all_reduce.CustomAllreduce,),
    "aiter.fused_moe": (experts.fused_moe,),
    "aiter.ops.triton.activation": (rows.act_mul_and_fp8_group_quant,),
    "aiter.ops.triton.normalization.fused_add_rmsnorm_pad": (rows.fused_add_rmsnorm_pad,),
    "aiter.ops.triton.quant.fused_fp8_quant": (
        rows.fused_rms_fp8_per_tensor_static_quant,
        rows.fused_rms_fp8_group_quant,
        rows.fused_silu_mul_fp8_per_tensor_static_quant,
    ),
}


def forget_installation():
    library.version.cache_clear()
    library.unsupported.cache_clear()


def register_distribution(monkeypatch, folder, version=RELEASE):
    record = folder / f"amd_aiter-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: amd-aiter\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)
    forget_installation()


class StandIn:
    """Installs itself, and has the provider take this machine for the GPU."""

    def __init__(self, monkeypatch, folder, gpu="mi355x", version=RELEASE):
        self.target, self.calls = named_target(gpu), Counter()
        self.fp8 = getattr(torch, self.target.fp8_dtype)
        self.config = Config(target=gpu)
        register_distribution(monkeypatch, folder, version)
        for module in ("providers.aiter", "ops.dispatch"):
            monkeypatch.setattr(f"fusewright.{module}.detect_target", lambda device: self.target)
        monkeypatch.setattr(rows, "FP8", self.fp8)
        self._modules = {}
        for path, members in MODULES.items():
            module = ModuleType(path)
            monkeypatch.setitem(sys.modules, path, module)
            for member in members:
                self._modules[member.__name__] = module
                setattr(
                    module, member.__name__, member if isinstance(member, type) else self._counted(member)
                )

    def _counted(self, function):
        @wraps(function)
        def counted(*args, **kwargs):
            self.calls[function.__name__] += 1
            return function(*args, **kwargs)

        return counted

    def spoil(self, name, change):
        """Pass the results of one function through `change`."""
        function = getattr(self._modules[name], name)
        setattr(self._modules[name], name, lambda *args, **kwargs: change(function(*args, **kwargs)))

    def remove(self, name):
        delattr(self._modules[name], name)
