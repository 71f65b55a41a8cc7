"""Compiles kernels through their real launchers for a GPU that is not there.

Run as `python -m tests.support.offline TARGET [CASE ...]`, in a process without the interpreter. Prints JSON.
The case `doctor` stands for all that `fusewright doctor` would launch on that GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from fusewright.target import named_target

_THE_VENDOR_S = "linear, FP8 per channel, prefill"


class AbsentGpu:
    def __init__(self, target):
        if target.vendor == "amd":
            self.gpu = GPUTarget("hip", target.arch, target.wave_size)
        else:
            self.gpu = GPUTarget("cuda", int(target.arch.removeprefix("sm_")), target.wave_size)

    def get_current_target(self):
        return self.gpu

    def get_current_device(self):
        return str(self.gpu.arch)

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
    triton.runtime.driver.set_active(AbsentGpu(target))
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    return compiled


def narrow_share(assembly):
    """For AMD, the share of the loads' bytes that come four or fewer at a time."""
    sizes = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, "dword": 4, "dwordx2": 8, "dwordx4": 16}
    loads = [sizes[kind] for kind in re.findall(rf"(?:global|buffer)_load_({'|'.join(sizes)})\b", assembly)]
    return sum(size for size in loads if size <= 4) / max(sum(loads), 1)


def describe(kernel):
    assembly = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    ttgir = kernel.asm["ttgir"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * kernel.metadata.target.warp_size,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
        "repeats_a_cast": bool(re.search(r"e4m3x2\.f32\s+%rs\d+, (%\w+), \1;", assembly)),
        "by_threads": "mma.sync" in ttgir,  # as inline PTX
        "one_value_a_thread": ttgir.count("mma.sync") == assembly.count("mma.sync"),
        "pipelined": "cp.async" in assembly,
        "races": bool(
            re.search(r"warp_group_dot .*: tensor<", ttgir) and re.search(r"pendings = [1-9]", ttgir)
        ),
        "narrow_share": narrow_share(assembly),
        "spilled": spilled(kernel),
        "fp8": sorted(set(re.findall(r"f8E4M3\w+", kernel.asm["ttir"]))),
        "fp8_casts": sorted(set(re.findall(r"v_cvt\w+_fp8_f32|cvt\.rn\.satfinite\.e4m3x2\.f32", assembly))),
        "matrix": sorted(
            set(re.findall(r"v_mfma\w+|(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]+", assembly))
        ),
    }


def without_nvidia_s_extras():
    """As in a ROCm build of Triton that has only its own back end."""
    del triton.language.extra.cuda
    sys.modules["triton.language.extra.cuda"] = None


def doctor_launches(target):
    from fusewright.ops import OPS
    from fusewright.ops.all_reduce.launch import Peers, run_all_reduce
    from fusewright.ops.spec import Call
    from fusewright.providers.triton import TritonProvider
    from fusewright.tools.doctor.examine import all_examples

    cases = all_examples(torch.device("cpu"), getattr(torch, target.fp8_dtype or "float8_e4m3fn"), full=True)
    for name, example in cases.items():
        spec, operands = example()
        if spec.op == "all_reduce":
            peers = Peers.at([0] * spec.ranks, 0, 1, torch.device("cpu"))
            yield (
                name,
                partial(run_all_reduce, spec, target, peers, *operands, patience=0, shots=spec.rehearsal),
            )
        elif not (TritonProvider().declines(Call(spec, operands, target)) or name == _THE_VENDOR_S):
            yield name, partial(OPS[spec.op].launch, spec, target, *operands)


if __name__ == "__main__":
    target, wanted = named_target(sys.argv[1]), sys.argv[2:]
    if target.vendor == "amd":
        without_nvidia_s_extras()
    from tests.support.launches import launches

    compiled, facts = compile_only(target), {}
    for name, launch in doctor_launches(target) if wanted == ["doctor"] else launches(target).items():
        if wanted in ([], ["doctor"]) or name in wanted:
            compiled.clear()
            launch()
            facts[name] = [describe(kernel) for kernel in compiled]
    print(json.dumps(facts))
