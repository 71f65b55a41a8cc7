"""Many families through `optimize` and `generate`, with the kernels running."""

import pytest
import torch

import fusewright as fw
from fusewright.hf.experts.adapters import expert_modules
from tests.support.graphs import TRITON
from tests.support.marks import slow
from tests.support.models import (
    FAMILIES,
    generated_logits,
    in_fp32,
    left_padded,
    sites_with,
    tiny_model,
    tokens,
)
from tests.support.numerics import relative_error

pytestmark = pytest.mark.usefixtures("without_cpp")
WITHOUT_ROPE_SITES = ("deepseek_v3", "llama4_text")  # interleaved and complex rotation stay with Inductor
WITH_UNEQUAL_LAYERS = ("gemma2", "gemma3_text", "gpt_oss", "deepseek_v3")
IN_THE_DEFAULT_RUN = ("qwen3", "gpt_oss")  # the baselines hold the other families' sites there


def called_norms(model):
    called = set()
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.add(name))
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("RMSNorm", "L2Norm"))
    ]
    model(tokens())
    for hook in hooks:
        hook.remove()
    return called


@pytest.mark.parametrize("family", [name if name in IN_THE_DEFAULT_RUN else slow(name) for name in FAMILIES])
def test_every_norm_is_fused_in_prefill_and_decode(family):
    layers = 2 if family in WITH_UNEQUAL_LAYERS else 1
    model, inputs = tiny_model(family, num_hidden_layers=layers), left_padded()
    norms, exact = called_norms(model), generated_logits(in_fp32(model), inputs)
    unmodified = generated_logits(model, inputs)
    optimized = generated_logits(fw.optimize(model, TRITON), inputs)
    report = fw.report(model)

    assert [graph.name for graph in report.graphs] == ["prefill", "decode"], report
    others = {site.parts for site in report.sites if site.graph != "prepare" and site.status != "fused"}
    assert others == ({("rope",)} if family == "llama4_text" else set()), str(report)  # it is complex
    assert report.notes == []
    for graph in ("prefill", "decode"):
        sites = sites_with(report, "rms_norm", graph)
        assert {site.module for site in sites} == norms
        assert all(site.source.startswith("modeling_") and site.check == "passed" for site in sites)
        assert len(sites_with(report, "attention", graph)) == layers
        moe_layers = len(expert_modules(model))
        assert len(sites_with(report, "moe", graph)) == len(sites_with(report, "route", graph)) == moe_layers
        assert bool(sites_with(report, "cache_write", graph)) == (family not in WITHOUT_ROPE_SITES)
    assert len({site.id for site in report.sites}) == len(report.sites)

    def typical_error(logits):  # the median, since rounding may flip a router's choice for some token
        return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()

    assert typical_error(optimized) <= 1.5 * typical_error(unmodified)


@pytest.mark.parametrize(
    ("family", "cached"),
    [
        slow("qwen3", False),
        slow("gemma2", True),
        ("gpt_oss", False),
        slow("qwen3", True),
        slow("gemma2", False),
        slow("gpt_oss", True),
    ],
)
def test_unpadded_prefill(family, cached):
    model, ids = tiny_model(family, torch.float32, experts_implementation="eager"), tokens(2, 9)
    expected = model(ids).logits
    assert relative_error(fw.optimize(model, TRITON)(ids, use_cache=cached).logits, expected) < 1e-5
    assert {site.status for site in sites_with(fw.report(model), "attention")} == {"fused"}
