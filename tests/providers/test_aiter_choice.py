"""When AITER is used at all, and what is planned for a GPU that is not there."""

import sys

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.compiler.fingerprint import fingerprint
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.providers.aiter import AiterProvider, library
from fusewright.providers.resolve import eager_providers, providers_for
from fusewright.target import detect_target, named_target
from tests.support.aiter import StandIn, register_distribution
from tests.support.environment import DEVICE
from tests.support.graphs import llama_norm
from tests.support.models import sites_with, tiny_model, tokens
from tests.support.numerics import randn, relative_error

not_on_amd = pytest.mark.skipif(detect_target(DEVICE).vendor == "amd", reason="this is an AMD GPU")


def default_order(gpu):
    return [provider.name for provider in providers_for(None, named_target(gpu))]


@not_on_amd
def test_without_it_amd_gets_triton_and_a_request_for_it_a_reason():
    assert default_order("mi300x") == ["triton"]
    assert "not installed" in library.unsupported()
    with pytest.raises(ValueError, match="AITER needs an AMD GPU"):
        fw.ops.rms_norm(randn(2, 64), randn(64), provider="aiter")


@not_on_amd
def test_it_is_first_on_amd_and_never_imported_elsewhere(monkeypatch, tmp_path):
    absent = fingerprint(fw.Config())
    register_distribution(monkeypatch, tmp_path)
    (tmp_path / "aiter.py").write_text("")
    assert [default_order(gpu) for gpu in ("mi355x", "h100", "cpu")] == [
        ["aiter", "triton"],
        ["triton"],
        [],
    ]
    assert fingerprint(fw.Config()) != absent
    (site,) = fw.explain(llama_norm, randn(2, 64), randn(64), config={"target": "mi355x"}).sites
    assert (site.status, site.provider, site.check) == ("fused", "aiter", "unchecked")
    assert "aiter" not in sys.modules


def test_an_eager_call_is_not_checked_and_so_stays_with_triton(aiter):
    providers = eager_providers(RowSpec(torch.bfloat16, Norm(1e-6)), aiter.target)
    assert [provider.name for provider in providers] == ["triton"]


@pytest.mark.parametrize(
    ("version", "reason"),
    [("0.1.7.post2.dev18", "too old"), ("0.1.16.post6", "too old"), ("0.1.17", None), ("0.2.dev3+g1a", None)],
)
def test_versions(monkeypatch, tmp_path, version, reason):
    StandIn(monkeypatch, tmp_path, version=version)
    found = AiterProvider().unavailable(DEVICE)
    assert found is None if reason is None else reason in found.message and version in found.message


def test_a_partial_build_is_named(aiter):
    aiter.remove("rms_norm")
    assert "has no attribute 'rms_norm'" in AiterProvider().unavailable(DEVICE).message


class PaddedExperts(torch.nn.Module):
    """gpt-oss's block as engines run it on ROCm: the experts' input is padded, and the router's is not."""

    def __init__(self, block, width, further_consumer):
        super().__init__()
        self.router, self.experts, self.further_consumer = block.router, block.experts, further_consumer
        self.extra = width - self.experts.hidden_size
        for name, amounts in (("gate_up_proj", (0, 0, 0)), ("down_proj", (0,)), ("down_proj_bias", (0,))):
            weight = getattr(self.experts, name)
            weight.data = F.pad(weight.data, (*amounts, self.extra))
        self.experts.hidden_size = width

    def forward(self, normed):
        rows = normed.flatten(0, 1)
        _, shares, ids = self.router(rows)
        out = self.experts(F.pad(rows, (0, self.extra)), ids, shares)[:, : -self.extra].view(normed.shape)
        return (out + 0.1 * normed.tanh() if self.further_consumer else out), shares


def padded_gpt_oss(further_consumer):
    model = tiny_model("gpt_oss", experts_implementation="eager")
    for layer in model.model.layers:
        layer.mlp = PaddedExperts(layer.mlp, 128, further_consumer)
    return model


def padded_norms(report):
    return [
        (s.module.partition("layers.")[2], s.status, s.provider, s.parts, s.check)
        for s in sites_with(report, "pad")
    ]


def in_every_layer(check):
    site = ("fused", "aiter", ("add", "rms_norm", "pad"), check)
    return [(f"{index}.post_attention_layernorm", *site) for index in range(2)]


@not_on_amd
@pytest.mark.parametrize("further_consumer", [False, True])
def test_gpt_oss_planned_for_an_mi355x_has_its_pad_fused_in_every_layer(further_consumer):
    config = fw.Config(target="mi355x", providers=("aiter", "triton"))
    model = fw.prepare(padded_gpt_oss(further_consumer), config)
    report = fw.explain(model, tokens(), use_cache=False, config=config)
    assert padded_norms(report) == in_every_layer("unchecked")


@pytest.mark.slow
def test_gpt_oss_runs_so_on_the_stand_in(aiter, without_cpp):
    model = fw.optimize(padded_gpt_oss(True), fw.Config(target="mi355x", providers=("aiter", "reference")))
    actual, expected = (own(tokens(), use_cache=False).logits for own in (model, padded_gpt_oss(True)))
    assert padded_norms(fw.report(model)) == in_every_layer("passed")
    assert relative_error(actual, expected) < 0.03
