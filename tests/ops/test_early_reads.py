"""The GEMV reads its weights while earlier kernels still run."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright import timing
from fusewright.ops.gemm import launch
from tests.support.environment import DEVICE
from tests.support.numerics import randn, relative_error


def test_only_parameters_are_read_before_the_last_kernel_has_ended(monkeypatch):
    answers, asked = [], launch._are_settled
    monkeypatch.setattr(launch, "_are_settled", lambda *own: answers.append(asked(*own)) or answers[-1])
    layer, x = torch.nn.Linear(64, 32, False, DEVICE, torch.bfloat16), randn(1, 64)
    compiled = torch.compile(lambda w: fw.ops.linear(x, w), backend=fw.Backend(fw.Config(providers="triton")))
    for weight, is_settled in ((layer.weight, True), (layer.weight.clone(), False)):
        assert relative_error(compiled(weight), layer(x)) < 0.01 and answers[-1] == is_settled


@pytest.mark.gpu
def test_a_weight_from_the_kernel_before():
    x, rows, gain = randn(1, 1024), randn(256, 1024), randn(1024)

    def work():
        return fw.ops.linear(x, fw.ops.rms_norm(rows, gain).out)

    outputs = [work()]
    replay = timing.captured(lambda: outputs.append(work()))
    for _ in range(20):
        rows.normal_()
        replay()
        assert relative_error(outputs[-1], F.linear(x, F.rms_norm(rows, [1024], gain))) < 0.02
