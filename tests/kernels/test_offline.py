"""Every kernel compiles for AMD and NVIDIA, and fits the card. This needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from fusewright.target import named_target


@pytest.mark.parametrize("name", ["mi300x", "mi355x", "h100"])
def test_kernels_compile_and_fit(name):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline", name]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    target = named_target(name)
    for case, kernels in json.loads(result.stdout).items():
        assert kernels, f"{case} launched nothing"
        for kernel in kernels:
            assert kernel["shared"] <= target.shared_memory, case
            assert kernel["warps"] <= target.max_warps, case
            assert kernel["spilled"] == 0, case
            assert not kernel["repeats_a_cast"], f"{case}: ptxas miscompiles the FP8 cast of a repeated value"
            if kernel["matrix"] and target.vendor == "nvidia":
                assert kernel["pipelined"], case
        if case.startswith(("linear", "attention")):
            assert kernels[0]["matrix"], case
        if case.startswith("experts"):
            assert sum(bool(kernel["matrix"]) for kernel in kernels) == 2, case
