"""Whole engines on SmolLM2's real weights, each in processes of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import fusewright as fw
from tests.support.smollm import NAME, load
from tests.vllm_plugin.support.environment import ROOT
from tests.vllm_plugin.support.generate import PROMPTS

FP32 = {"dtype": "float32"}  # in 16 bits, a rounding that moves may flip a near tie between two tokens
IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class Run:
    def __init__(self, folder, switch, environment=IN_ONE_PROCESS, **options):
        """Without a switch, stock vLLM. Runs that share `folder` share vLLM's compile cache."""
        text, report = folder / "text.json", folder / "report.json"
        report.unlink(missing_ok=True)
        settings = {
            "FUSEWRIGHT_VLLM": json.dumps(switch | {"report": str(report)}) if switch else "0",
            "VLLM_CACHE_ROOT": str(folder / "cache"),
        }
        given = json.dumps({"model": NAME} | options)
        done = subprocess.run(
            [sys.executable, "-m", "tests.vllm_plugin.support.generate", text, given],
            cwd=ROOT,
            env=os.environ | settings | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1500,
        )
        self.log = done.stdout
        assert done.returncode == 0, self.log[-8000:]
        self.texts = json.loads(text.read_text())
        self.report = fw.Report.from_dict(json.loads(report.read_text())) if report.exists() else None

    @property
    def uses_transformers(self):
        """As 0.36 does for Llama. vLLM then traces at each start, and its norms take no residual."""
        return "Using Transformers modeling backend" in self.log

    def fused(self):
        return {"+".join(site.parts) for site in self.report.sites if site.check == "passed"}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("stock"), None, **FP32)
    assert "Paris" in run.texts[0] and run.report is None and "Fusewright" not in run.log
    return run


def test_the_text_is_vllm_s_own_and_the_report_outlives_its_cache(stock, tmp_path):
    switch = {"providers": "reference", "require": "rms_norm"}
    cold = Run(tmp_path, switch, {}, **FP32)
    assert cold.texts == stock.texts
    assert cold.fused() == {"rms_norm", "add+rms_norm", "swiglu", "linear"}
    assert f"Fusewright on cpu, level 2: {len(cold.report.sites)} fused" in cold.log
    assert not any(graph.cached for graph in cold.report.graphs)

    warm = Run(tmp_path, switch, {}, **FP32)
    assert warm.texts == stock.texts
    assert ("Directly load" in warm.log) != warm.uses_transformers
    assert all(graph.cached for graph in warm.report.graphs)
    assert sorted(site.module for site in warm.report.sites) == sorted(
        site.module for site in cold.report.sites
    )


def test_the_triton_norm_without_compiling(stock, tmp_path):
    run = Run(
        tmp_path,
        {"providers": "triton", "kernels": "norm"},
        optimization_level=0,
        compilation_config={"custom_ops": ["none"]},
        **FP32,
    )
    assert run.texts == stock.texts
    assert run.fused() == ({"rms_norm"} if run.uses_transformers else {"rms_norm", "add+rms_norm"})


@pytest.mark.slow
@torch.no_grad()
def test_an_int4_checkpoint_of_ours_through_the_packed_kernel_and_from_the_cache(tmp_path):
    model, tokenizer = fw.prepare(load(), quantize="int4"), AutoTokenizer.from_pretrained(NAME)
    model.save_pretrained(folder := tmp_path / "int4")
    tokenizer.save_pretrained(folder)
    switch = {"providers": "reference", "kernels": "packed_linear"}
    cold, warm = (Run(tmp_path, switch, model=str(folder)) for _ in range(2))
    packed = [site for site in warm.report.sites if site.module.startswith("packed_linear")]
    assert [site.check for site in packed] == ["passed"] * 4 and warm.texts == cold.texts
    assert ("Directly load" in warm.log) != warm.uses_transformers
    for prompt, text in zip(PROMPTS, cold.texts, strict=True):
        start, ids = len(tokenizer(prompt).input_ids), tokenizer(prompt + text, return_tensors="pt").input_ids
        logits = model(ids).logits[0, start - 1 : -1].float()
        behind = logits.amax(1) - logits.gather(1, ids[0, start:, None])[:, 0]
        assert len(behind) > 8 and behind.max() <= 0.5  # a near tie in bf16
