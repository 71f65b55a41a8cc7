"""Published formats, each packed and dequantized by its own library."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import fusewright as fw
from fusewright.dtypes import relative_error
from fusewright.errors import ModelError
from fusewright.hf.loading import load_model
from fusewright.quant.packed_linear import PackedLinear
from tests.support.checkpoints import write_compressed, write_fp8, write_mxfp4
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import COMMON, generated_logits, sites_with, tiny_model, tokens

STORED = Path(__file__).parents[1] / "checkpoints"
NAMES = sorted(path.parent.name for path in STORED.glob("*/config.json"))
TRITON = fw.Config(providers=("triton",))
GROUPS = {"group_size": 32}
COMPRESSED = {
    "w4a16": ("W4A16", "pack-quantized", GROUPS),
    "w4a16 with zero points": ("W4A16_ASYM", "pack-quantized", GROUPS),
    "w8a16 by channel": ("W8A16", "pack-quantized", {"strategy": "channel", "group_size": None}),
    "w8a8": ("W8A8", "int-quantized", {}),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", {}),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", {}),
}


def _compressed(folder, kind, family="qwen3"):
    preset, format, changes = COMPRESSED[kind]
    return write_compressed(tiny_model(family), folder, preset, format, **changes)


def _logits(model, ids=None):
    with torch.no_grad():
        return model(tokens() if ids is None else ids.to(DEVICE)).logits


def _size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def _assert_saved_as_it_came(model, folder, copy):
    model.save_pretrained(copy)
    before, after = (load_file(own / "model.safetensors") for own in (folder, copy))
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert after[key].shape == tensor.shape, key
        assert torch.allclose(after[key].double(), tensor.double(), rtol=2e-7, atol=0), key
    assert torch.equal(
        _logits(load_model(str(copy), DEVICE, model.dtype)),
        _logits(load_model(str(folder), DEVICE, model.dtype)),
    )


def _edited(name, folder, settings=None, tensors=None):
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(STORED / name / "model.safetensors") | (tensors or {})
    save_file(
        {key: own for key, own in stored.items() if own is not None},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_its_librarys_logits_and_is_saved_as_it_came(name, tmp_path):
    model, ids = load_model(str(STORED / name), DEVICE, torch.float32), torch.arange(3, 10)[None]
    expected = torch.tensor(json.loads((STORED / name / "logits.json").read_text()), device=DEVICE)
    assert relative_error(_logits(model, ids)[0], expected) < 1e-5
    fw.prepare(model, TRITON)
    assert relative_error(_logits(model, ids)[0], expected) < 1e-5
    assert not [site for site in fw.report(model).sites if site.status == "declined"]
    model.save_pretrained(tmp_path)
    before, after = (load_file(own / "model.safetensors") for own in (STORED / name, tmp_path))
    assert before.keys() == after.keys()
    assert [key for key in before if not torch.equal(before[key].double(), after[key].double())] == []
    assert relative_error(_logits(load_model(str(tmp_path), DEVICE, torch.float32), ids)[0], expected) < 1e-5


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed_tensors_stays_packed_and_equals_its_dequantized_weights(kind, family, tmp_path):
    plain = _compressed(tmp_path, kind, family)
    model = fw.prepare(load_model(str(tmp_path), DEVICE, torch.float32))
    tolerance = 1e-2 if "fp4" in kind else 1e-5  # the library dequantizes FP4 to bf16
    assert relative_error(_logits(model), _logits(plain)) < tolerance
    assert _size(load_model(str(tmp_path), DEVICE).state_dict()) < 1.1 * _size(
        load_file(tmp_path / "model.safetensors")
    )
    _assert_saved_as_it_came(model, tmp_path, tmp_path / "copy")


@pytest.mark.parametrize("kind", ["dynamic", "static", "block", "weight only"])
def test_fp8_experts_stay_in_fp8(kind, tmp_path):
    model = tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=128, head_dim=64)
    write_fp8(model, kind, tmp_path, kv_cache_scale=0.5)
    loaded = fw.prepare(load_model(str(tmp_path), DEVICE))
    assert loaded.model.layers[0].mlp.experts.down_proj.itemsize == 1
    assert not [site for site in fw.report(loaded).sites if site.status == "declined"]
    assert relative_error(_logits(loaded), _logits(model)) < 0.25
    _assert_saved_as_it_came(loaded, tmp_path, tmp_path / "copy")


@pytest.mark.parametrize("inputs", ["int", "float"])
def test_activations_that_stay_in_16_bits_are_reported(inputs, tmp_path):
    write_fp8(tiny_model(), "dynamic", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"]["type"] = inputs
    (tmp_path / "config.json").write_text(json.dumps(config))
    notes = fw.report(fw.prepare(load_model(str(tmp_path), DEVICE), fw.Config(target="h100"))).notes
    assert any("stay in 16 bits" in note.message for note in notes) == (inputs == "int")


def test_gpt_oss_stays_in_mxfp4(tmp_path):
    plain = write_mxfp4(tiny_model("gpt_oss"), tmp_path)
    model = fw.prepare(load_model(str(tmp_path), DEVICE, torch.float32), TRITON)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    assert relative_error(_logits(model), _logits(plain)) < 1e-5
    _assert_saved_as_it_came(model, tmp_path, tmp_path / "copy")


@pytest.mark.parametrize("name", [slow("gptq"), "gptq-desc-act"])
def test_from_pretrained_compiles_packed_layers_with_their_siblings(name):
    model, ids = (
        fw.from_pretrained(STORED / name, TRITON, dtype=torch.float32),
        torch.arange(3, 10)[None].to(DEVICE),
    )
    expected = generated_logits(load_model(str(STORED / name), DEVICE, torch.float32), {"input_ids": ids})
    assert relative_error(generated_logits(model, {"input_ids": ids}), expected) < 1e-4
    report = fw.report(model)
    assert not [note for note in report.notes if note.code == "slow_path"]
    assert not [site for site in report.sites if site.status == "declined" and "linear" in site.parts]
    compiled = [site for site in report.sites if {"linear", "moe"} & set(site.parts)]
    assert {site.provider for site in compiled} == {"triton"}


@pytest.mark.parametrize("kind", ["w4a16 with zero points", "nvfp4"])
def test_a_model_that_transformers_loaded_packed_stays_packed(kind, tmp_path):
    plain = _compressed(tmp_path, kind)
    model = fw.prepare(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to(DEVICE))
    assert relative_error(_logits(model), _logits(plain)) < (1e-2 if kind == "nvfp4" else 1e-5)
    assert sum(isinstance(module, PackedLinear) for module in model.modules()) == 14
    _assert_saved_as_it_came(model, tmp_path, tmp_path / "copy")


def test_experts_that_transformers_dequantized_get_a_warning_with_their_growth(tmp_path):
    write_fp8(tiny_model("qwen3_moe", moe_intermediate_size=1024), "dynamic", tmp_path)
    with pytest.warns(fw.FusionWarning, match=r"dequantized the experts \(1.5 MiB more\)"):
        fw.prepare(AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gpt_oss", "llama4_text"])
def test_int4_is_saved_packed_and_loads_again(family, tmp_path):
    model, plain = (
        fw.prepare(tiny_model(family, torch.float32), quantize="int4"),
        tiny_model(family, torch.float32),
    )
    assert 0.01 < relative_error(_logits(model), _logits(plain)) < 0.6
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert [key for key in stored if key.endswith(("proj", "proj.weight", "w1.weight"))] == []
    assert relative_error(_logits(load_model(str(tmp_path), DEVICE)), _logits(model)) < 1e-5
    if family in ("qwen3", "mixtral"):
        stock = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
        assert relative_error(_logits(stock), _logits(model)) < 1e-5
    with pytest.warns(fw.FusionWarning, match="quantized already"):
        fw.prepare(model, quantize="fp8")
    assert model.config.quantization_config["format"] == "pack-quantized"


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_fp8_experts_are_saved_in_fp8(family, tmp_path):
    model = fw.prepare(tiny_model(family), quantize="fp8")
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert {own.itemsize for key, own in stored.items() if ".experts." in key and key.endswith("weight")} == {
        1
    }
    assert torch.equal(_logits(fw.prepare(load_model(str(tmp_path), DEVICE))), _logits(model))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[1].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(stock, name), model.state_dict()[f"model.layers.1.mlp.experts.{name}"])


def test_casting_leaves_packed_weights_and_a_plain_state_is_refused():
    model = fw.prepare(tiny_model("mixtral"), quantize="int4")
    before = {key: tensor.clone() for key, tensor in model.state_dict().items() if "proj" in key}
    with pytest.raises(RuntimeError, match="nothing was loaded"):
        model.load_state_dict(tiny_model("mixtral").state_dict())
    model.load_state_dict(model.float().state_dict())
    after = model.state_dict()
    assert all(torch.equal(after[key], own) and after[key].dtype == own.dtype for key, own in before.items())


def test_power_of_two_block_scales_may_be_stored_as_exponents(tmp_path):
    stored = write_fp8(
        tiny_model(hidden_size=128, intermediate_size=128, head_dim=64), "fine-grained", tmp_path
    )
    powers = {key: own.log2().ceil().exp2() for key, own in stored.items() if key.endswith("scale_inv")}
    save_file(stored | powers, tmp_path / "model.safetensors", {"format": "pt"})
    expected = _logits(fw.prepare(load_model(str(tmp_path), DEVICE)))
    save_file(
        stored | {key: own.to(torch.float8_e8m0fnu) for key, own in powers.items()},
        tmp_path / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["scale_fmt"] = "ue8m0"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(_logits(fw.prepare(load_model(str(tmp_path), DEVICE))), expected)


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_the_layers_under_an_adapter_are_quantized(quantize, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = (
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
        .to(DEVICE)
        .eval()
    )
    adapted.save_pretrained(tmp_path / "adapter")
    assert relative_error(_logits(load_model(str(tmp_path / "adapter"), DEVICE)), _logits(adapted)) < 0.03
    fw.prepare(adapted, quantize=quantize)
    assert sum(site.status == "fused" for site in sites_with(fw.report(adapted), quantize)) == 14
    expected = _logits(adapted)
    with pytest.raises((RuntimeError, NotImplementedError)):
        adapted.merge_adapter()
    assert torch.equal(_logits(adapted), expected)
    fw.prepare(tiny_model(), quantize=quantize).save_pretrained(tmp_path / "base")
    assert relative_error(_logits(load_model(str(tmp_path / "adapter"), DEVICE)), expected) < 0.1


def test_an_image_text_checkpoint_gets_its_own_class(tmp_path):
    vision = {
        "model_type": "pixtral",
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "mistral3",
        text_config=COMMON | {"model_type": "mistral"},
        vision_config=vision,
        tie_word_embeddings=False,
    )
    plain = write_compressed(
        AutoModelForImageTextToText.from_config(config).to(DEVICE),
        tmp_path,
        "W4A16",
        "pack-quantized",
        **GROUPS,
    )
    model = fw.prepare(load_model(str(tmp_path), DEVICE))
    assert type(model) is type(plain)
    assert relative_error(_logits(model), _logits(plain)) < 1e-5


def test_a_description_in_a_side_file_and_transformers_options_count(tmp_path):
    config = json.loads((_edited("gptq", tmp_path) / "config.json").read_text())
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), "utf-8-sig")
    model = fw.from_pretrained(
        tmp_path, fw.Config(0), attn_implementation="eager", rms_norm_eps=0.5, local_files_only=True
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, PackedLinear)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)


@pytest.mark.parametrize("tp", [slow(1), 2])
def test_explain_plans_packed_layers_without_weights(tp, tmp_path):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
    }
    config = json.loads((STORED / "awq/config.json").read_text()) | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = fw.explain_model(tmp_path, fw.Config(target="h100"), tp=tp)
    assert len(sites_with(report, "int4")) == 5
    assert {site.provider for site in report.sites if {"linear", "moe"} & set(site.parts)} == {"triton"}


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"bits": 3}, {}, "bits=3"),
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format='marlin'"),
        ({"quant_method": "exl2"}, {}, "quant_method 'exl2'"),
        ({"group_size": 64}, {}, r"\.(scales|qzeros) has shape"),
        ({}, {f"{UP}.qzeros": None}, f"{UP}.qzeros is missing"),
        ({}, {f"{UP}.scales": torch.ones(2, 32)}, f"{UP}.scales has shape"),
        ({}, {f"{UP}.g_idx": torch.tensor([1] + [0] * 63)}, f"{UP}.g_idx"),
        ({}, {f"{UP}.g_idx": torch.zeros(64, dtype=torch.int32)}, f"{UP}.g_idx"),
    ],
)
def test_what_cannot_run_is_named(settings, tensors, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        fw.from_pretrained(_edited("gptq", tmp_path, settings, tensors))


def test_a_truncated_file_names_its_tensor(tmp_path):
    file = _edited("gptq", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"model\.safetensors ends in model\.norm\.weight"):
        fw.from_pretrained(tmp_path)


def test_gradients_pass_through_packed_layers_and_experts(tmp_path):
    plain = _compressed(tmp_path, "w4a16", "qwen3_moe")
    gradients = []
    for model in (plain, fw.prepare(load_model(str(tmp_path), DEVICE, torch.float32), TRITON)):
        with torch.enable_grad():
            x = model.get_input_embeddings()(tokens()).detach().requires_grad_()
            gradients += torch.autograd.grad(model(inputs_embeds=x).logits.square().sum(), x)
    assert relative_error(*gradients) < 1e-4


def test_scales_without_a_description_are_refused(tmp_path):
    write_fp8(tiny_model(), "dynamic", tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="weight_scale, but no quantization_config"):
        fw.from_pretrained(tmp_path)


def test_an_adapter_that_does_not_fit_its_base_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path / "adapter"
    )
    for layers in (1, 3):
        tiny_model(num_hidden_layers=layers).save_pretrained(tmp_path / "base")
        with pytest.raises(ModelError, match=r"first at .*layers\.[12]\.self_attn\.q_proj"):
            fw.from_pretrained(tmp_path / "adapter")
    shutil.rmtree(tmp_path / "base")
    shutil.copytree(tmp_path / "adapter", tmp_path / "base")
    with pytest.raises(ModelError, match="is an adapter too"):
        fw.from_pretrained(tmp_path / "adapter")


def test_zero_points_under_a_symmetric_description_are_refused(tmp_path):
    groups = json.loads((STORED / "actorder/config.json").read_text())["quantization_config"]["config_groups"]
    groups["group_0"]["weights"]["symmetric"] = True
    with pytest.raises(ModelError, match="weight_zero_point is not zero"):
        fw.from_pretrained(_edited("actorder", tmp_path, {"config_groups": groups}))
