"""Experts are shuffled for AITER only after its check, and are saved as they came."""

import copy
import pickle

import pytest
import torch

import fusewright as fw
from fusewright.hf.experts.adapters import adapted_experts, expert_modules
from fusewright.hf.loading import load_model
from fusewright.providers.aiter import library
from tests.support.aiter.experts import shuffle_weight
from tests.support.checkpoints import write_fp8
from tests.support.environment import DEVICE
from tests.support.models import sites_with, tiny_model, tokens
from tests.support.numerics import relative_error

pytestmark = pytest.mark.usefixtures("without_cpp")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.05, "num_hidden_layers": 1}


def small(family="qwen3_moe", **changes):
    return tiny_model(family, **SIZES | changes)


def config(aiter, *providers):
    chosen = providers or ("aiter", "reference")
    return fw.Config(target=aiter.target.name, providers=chosen, merge_projections=False)


def experts_output(model):
    """Of the first block, on fixed tokens, so that no rounding before it changes the routing."""
    x = torch.randn(1, 6, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE, model.dtype)
    result = expert_modules(model)[0][1](x)
    return (result[0] if isinstance(result, tuple) else result).reshape(6, 128)


def weights(model):
    return [own.weight.float() for _, given in adapted_experts(model) for own in (given.gate_up, given.down)]


def outcomes(model, part="shuffle"):
    return [(s.status, s.reason.code if s.reason else s.check) for s in sites_with(fw.report(model), part)]


def assert_same_state(model, other):
    states = [
        {name: (t.dtype, t.float().tolist()) for name, t in m.state_dict().items() if "experts" in name}
        for m in (model, other)
    ]
    assert states[0] == states[1]


@pytest.mark.parametrize(
    ("aiter", "family", "source"),
    [
        ("mi355x", "qwen3_moe", None),
        ("mi355x", "llama4_text", None),
        ("mi300x", "qwen3_moe", "fp8"),
        ("mi300x", "llama4_text", "fp8"),
        ("mi300x", "qwen3_moe", "block checkpoint"),
        ("mi300x", "llama4_text", "channel checkpoint"),
    ],
    indirect=["aiter"],
)
def test_weights_are_shuffled_in_memory_only(aiter, family, source, tmp_path):
    if source == "block checkpoint":
        write_fp8(small(family), "fine-grained", tmp_path)
    elif source == "channel checkpoint":
        pytest.importorskip("compressed_tensors")
        fw.prepare(small(family), config(aiter, "reference"), "fp8").save_pretrained(tmp_path)

    def prepared(*providers):
        model = small(family) if source in (None, "fp8") else load_model(str(tmp_path), DEVICE)
        return fw.prepare(model, config(aiter, *providers), "fp8" if source == "fp8" else None)

    model, plain = prepared("aiter"), prepared("reference")
    assert (outcomes(model), outcomes(plain)) == ([("fused", "passed")], [])
    expected_weights = [
        own.weight for _, given in adapted_experts(plain) for own in (given.gate_up, given.down)
    ]
    assert all(map(torch.equal, weights(model), [shuffle_weight(own).float() for own in expected_weights]))
    assert_same_state(model, plain)

    aiter.calls.clear()
    actual = experts_output(model)
    assert aiter.calls == {"fused_moe": 1}
    assert relative_error(actual, experts_output(plain)) < (0.03 if source else 2**-7)

    for weight in expert_modules(model)[0][-1].parameters():
        weight.copy_(torch.ones(weight.shape))
    model.load_state_dict(plain.state_dict())
    for twin in (model, copy.deepcopy(model), fw.prepare(model, config(aiter))):
        assert torch.equal(experts_output(twin), actual)
    fw.prepare(model, config(aiter, "reference"))
    assert all(map(torch.equal, weights(model), weights(plain)))
    assert outcomes(model) == []


@pytest.mark.parametrize("fault", [lambda out: out * 1.05, lambda out: out if len(out) != 4 else out.flip(0)])
def test_nothing_is_shuffled_after_a_failed_check(aiter, fault):
    aiter.spoil("fused_moe", fault)
    model = small(num_hidden_layers=2)
    before = [weight.clone() for weight in model.parameters()]
    with pytest.warns(fw.FusionWarning, match="not using provider 'aiter' for experts") as caught:
        fw.prepare(model, config(aiter))
    assert sum(item.category is fw.FusionWarning for item in caught) == 1
    assert outcomes(model) == [("declined", "check_failed")] * 2
    assert all(map(torch.equal, model.parameters(), before))


def test_a_compiled_model_runs_its_experts_on_aiter(aiter):
    model = fw.optimize(small(), config(aiter), "fp8")
    actual, expected = (own(tokens(), use_cache=False).logits.float() for own in (model, small()))
    assert [(s.provider, s.check) for s in sites_with(fw.report(model), "moe")] == [("aiter", "passed")]
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.12


def test_shuffled_experts_survive_gradients_pickling_a_cast_and_quantizing(aiter):
    model, plain = fw.prepare(small(), config(aiter)), small()
    with torch.enable_grad(), pytest.warns(fw.FusionWarning, match="gradients"):
        assert relative_error(experts_output(model), experts_output(plain)) < 2**-6
    wide = pickle.loads(pickle.dumps(model)).float()
    assert_same_state(wide, copy.deepcopy(plain).float())
    with pytest.warns(fw.FusionWarning, match="not using aiter"):
        assert relative_error(experts_output(wide), experts_output(copy.deepcopy(plain).float())) < 1e-5
    assert_same_state(
        fw.prepare(model, config(aiter), "fp8"), fw.prepare(plain, config(aiter, "reference"), "fp8")
    )
    assert outcomes(model) == [("fused", "passed")]


@pytest.mark.skipif(library.version() is not None, reason="AITER is installed")
def test_without_aiter_on_this_machine_nothing_is_shuffled():
    model = fw.prepare(small(), fw.Config(target="mi355x", providers=("aiter", "reference")))
    assert outcomes(model) == [("declined", "unavailable")]
    assert torch.equal(weights(model)[0], expert_modules(small())[0][-1].gate_up_proj.float())
