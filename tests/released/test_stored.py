"""What 0.1.0 wrote opens whole. That release made all that lies in `stored`."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fusewright as fw
from fusewright.hf.loading import load_model
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import tokens
from tests.support.numerics import relative_error

STORED = Path(__file__).with_name("stored")


def test_a_report():
    stored = json.loads((STORED / "report.json").read_text())
    report = fw.Report.from_dict(stored)
    assert json.loads(report.to_json()) == stored
    assert "add + rms_norm + quant" in str(report)


def test_a_baseline_loses_no_fusion():
    fw.assert_fusions(STORED / "llama", STORED / "baseline.json")


@pytest.mark.slow
def test_a_baseline_can_still_fail():
    with pytest.raises(AssertionError, match="lost"):
        fw.assert_fusions(STORED / "llama", STORED / "baseline.json", config="fuse_norm_quant=false")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", slow("mixtral")])
def test_an_fp8_checkpoint_gives_the_logits_of_the_model_that_was_saved(family):
    model = fw.prepare(
        load_model(str(STORED / family), DEVICE), quantize="fp8" if family != "qwen3" else None
    )
    expected = safetensors.torch.load_file(STORED / "logits.safetensors")[family].to(DEVICE)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    assert relative_error(model(tokens()).logits[0], expected) < 2**-5
