"""AITER's experts, against the stand-in."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support.aiter.experts import shuffle_weight
from tests.support.environment import DEVICE
from tests.support.experts import Layer
from tests.support.graphs import Rewriter
from tests.support.numerics import relative_error

STATIC = {"x_scale": torch.tensor(0.02, device=DEVICE), "hidden_scale": torch.tensor([0.16], device=DEVICE)}


def shuffled_layer(kind, experts=4, hidden=256, inner=128, **options):
    layer = Layer(kind, experts, hidden, inner, **options)
    layer.weights = [shuffle_weight(weight) for weight in layer.weights]
    layer.options["shuffled"] = True
    return layer


def run(layer, x, shares, ids, provider="aiter", **options):
    return fw.ops.moe(x, *layer.weights, shares, ids, provider=provider, **layer.options | options)


def tolerance(kind):
    return 2**-6 if kind == "float" else 0.12


@pytest.mark.parametrize(
    ("aiter", "kind", "options"),
    [
        ("mi355x", "float", {}),
        ("mi355x", "fp8 tensor", {}),
        ("mi355x", "fp8 tensor", STATIC),
        ("mi355x", "fp8 channel", {}),
        ("mi355x", "fp8 block", {}),
        ("mi300x", "last-fp8 tensor", STATIC),
        ("mi300x", "last-fp8 channel", {}),
        ("mi300x", "last-fp8 block", {}),
    ],
    indirect=["aiter"],
)
def test_formats_and_that_every_provider_reads_shuffled_weights(aiter, poisoned, kind, options):
    layer = shuffled_layer(kind)
    for tokens in (1, 5):
        inputs = layer.inputs(tokens)
        for provider in ("aiter", "triton", "reference"):
            assert relative_error(run(layer, *inputs, provider, **options), layer.exact(*inputs)) < tolerance(
                kind
            )
    assert run(layer, *layer.inputs(0), **options).shape == (0, 256)
    assert aiter.calls == {"fused_moe": 2}


@pytest.mark.parametrize("kind", ["float", "fp8 block"])
def test_more_tokens_than_were_checked_go_in_chunks(aiter, monkeypatch, kind):
    monkeypatch.setattr("fusewright.providers.aiter.experts.MOST_TOKENS", 2)
    layer = shuffled_layer(kind)
    inputs = layer.inputs(5)
    assert relative_error(run(layer, *inputs), layer.exact(*inputs)) < tolerance(kind)
    assert aiter.calls == {"fused_moe": 3}


@pytest.mark.parametrize("kind", ["float", "fp8 channel"])
def test_gelu_and_the_router_s_weight_on_the_input(aiter, kind):
    layer = shuffled_layer(kind)
    inputs = layer.inputs(5, k=1)
    actual = run(layer, *inputs, activation="gelu", apply_router_weight_on_input=True)
    exact = layer.exact(*inputs, gate=lambda gate, up: F.gelu(gate) * up, on_input=True)
    assert relative_error(actual, exact) < tolerance(kind)


@pytest.mark.parametrize("table", [None, [-1, -1, 0, 1], [1, -1, -1, 0]])
def test_stray_and_repeated_ids_under_any_map(aiter, poisoned, table):
    layer = shuffled_layer("float", 2 if table else 4)
    ids = torch.tensor([[2, -1], [-1, -1], [0, 3], [4, 2], [3, 3]], device=DEVICE)
    x, shares, _ = layer.inputs(5)
    expert_map = table and torch.tensor(table, device=DEVICE)
    local = torch.tensor([*table, -1], device=DEVICE)[ids] if table else ids
    actual = run(layer, x, shares, ids, expert_map=expert_map)
    assert relative_error(actual, layer.exact(x, shares, local)) < tolerance("float")
    assert not actual[1].any()


def test_two_ranks_halves_add_up(aiter):
    layer = shuffled_layer("float", 8)
    inputs, total = layer.inputs(6, k=3), 0
    for own in (slice(0, 4), slice(4, 8)):
        table = torch.full([8], -1, device=DEVICE)
        table[own] = torch.arange(4)
        weights = [weight[own] for weight in layer.weights]
        total += fw.ops.moe(
            inputs[0], *weights, *inputs[1:], expert_map=table, shuffled=True, provider="aiter"
        )
    assert relative_error(total, layer.exact(*inputs)) < tolerance("float")


@pytest.mark.parametrize(
    ("reason", "kind", "sizes", "options"),
    [
        ("not shuffled", "float", {}, {"shuffled": False}),
        ("not float32", "float", {"dtype": torch.float32}, {}),
        ("biases", "float", {"bias": True}, {}),
        ("plain SiLU or GELU", "float", {}, {"activation": "swigluoai"}),
        ("rows first", "float", {}, {"interleaved": True}),
        ("sizes 192 and 128", "float", {"hidden": 192}, {}),
        ("sizes 256 and 96", "float", {"inner": 96}, {}),
        ("one expert a token", "float", {}, {"apply_router_weight_on_input": True}),
        ("static per tensor", "fp8 channel", {}, STATIC),
        ("static per tensor", "fp8 tensor", {}, {"x_scale": STATIC["x_scale"]}),
        ("weights are int8", "w8a8 channel", {}, {}),
    ],
)
def test_what_it_cannot_honor_is_declined_with_the_reason(aiter, reason, kind, sizes, options):
    layer = shuffled_layer(kind, **sizes)
    with pytest.raises(ValueError, match=reason):
        run(layer, *layer.inputs(3), **options)


def test_a_wrong_result_is_caught_and_triton_takes_the_shuffled_weights(aiter):
    aiter.spoil("fused_moe", lambda out: out * 1.05)
    layer, rewriter = shuffled_layer("float", hidden=128, inner=64), Rewriter(aiter.config)
    inputs = layer.inputs(5)
    with pytest.warns(fw.FusionWarning, match="not using provider 'aiter'"):
        actual = torch.compile(lambda *args: run(layer, *args, None), backend=rewriter)(*inputs)
    assert [(site.provider, site.check) for site in rewriter.sites] == [("triton", "passed")]
    assert relative_error(actual, layer.exact(*inputs)) < tolerance("float")


def test_the_check_is_as_strict_behind_static_scales(aiter):
    layer = shuffled_layer("fp8 tensor", hidden=128, inner=64)
    config, inputs = fw.Config(target="mi355x", providers=("aiter",)), layer.inputs(5)

    def check():
        rewriter = Rewriter(config)
        torch.compiler.reset()
        torch.compile(lambda *args: run(layer, *args, None, **STATIC), backend=rewriter)(*inputs)
        return [site.check for site in rewriter.sites]

    assert check() == ["passed"]
    aiter.spoil("fused_moe", lambda out: out * 1.5)
    with pytest.warns(fw.FusionWarning, match="not using provider 'aiter'"):
        assert check() == ["failed"]
