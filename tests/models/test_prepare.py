import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.compat.capture import without_collecting
from fusewright.ops.gemm.library import joined
from tests.support.environment import DEVICE
from tests.support.graphs import TRITON
from tests.support.models import sites_with, tiny_config, tiny_model, tokens
from tests.support.numerics import randn, relative_error


def projections(model, layer=0):
    attention = model.model.layers[layer].self_attn
    return attention.q_proj, attention.k_proj, attention.v_proj


def together(modules):
    return joined([module.weight.detach() for module in modules]) is not None


def merges(model):
    return {site.module: site for site in sites_with(fw.report(model), "merge")}


def test_weights_are_merged_and_keep_their_names_and_values(tmp_path):
    model = tiny_model("qwen2")
    before, names = copy.deepcopy(model.state_dict()), [name for name, _ in model.named_parameters()]
    assert fw.prepare(model) is model
    mlp = model.model.layers[1].mlp
    assert together(projections(model))
    assert together((mlp.gate_proj, mlp.up_proj))
    assert [name for name, _ in model.named_parameters()] == names
    model.save_pretrained(tmp_path)
    for state in (model.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict()):
        assert list(state) == list(before)
        assert all(torch.equal(state[name], before[name]) for name in before)


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(("loading", "preparing"), [(True, True), (True, False), (False, True)])
def test_inference_mode_changes_no_result(loading, preparing, family, quantize):
    expected = fw.prepare(tiny_model(family), "providers=reference", quantize)(tokens()).logits
    with torch.inference_mode(loading), torch.no_grad():
        model = tiny_model(family)
    with torch.inference_mode(preparing):
        fw.prepare(model, "providers=reference", quantize)
    assert torch.equal(model(tokens()).logits, expected)
    with torch.inference_mode():
        assert torch.equal(model(tokens()).logits, expected)


def test_preparing_again_moves_nothing():
    model = fw.prepare(tiny_model(), quantize="fp8")
    addresses, report = [weight.data_ptr() for weight in model.parameters()], fw.report(model)
    fw.prepare(model, quantize="fp8")
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert fw.report(model) == report


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_each_group_is_freed_before_the_next_is_copied(quantize, monkeypatch):
    model, alive, cat = tiny_model(), [], torch.cat
    originals = [weakref.ref(m.weight.untyped_storage()) for i in range(2) for m in projections(model, i)]

    def counting_cat(tensors, *args, **kwargs):
        if tensors[0].shape == (64, 64):
            gc.collect()
            alive.append(sum(original() is not None for original in originals))
        return cat(tensors, *args, **kwargs)

    monkeypatch.setattr(torch, "cat", counting_cat)
    fw.prepare(model, quantize=quantize)
    assert alive == ([3, 0] if quantize else [6, 3])
    assert [original() for original in originals] == [None] * 6


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.left, self.right = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        y = self.k_proj(self.q_proj(x))
        return self.right(y) + self.left(y)


def test_siblings_are_found_from_data_flow():
    model = OddNames().to(DEVICE)
    assert "example_inputs" in fw.report(fw.prepare(model)).notes[0].message
    fw.prepare(model, example_inputs=(randn(2, 32, dtype=torch.float32),))
    assert list(merges(model)) == ["right", "left"]
    assert together((model.right, model.left))
    assert model.training


class Adapter(nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer, self.extra = base_layer, nn.Linear(64, 32, bias=False).to(base_layer.weight)

    def forward(self, x):
        return self.base_layer(x) + self.extra(x)


def tie(model):
    projections(model, 1)[2].weight = projections(model)[2].weight


def hook(model):
    projections(model)[2].register_forward_hook(lambda module, args, out: out * 2)


def offload(model):
    from accelerate import cpu_offload

    cpu_offload(projections(model)[2], DEVICE)


def parametrize(model):
    nn.utils.parametrize.register_parametrization(projections(model)[2], "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (tie, "tied"),
        (hook, "hooked"),
        (offload, "offloaded"),
        (parametrize, "Parametrized"),
    ],
)
@pytest.mark.usefixtures("without_cpp")
def test_weights_that_others_rely_on_are_skipped_with_the_reason(change, word):
    model = tiny_model(dtype=torch.float32, num_hidden_layers=2)
    change(model)
    expected = model(tokens()).logits
    fw.prepare(model)
    skipped = [site for name, site in merges(model).items() if "layers.0.self_attn.v_proj" in name]
    assert skipped
    assert all(site.status == "declined" and word in site.reason.message for site in skipped)
    assert together(projections(model)[:2])
    assert relative_error(model(tokens()).logits, expected) < 1e-5
    fw.prepare(model, quantize="fp8")
    assert [
        site.status for site in sites_with(fw.report(model), "fp8") if site.module == skipped[0].module
    ] == ["declined"]


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_midway_leaves_a_working_model(failure, monkeypatch):
    model, cat, calls = tiny_model(), torch.cat, []
    expected = model(tokens()).logits

    def failing_cat(tensors, *args, **kwargs):
        calls.append(tensors[0].shape == (64, 64))
        if calls[-1] and sum(calls) == 2:
            raise failure
        return cat(tensors, *args, **kwargs)

    with monkeypatch.context() as patched:
        patched.setattr(torch, "cat", failing_cat)
        with (
            pytest.raises(failure)
            if failure is KeyboardInterrupt
            else pytest.warns(fw.FusionWarning, match="memory")
        ):
            fw.prepare(model, {"fuse_attention": False})
    assert (together(projections(model, 0)), together(projections(model, 1))) == (True, False)
    assert torch.equal(model(tokens()).logits, expected)
    assert together(projections(fw.prepare(model), 1))


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.parametrize("length", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_a_weight_that_moves_after_compiling_is_followed(length):
    pair = [tiny_model(dtype=torch.float32, num_hidden_layers=1) for _ in range(2)]
    fw.optimize(pair[1], TRITON)(tokens(1, length))
    for model in pair:
        projections(model)[1].weight.data = projections(model)[1].weight.data.flip(0)
    assert relative_error(*(model(tokens(1, length)).logits for model in pair)) < 1e-5


def test_a_model_that_shares_the_configuration_is_not_affected():
    config = tiny_config()
    first, second = (AutoModelForCausalLM.from_config(config).to(DEVICE) for _ in range(2))
    fw.prepare(first, TRITON, "fp8")
    assert first.model.layers[0].self_attn.config._attn_implementation == "fusewright"
    assert second.config._attn_implementation == "sdpa"
    assert not hasattr(second.config, "quantization_config")


def test_level_0_changes_nothing():
    model = fw.prepare(tiny_model(), fw.Config(0, ("triton",)))
    assert not together(projections(model))
    assert (model.config._attn_implementation, fw.report(model).sites) == ("sdpa", [])


def test_bad_arguments():
    with pytest.raises(ValueError, match="did you mean 'fp8'"):
        fw.optimize(tiny_model(), quantize="fp-8")
    with pytest.raises(TypeError, match=r"torch\.compile"):
        fw.optimize(lambda x: x)
    with pytest.raises(ValueError, match="has not been through"):
        fw.report(tiny_model())


def test_a_16_bit_weight_is_freed_as_soon_as_it_is_quantized(monkeypatch):
    model, alive = tiny_model(), []
    weights = [weakref.ref(item) for name, item in model.named_parameters() if "_proj" in name]
    monkeypatch.setattr(
        "fusewright.hf.prepare.describe", lambda _: alive.append(sum(w() is not None for w in weights))
    )
    with without_collecting():
        fw.prepare(model, quantize="fp8")
    assert alive == [0]
