"""FP8 for gfx942: e4m3fnuz in memory, and e4m3fn in every checkpoint."""

import copy

import pytest
import torch

import fusewright as fw
from fusewright.hf.loading import load_model
from fusewright.quant.fp8 import FNUZ, FP8, recoded
from tests.support.checkpoints import write_fp8
from tests.support.environment import DEVICE
from tests.support.models import sites_with, tiny_model, tokens
from tests.support.numerics import FP8_TYPES, relative_error

pytestmark = [
    pytest.mark.usefixtures("without_cpp"),
    pytest.mark.skipif(FNUZ not in FP8_TYPES, reason="this GPU has no e4m3fnuz"),
]
MI300X, MI355X = (fw.Config(target=name, providers=("triton",)) for name in ("mi300x", "mi355x"))
SIZES = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.05}


def logits(model):
    return model(tokens(), use_cache=False).logits


def fp8_types(model):
    return {tensor.dtype for tensor in (*model.parameters(), *model.buffers()) if tensor.itemsize == 1}


def assert_same_state(actual, expected):
    assert {name: t.dtype for name, t in actual.items()} == {name: t.dtype for name, t in expected.items()}
    for name, tensor in expected.items():
        assert torch.equal(actual[name].cpu().float(), tensor.cpu().float()), name


def test_every_byte_keeps_its_value_under_a_doubled_scale():
    bits = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(16, 16)
    codes = bits.clone().view(FP8)
    converted = recoded(codes, FNUZ)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(converted.float() * 2, codes.float(), **exactly)
    assert converted.view(torch.uint8).flatten()[0x80] == 0
    torch.testing.assert_close(recoded(converted, FP8).float(), codes.float(), **exactly)
    assert torch.equal(codes.view(torch.uint8), bits)


@pytest.mark.parametrize("kind", ["dynamic", "static", "fine-grained"])
def test_a_checkpoint_is_converted_exactly_and_saved_as_it_came(kind, tmp_path):
    if kind != "fine-grained":
        pytest.importorskip("compressed_tensors")
    source = tiny_model("llama", **SIZES)
    source.model.layers[0].mlp.up_proj.weight[0, 0] = -0.0
    written = write_fp8(source, kind, tmp_path)
    model = load_model(str(tmp_path), DEVICE)
    earlier = model.state_dict()
    fw.prepare(fw.prepare(model, MI300X), MI300X)

    name, layer = "model.layers.0.mlp.up_proj.", model.model.layers[0].mlp.up_proj
    assert fp8_types(model) == {FNUZ}
    assert written[name + "weight"].view(torch.uint8)[0, 0] == 0x80
    assert torch.equal(layer.weight.float().cpu() * 2, written[name + "weight"].float())
    for key, scale in layer.named_parameters():
        assert key == "weight" or torch.equal(scale.float().cpu(), 2 * written[name + key].float())
    expected = logits(model)
    assert relative_error(expected, logits(source)) < 0.12

    model.save_pretrained(tmp_path / "again")
    for state in (earlier, model.state_dict(), load_model(str(tmp_path / "again"), DEVICE).state_dict()):
        assert_same_state({key: state[key] for key in written}, written)
    for weight in model.parameters():
        weight.copy_(torch.ones(weight.shape))
    for key, tensor in written.items():
        model.load_state_dict({key: tensor}, strict=False)
    assert torch.equal(logits(model), expected)


def test_a_quantized_model_runs_in_the_gpu_s_type():
    model = fw.optimize(tiny_model("llama", **SIZES), MI300X, "fp8")
    assert fp8_types(model) == {FNUZ}
    assert 0.01 < relative_error(logits(model), logits(tiny_model("llama", **SIZES))) < 0.12
    fw.report(model).require("quant", "linear", "merge")
    assert {site.check for site in sites_with(fw.report(model), "quant")} == {"passed"}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_the_state_is_the_same_for_every_gpu(family):
    sizes = SIZES | {"layer_types": ["full_attention"]} if family == "gpt_oss" else SIZES
    model, other = (fw.prepare(tiny_model(family, **sizes), config, "fp8") for config in (MI300X, MI355X))
    assert (fp8_types(model), fp8_types(other)) == ({FNUZ}, {FP8})
    assert_same_state(model.state_dict(), other.state_dict())
    changed = {name: t if t.itemsize == 1 else t * 2 for name, t in copy.deepcopy(other.state_dict()).items()}
    for loader in (model, other):
        loader.load_state_dict(changed)
    assert_same_state(model.state_dict(), changed)
    assert fp8_types(fw.prepare(model, MI355X)) == {FP8}
    assert torch.equal(logits(model), logits(other))


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "fine-grained"), ("llama4_text", None)])
def test_a_checkpoint_s_experts_are_converted_too(family, kind, tmp_path):
    source = tiny_model(family, **SIZES, moe_intermediate_size=128)
    if kind:
        write_fp8(source, kind, tmp_path)
    else:
        pytest.importorskip("compressed_tensors")
        fw.prepare(source, MI355X, "fp8").save_pretrained(tmp_path)
    model, other = (fw.prepare(load_model(str(tmp_path), DEVICE), config) for config in (MI300X, MI355X))
    assert (fp8_types(model), fp8_types(other)) == ({FNUZ}, {FP8})
    assert_same_state(model.state_dict(), other.state_dict())
    expected = logits(model)
    assert relative_error(expected, logits(other)) < 0.12
    assert torch.equal(logits(fw.prepare(model, MI355X)), logits(other))
    fw.prepare(model, MI300X).load_state_dict(other.state_dict())
    assert fp8_types(model) == {FNUZ}
    assert torch.equal(logits(model), expected)
