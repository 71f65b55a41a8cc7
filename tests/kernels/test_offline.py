"""Every kernel compiles for AMD and NVIDIA, and fits the GPU. This needs no GPU."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import triton
from triton.runtime.jit import KernelInterface

from fusewright.ops.spec import Call
from fusewright.providers.triton import TritonProvider
from fusewright.target import describe_gpu, named_target
from fusewright.tools.doctor.examine import all_examples
from tests.support.kernels import ALL_KERNELS
from tests.support.launches import long_prefills

GPUS = ["mi300x", "mi355x", "a100", "l40s", "h100", "b200", "5090"]
FP8_TYPES = {gpu: "f8E4M3FN" + "UZ" * (gpu == "mi300x") for gpu in GPUS if gpu != "a100"}
# The wrong FP8 type compiles too, to 16-bit instructions.
FP8_MATMULS = {
    "mi300x": "fp8_fp8",
    "mi355x": "f8f6f4",
    "l40s": r"mma\.sync.*e4m3\.e4m3",
    "5090": r"mma\.sync.*e4m3\.e4m3",
    "h100": r"wgmma.*e4m3\.e4m3",
    "b200": "tcgen05.*f8f6f4",
}
# Bytes that may spill, where the results alone fill most of the registers.
SPILLS = {
    "heads of 512": 1024,
    "heads of 256, |latent": 32,
    "(delta rule|Mamba-2), prefill": 160,
}
# Each kernel, and the shapes that fill a GPU's registers or shared memory most.
ESSENTIALS = [
    "row: add and norm",
    "row: per token",
    "all-reduce: one shot",
    "linear: gated",
    "linear: bf16 down",
    "vector: norm and gate",
    "vector: int4",
    "linear: int4",
    "linear: int4, fp16",
    "dequantize: int4",
    "rope: norm and cache",
    "attention: one sequence",
    "attention: padded prefill",
    "attention: paged prefill",
    "recurrent: conv, prefill",
    "recurrent: gated delta rule, decode",
    "recurrent: gated delta rule, prefill",
    "recurrent: gated delta rule, a draft",
    "recurrent: gated norm, by head",
    "route: softmax",
    "vector: experts",
    "experts: wide",
    "experts: FP8 blocks",
    "slots",
    "attention: with rope",
    "attention: with rope, FP8 cache",
    "sample",
]


def compiled(gpu, *cases):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline", gpu, *cases]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert not re.search("warning", result.stderr, re.IGNORECASE), result.stderr[-3000:]
    return json.loads(result.stdout)


def kernels_of(gpu):
    on_nvidia = {"mma_kernel", "fragments_kernel"} if named_target(gpu).vendor == "amd" else set()
    return ALL_KERNELS - on_nvidia - (set() if gpu == "h100" else {"wide_kernel"})


def assert_launchable(gpu, case, kernel):
    assert kernel["shared"] <= named_target(gpu).shared_memory, case
    assert kernel["threads"] <= 1024, case
    assert kernel["tensor_memory"] <= 512, case
    assert not kernel["repeats_a_cast"], f"{case}: ptxas miscompiles the FP8 cast of a repeated value"


def assert_native_fp8(gpu, case, kernel):
    assert kernel["fp8"] == [FP8_TYPES[gpu]], case
    assert "FP8 cache" in case or all(re.search(FP8_MATMULS[gpu], name) for name in kernel["matrix"]), case
    in_software = gpu == "mi355x" and triton.__version__.startswith("3.6")
    if kernel["name"] in ("row_kernel", "all_reduce_kernel") and not in_software:
        assert kernel["fp8_casts"], case


@pytest.mark.parametrize(
    ("gpu", "cases"),
    [
        *(pytest.param(gpu, ESSENTIALS, id=f"{gpu}, essentials") for gpu in ("mi300x", "h100")),
        *(pytest.param(gpu, [], id=gpu, marks=pytest.mark.slow) for gpu in GPUS),
    ],
)
def test_kernels_compile_and_fit(gpu, cases):
    found = compiled(gpu, *cases)
    every = [(case, kernel) for case, kernels in found.items() for kernel in kernels]
    assert {kernel["name"] for _, kernel in every} == kernels_of(gpu)
    assert any(kernel["fp8"] and kernel["matrix"] for _, kernel in every) == (gpu in FP8_TYPES)
    for case, kernel in every:
        assert_launchable(gpu, case, kernel)
        assert kernel["spilled"] <= sum(most for name, most in SPILLS.items() if re.search(name, case)), case
        assert not kernel["races"], f"{case} leaves a wgmma in flight whose operand is in registers"
        if case.startswith(("vector", "linear")) and "gate" in case:  # each row chooses between two weights
            assert kernel["narrow_share"] < 1 / 3, case
        if kernel["fp8"]:
            assert_native_fp8(gpu, case, kernel)
        loads_in_a_loop = kernel["name"] not in ("chunk_kernel", "short_kernel") and not kernel["by_threads"]
        assert kernel["by_threads"] <= kernel["one_value_a_thread"], case
        if kernel["matrix"] and loads_in_a_loop and named_target(gpu).vendor == "nvidia":
            assert kernel["pipelined"], case
    for case, kernels in found.items():
        assert kernels, f"{case} launched nothing"
        if case.startswith(("linear", "attention")):
            assert any(kernel["matrix"] for kernel in kernels), case
        if case.startswith("experts"):
            assert sum(bool(kernel["matrix"]) for kernel in kernels) == 2, case


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_what_doctor_launches_compiles_and_fits(gpu):
    every = [(case, kernel) for case, kernels in compiled(gpu, "doctor").items() for kernel in kernels]
    assert {kernel["name"] for _, kernel in every} == kernels_of(gpu) - {"slots_kernel"}
    for case, kernel in every:
        assert_launchable(gpu, case, kernel)


def test_a_gpu_without_fp8_declines_it_with_the_reason():
    cases, declined = all_examples(torch.device("cpu"), torch.float8_e4m3fn, full=False), set()
    for name in cases:
        spec, operands = cases[name]()
        if reason := TritonProvider().declines(Call(spec, operands, named_target("a100"))):
            assert "a100 has no FP8 type" in reason.message
            declined.add(name)
    assert declined == {name for name in cases if "FP8" in name or "on input" in name}


@pytest.mark.parametrize("gpu", GPUS)
def test_a_gpu_s_driver_gives_the_target_that_is_planned_for(gpu):
    named = named_target(gpu)
    assert (
        describe_gpu(f"Vendor {gpu.upper()}", named.arch, named.wave_size, named.shared_memory, named.cores)
        == named
    )


@pytest.mark.parametrize("gpu", ["h100", "mi300x", "a100"])
def test_a_prefill_of_262144_tokens_overflows_no_grid(gpu, monkeypatch):
    """CUDA takes 2^31 - 1 programs along the first dimension, and 65,535 along the others."""
    target, grids = named_target(gpu), []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda _, grid: lambda *_, **__: grids.append(grid))
    for name, launch in long_prefills(target, 2**18).items():
        grids.clear()
        launch()
        assert grids, name
        assert all(grid[0] < 2**31 and max(grid[1:], default=0) < 2**16 for grid in grids), (name, grids)
