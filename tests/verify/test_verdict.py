import math

import pytest
import torch

import fusewright as fw
from fusewright.reporting.journal import Journal
from fusewright.reporting.site import Site
from fusewright.verify import read_passages, token_windows, verify
from fusewright.verify.blame import find_fault
from fusewright.verify.scoring import Sample, computing_in, predict, score
from tests.support import smollm
from tests.support.graphs import TRITON
from tests.support.models import in_fp32, tiny_model, tokens
from tests.support.providers import Custom, run_reference

pytestmark = pytest.mark.usefixtures("without_cpp")


def saturating(spec, x, residual, *others):
    """Clamps what it adds to a range that the check's rows stay inside, and a real model's do not."""
    if residual is not None:
        x, residual = x.clamp(-500, 500), residual.clamp(-500, 500)
    return run_reference(spec, x, residual, *others)


def with_massive_activations():
    model = tiny_model("llama", num_hidden_layers=1)
    model.model.embed_tokens.weight.data *= 20_000
    return model


def sample_windows(count):
    return token_windows(smollm.AutoTokenizer.from_pretrained(smollm.NAME), read_passages(), count)


def assert_planted_is_blamed(load, windows):
    only_rows = {"fuse_attention": False, "fuse_linear": False, "merge_projections": False}
    result = verify(
        load, windows, fw.Config(providers=(Custom("planted", saturating), "reference"), **only_rows)
    )
    assert {site.check for site in result.report.sites if site.provider == "planted"} == {"passed"}
    assert not result.passed
    assert (result.fault.providers, result.fault.switches) == (("planted",), ("fuse_add_norm",))
    assert "'planted' is at fault in add + rms_norm" in str(result)
    assert str(result).endswith("it passes with --config fuse_add_norm=false")
    return result


@pytest.mark.slow
def test_a_provider_that_is_wrong_only_on_large_activations_is_named():
    assert_planted_is_blamed(with_massive_activations, tokens(2, 24))


@pytest.mark.slow
def test_a_provider_that_is_wrong_only_on_real_weights_is_named():
    print(assert_planted_is_blamed(smollm.load, sample_windows(128)))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("cut", [{"num_hidden_layers": 4}, {}], ids=["four layers", "full depth"])
def test_the_kernels_pass_on_real_weights(cut, quantize):
    print(result := verify(lambda: smollm.load(**cut), sample_windows(48), TRITON, quantize, decode_steps=8))
    assert result.passed
    assert {site.provider for site in result.report.sites if site.graph != "prepare"} == {"triton"}


def test_scores():
    reference = torch.tensor([[[0.5, 0.5, 0.0], [0.9, 0.1, 0.0]]]).log()
    own = torch.tensor([[[0.5, 0.5, 0.0], [0.25, 0.75, 0.0]]]).log()
    found = score(own, reference, Sample(torch.tensor([[2, 1, 0]]), steps=1))
    decode_kl = 0.9 * math.log(0.9 / 0.25) + 0.1 * math.log(0.1 / 0.75)
    assert (found.perplexity, found.prefill_kl, found.decode_kl, found.top1) == pytest.approx(
        (8**0.5, 0, decode_kl, 0.5)
    )


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_casting_layer_by_layer_is_the_fp32_model(family):
    model, sample = tiny_model(family, tie_word_embeddings=True), Sample(tokens(1, 9).cpu(), 2)
    dtypes = [weight.dtype for weight in model.parameters()]
    with computing_in(model, torch.float32):
        exact = predict(model, sample)
    torch.testing.assert_close(exact, predict(in_fp32(model), sample))
    assert [weight.dtype for weight in model.parameters()] == dtypes


SITES = {  # each with the switches that it needs
    ("add", "rms_norm", "quant"): {"fuse_norm", "fuse_add_norm", "fuse_norm_quant"},
    ("rms_norm",): {"fuse_norm"},
    ("swiglu", "quant"): {"fuse_act", "fuse_act_quant"},
    ("route",): {"fuse_moe", "fuse_route"},
    ("moe",): {"fuse_moe"},
    ("linear",): {"fuse_linear"},
}


@pytest.mark.parametrize(
    ("wrong", "switches", "providers"),
    [
        ([("route",)], {"fuse_route"}, ("reference",)),
        ([("moe",)], {"fuse_moe"}, ("triton",)),
        ([("swiglu", "quant"), ("linear",)], {"fuse_act_quant", "fuse_linear"}, ("triton",)),
        (None, set(), ()),
    ],
)
def test_bisection_ends_at_the_narrowest_switches(wrong, switches, providers):
    def attempt(changes):
        names = [provider.name for provider in changes.get("providers", ())] or ["triton", "reference"]
        own = {parts: "reference" if parts == ("route",) else "triton" for parts in SITES}
        fused = [parts for parts, needs in SITES.items() if not needs & set(changes) and own[parts] in names]
        journal = Journal()
        journal.add_graph("decode", [Site(id=p[0], status="fused", parts=p, provider=own[p]) for p in fused])
        return wrong is not None and not set(wrong) & set(fused), journal.report("h100", {})

    fault = find_fault(fw.Config(providers=("triton", "reference")), attempt({})[1], attempt)
    assert (set(fault.switches), fault.providers) == (switches, providers)


@pytest.mark.parametrize("gain", [1, pytest.param(1e4, marks=pytest.mark.slow)])
def test_an_fp8_cache_has_its_own_row_and_fails_if_it_saturates(gain):
    def load():
        model = tiny_model("llama", num_hidden_layers=1)
        model.model.layers[0].self_attn.v_scale = torch.nn.Buffer(
            torch.tensor([1 / gain], device=model.device)
        )
        return model

    result = verify(load, tokens(2, 24), {"kv_cache_dtype": "fp8"})
    assert result.scores["FP8 cache"].decode_kl > 3 * result.scores["unmodified"].decode_kl
    assert result.passed if gain == 1 else "leave out kv_cache_dtype" in result.fault.message
