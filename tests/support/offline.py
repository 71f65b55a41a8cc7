"""Compiles kernels through their real launchers for a card that is not there.

Run as `python -m tests.support.offline TARGET`, in a process without the interpreter. Prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from fusewright.target import named_target
from tests.support.launches import launches


class AbsentCard:
    def __init__(self, target):
        if target.vendor == "amd":
            self.card = GPUTarget("hip", target.arch, target.wave_size)
        else:
            self.card = GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.wave_size)

    def get_current_target(self):
        return self.card

    def get_current_device(self):
        return str(self.card.arch)

    def get_current_stream(self, device):
        return 0


def spilled(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_only(target):
    """Make every launch compile and return. The list receives the kernels."""
    compiled, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentCard(target))
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    return compiled


def describe(kernel):
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    return {
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "repeats_a_cast": bool(re.search(r"e4m3x2\.f32\s+%rs\d+, (%\w+), \1;", assembly)),
        "pipelined": "cp.async" in assembly,
        "spilled": spilled(kernel),
        "matrix": sorted(set(re.findall(r"v_mfma\w+|(?:wgmma\.mma_async|mma\.sync)[\w.]+", assembly))),
    }


if __name__ == "__main__":
    target = named_target(sys.argv[1])
    compiled, facts = compile_only(target), {}
    for name, launch in launches(target).items():
        compiled.clear()
        launch()
        facts[name] = [describe(kernel) for kernel in compiled]
    print(json.dumps(facts))
