import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright as fw
from fusewright.hf.experts.adapters import adapted_experts, expert_modules
from fusewright.hf.loading import load_model
from tests.support.checkpoints import write_fp8
from tests.support.environment import DEVICE
from tests.support.graphs import TRITON
from tests.support.marks import slow
from tests.support.models import in_fp32, sites_with, tiny_model, tokens
from tests.support.numerics import relative_error

pytestmark = pytest.mark.usefixtures("without_cpp")
FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "llama4_text"]
FP8 = torch.float8_e4m3fn


def one_layer(family="qwen3_moe", dtype=torch.float32, **changes):
    first = {"deepseek_v3": {"first_k_dense_replace": 0}, "gpt_oss": {"layer_types": ["full_attention"]}}
    return tiny_model(family, dtype, num_hidden_layers=1, **first.get(family, {}) | changes)


def experts_of(model):
    return expert_modules(model)[0][-1]


def logits(model):
    return model(tokens(), use_cache=False).logits


def typical_error(actual, expected):
    """The median over tokens, since rounding may flip a router's choice for some."""
    return ((actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).median()


def outcomes(model, part="moe"):
    return [(site.status, site.provider or site.reason.code) for site in sites_with(fw.report(model), part)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prepared_model_computes_saves_and_copies_as_before(family, tmp_path):
    model = one_layer(family)
    expected, weights = logits(model), copy.deepcopy(model.state_dict())
    fw.prepare(fw.prepare(model, TRITON), TRITON)
    assert outcomes(model) == outcomes(model, "route") == []
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    twin = pickle.loads(pickle.dumps(model))
    for other in (model, reloaded, twin):
        assert relative_error(logits(other), expected) < 1e-5
    experts_of(twin).down_proj.zero_()
    assert relative_error(logits(twin), expected) > 1e-3 > relative_error(logits(model), expected)


@pytest.mark.parametrize(
    "family",
    [
        slow("mixtral"),
        slow("qwen3_moe"),
        slow("granitemoe"),
        slow("deepseek_v3"),
        "gpt_oss",
        slow("llama4_text"),
    ],
)
def test_fp8_experts_stay_packed_and_the_norm_quantizes_for_them(family, tmp_path):
    model = one_layer(family, torch.bfloat16)
    exact = logits(in_fp32(model))
    actual = logits(fw.optimize(model, TRITON, "fp8"))
    assert experts_of(model).gate_up_proj.dtype == experts_of(model).down_proj.dtype == FP8
    assert outcomes(model) == outcomes(model, "route") == [("fused", "triton")]
    quantizers = {
        site.module.rpartition(".")[2]: site.parts for site in sites_with(fw.report(model), "quant")
    }
    assert quantizers["post_attention_layernorm"] == ("add", "rms_norm", "quant")
    assert "experts" not in quantizers
    assert typical_error(actual, exact) < 0.12

    pytest.importorskip("compressed_tensors")
    model.save_pretrained(tmp_path)
    reloaded = fw.prepare(load_model(str(tmp_path), DEVICE), TRITON, "fp8")
    assert outcomes(reloaded) == []
    codes = [given.down.weight.float() for own in (model, reloaded) for _, given in adapted_experts(own)]
    assert torch.equal(*codes)
    assert typical_error(logits(reloaded), actual) < 0.06


@pytest.mark.parametrize(
    ("family", "name"),
    [("gpt_oss", "mlp.experts.down_proj"), ("llama4_text", "feed_forward.experts.1.up_proj.weight_scale")],
)
def test_fp8_experts_load_their_own_state(family, name):
    model, other = (fw.prepare(one_layer(family, torch.bfloat16), quantize="fp8") for _ in range(2))
    weights = model.state_dict()
    weights[f"model.layers.0.{name}"] *= 4
    other.load_state_dict(weights)
    torch.testing.assert_close(other.state_dict(), weights, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", ["fine-grained", slow("dynamic")])
def test_fp8_checkpoints(kind, tmp_path):
    if kind == "dynamic":
        pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128, "initializer_range": 0.05}
    source = one_layer(dtype=torch.bfloat16, **sizes)
    write_fp8(source, kind, tmp_path)
    model = fw.optimize(load_model(str(tmp_path), DEVICE), TRITON, "fp8" if kind == "dynamic" else None)
    assert typical_error(logits(model), logits(source)) < 0.15
    assert experts_of(model).down_proj.dtype == FP8
    assert outcomes(model) == [("fused", "triton")]


@pytest.mark.slow
def test_two_models_each_keep_their_own_format_and_provider():
    models = [
        fw.optimize(one_layer("mixtral", torch.bfloat16), TRITON, "fp8"),
        fw.optimize(one_layer("gpt_oss"), {"providers": "reference"}),
    ]
    first, second = ([logits(model) for model in models] for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert relative_error(first[1], logits(one_layer("gpt_oss"))) < 1e-5
    assert [outcomes(model) for model in models] == [[("fused", "triton")], [("fused", "reference")]]


def with_forward(module, change):
    class Changed(type(module)):
        def forward(self, *args):
            return change(super().forward(*args))

    module.__class__ = Changed


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("moe", lambda mlp: setattr(mlp.experts, "act_fn", torch.nn.Mish())),
        ("moe", lambda mlp: with_forward(mlp.experts, lambda out: out * 1.001)),
        ("route", lambda mlp: with_forward(mlp.gate, lambda out: (out[0], out[1] ** 1.01, out[2]))),
    ],
)
def test_what_only_looks_alike_is_left_with_the_reason(part, change):
    model = one_layer(experts_implementation="eager")
    change(model.model.layers[0].mlp)
    expected = logits(model)
    assert relative_error(logits(fw.prepare(model, TRITON)), expected) < 1e-5
    assert outcomes(model, part) == [("declined", "unrecognized")]
    with pytest.raises(fw.FusionError, match=f"'{part}' is required"):
        fw.prepare(model, fw.Config(providers=("triton",), require=part))


def test_experts_that_nobody_wants_are_reported():
    model = fw.prepare(one_layer(), {"fuse_moe": False}, "fp8")
    assert outcomes(model) == [("declined", "disabled")]
    assert experts_of(model).down_proj.dtype == torch.float32
    assert outcomes(fw.prepare(one_layer(), {"target": "cpu"})) == [("delegated", "no_provider")]


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_gradients_use_the_model_s_own_code(family):
    gradients = []
    for model in (one_layer(family), fw.prepare(one_layer(family), TRITON)):
        with torch.enable_grad():
            gradients += torch.autograd.grad(logits(model).square().sum(), experts_of(model).down_proj)
    assert relative_error(*gradients) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "layers"), [("reference", 24), ("triton", 24 if DEVICE.type != "cpu" else 2)]
)
def test_granite_s_real_weights(provider, layers):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    text = "Tom has 3 apples and buys 4 more. He then gives 2 to his sister. How many does he have now?"
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(DEVICE)

    def run(dtype, optimize=lambda model: model):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, num_hidden_layers=layers).to(DEVICE)
        return optimize(model)(ids, use_cache=False).logits, model

    exact, unmodified = run(torch.float32)[0], run(torch.bfloat16)[0]
    optimized, model = run(torch.bfloat16, lambda model: fw.optimize(model, {"providers": provider}))
    errors = typical_error(unmodified, exact), typical_error(optimized, exact)
    print("median error against fp32: unmodified {:.5f}, optimized {:.5f}".format(*errors))
    assert outcomes(model) == outcomes(model, "route") == [("fused", provider)] * layers
    assert errors[1] <= 1.5 * errors[0]
