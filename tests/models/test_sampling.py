"""The fused sampler gives Transformers' tokens for the same seed, or says why it was not used."""

import pytest
import torch

import fusewright as fw
from fusewright.ops.sample.spec import SampleSpec
from fusewright.runtime.request import Request
from fusewright.runtime.runner import ModelRunner
from tests.support.drafts import run_ahead
from tests.support.models import left_padded, sites_with, tiny_model
from tests.support.providers import Custom, changing

USUAL = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}


def one_layer(**config):
    model = tiny_model("qwen3", torch.float32, num_hidden_layers=1)
    return fw.optimize(model, fw.Config(**config)) if config else model


def generated(model, **options):
    torch.manual_seed(1)
    with model.forward.uncompiled() if hasattr(model.forward, "uncompiled") else torch.no_grad():
        output = model.generate(**left_padded(3, 9), max_new_tokens=12, **options)
    return getattr(output, "sequences", output).tolist()


def test_the_same_tokens_under_a_graph(graphs):
    stock, model = one_layer(), one_layer(providers="triton")
    eos = generated(stock, **USUAL)[0][-8]
    for options in (
        USUAL,
        USUAL | {"eos_token_id": eos},
        USUAL | {"top_k": 0, "temperature": 2.0, "min_p": 0.3},
        {"do_sample": True, "top_k": 500},
        {"repetition_penalty": 3.0},
    ):
        assert generated(model, **options) == generated(stock, **options)
    assert [(site.status, site.check) for site in sites_with(fw.report(model), "sample")] == [
        ("fused", "passed")
    ] * 3
    assert graphs["replays"] > 40


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        ({}, {"typical_p": 0.5}, "TypicalLogitsWarper"),
        ({}, {"return_dict_in_generate": True, "output_scores": True}, "returns its scores"),
        ({"fuse_sampling": False}, {}, "fuse_sampling is off"),
    ],
)
def test_what_the_op_lacks_is_left_to_transformers(config, options, why):
    model = one_layer(providers="reference", **config)
    assert generated(model, **USUAL, **options) == generated(one_layer(), **USUAL, **options)
    (site,) = sites_with(fw.report(model), "sample")
    assert (site.status, why in site.reason.message) == ("declined", True)


@pytest.mark.parametrize("ignored", range(5))
def test_a_kernel_that_ignores_a_setting_is_caught(ignored):
    def without(settings):
        return settings.index_fill(0, settings.new_tensor(ignored).long(), (1, 1, 0, 1, 0)[ignored])

    model = one_layer(providers=(Custom("mutant", changing(3, without), kind=SampleSpec),))
    with pytest.warns(fw.FusionWarning, match="'mutant' for sample"):
        assert generated(model, **USUAL) == generated(one_layer(), **USUAL)
    assert sites_with(fw.report(model), "sample")[0].check == "failed"


@pytest.mark.parametrize("drafts", [{}, {"prompt_lookup_num_tokens": 3}])
def test_the_first_token_does_not_wait_for_the_next_step(drafts, monkeypatch):
    model, events = one_layer(level=2), []
    generated(model, **drafts)
    run_ahead(monkeypatch)
    monkeypatch.setattr(Request, "publish", lambda *_: events.append("token"))
    step = ModelRunner._guarded_step
    monkeypatch.setattr(ModelRunner, "_guarded_step", lambda *given: events.append("step") or step(*given))
    generated(model, **drafts)
    assert events[:5] == ["step", "token", "step", "step", "token"]
