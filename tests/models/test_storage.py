"""Each usual way to save, load or cast an optimized model gives the right weights, or changes nothing."""

import contextlib
import copy
import json
import re

import accelerate
import huggingface_hub
import pytest
import safetensors.torch as safetensors
import torch
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.hf.loading import load_model
from fusewright.quant.linear import Fp8Linear
from tests.support.checkpoints import write_fp8, write_packed
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.interrupts import count_lines, interrupted_at
from tests.support.marks import slow
from tests.support.models import generated_logits, tiny_model, tokens
from tests.support.numerics import relative_error

pytestmark = pytest.mark.usefixtures("without_cpp")
FP8 = torch.float8_e4m3fn
WIDE = {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "initializer_range": 0.05,
}


def logits(model):
    return model(tokens(), use_cache=False).logits


def prepared(family="qwen2", quantize="fp8", **changes):
    return fw.prepare(tiny_model(family, **changes), FAST_KERNELS, quantize)


def other_weights(family="qwen2", **changes):
    model = tiny_model(family, **changes)
    for weight in model.parameters():
        weight.copy_(weight.flip(0) * 1.5)
    return model


def assert_same(actual, expected):
    assert {key: item.dtype for key, item in actual.items()} == {
        key: item.dtype for key, item in expected.items()
    }
    assert all(torch.equal(actual[key].cpu().float(), item.cpu().float()) for key, item in expected.items())


SAVERS = {
    "accelerate": lambda model, folder: accelerate.Accelerator().save_model(model, folder),
    "safetensors": lambda model, folder: safetensors.save_model(model, folder / "model.safetensors"),
    "huggingface_hub": huggingface_hub.save_torch_model,
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(
    ("family", "quantize"), [("qwen2", None), ("qwen2", "fp8"), ("gpt_oss", None), ("llama4_text", "fp8")]
)
def test_every_saver_writes_every_weight(saver, family, quantize, tmp_path):
    model = fw.optimize(tiny_model(family), FAST_KERNELS, quantize)
    SAVERS[saver](model, tmp_path)
    expected = model.state_dict() if quantize else tiny_model(family).state_dict()
    assert_same(safetensors.load_file(tmp_path / "model.safetensors"), expected)
    loader = fw.prepare(other_weights(family), FAST_KERNELS, quantize)
    safetensors.load_model(loader, tmp_path / "model.safetensors")
    assert_same(loader.state_dict(), expected)


def test_a_state_dict_still_shares_memory_with_the_model_and_saves_no_more(tmp_path):
    model = prepared(quantize=None)
    weight = model.state_dict()["model.layers.0.self_attn.k_proj.weight"]
    weight.zero_()
    assert not model.model.layers[0].self_attn.k_proj.weight.any()
    torch.save(weight, tmp_path / "weight")
    assert torch.load(tmp_path / "weight").untyped_storage().nbytes() == weight.nbytes


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_16_bit_weights_are_quantized_as_they_load(family, options):
    model, source = prepared(family), other_weights(family)
    assert model.load_state_dict(source.state_dict(), **options) == ([], [])
    assert torch.equal(logits(model), logits(fw.prepare(source, FAST_KERNELS, "fp8")))


@pytest.mark.parametrize("kind", ["static", "fine-grained"])
def test_they_are_quantized_in_a_checkpoint_s_own_layout(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = other_weights("llama", **WIDE)
    write_fp8(tiny_model("llama", **WIDE), kind, tmp_path / "old")
    model = fw.prepare(load_model(str(tmp_path / "old"), DEVICE))
    model.load_state_dict(source.state_dict())
    assert (
        relative_error(logits(model), logits(source))
        < 0.2
        < 1
        < relative_error(logits(tiny_model("llama", **WIDE)), logits(source))
    )


def test_siblings_that_shared_an_input_scale_load_their_own(tmp_path):
    pytest.importorskip("compressed_tensors")
    written = write_fp8(tiny_model("llama", **WIDE), "static", tmp_path)
    model = fw.prepare(load_model(str(tmp_path), DEVICE))
    written["model.layers.0.self_attn.k_proj.input_scale"] *= 2
    model.load_state_dict(written, strict=False)
    assert_same({key: model.state_dict()[key] for key in written}, written)


def test_codes_that_were_cast_are_still_codes():
    model, source = prepared(), fw.prepare(other_weights(), FAST_KERNELS, "fp8")
    model.load_state_dict({key: item.float() for key, item in source.state_dict().items()})
    assert_same(model.state_dict(), source.state_dict())


def test_weights_that_were_set_past_load_state_dict_are_neither_run_nor_saved(tmp_path):
    model, source = fw.optimize(tiny_model(), FAST_KERNELS, "fp8"), other_weights("qwen3")
    source.save_pretrained(tmp_path)
    accelerate.load_checkpoint_in_model(model, str(tmp_path), {"": str(DEVICE)})
    for use in (logits, torch.nn.Module.state_dict):
        with pytest.raises(ValueError, match="load them with load_state_dict"):
            use(model)
    model.load_state_dict(source.state_dict())
    assert_same(model.state_dict(), fw.prepare(source, FAST_KERNELS, "fp8").state_dict())


def not_finite(_):
    state = other_weights("llama", **WIDE).state_dict()
    state["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.inf
    return state


@pytest.mark.parametrize(
    ("quantize", "state", "cause"),
    [
        ("fp8", not_finite, "NaN or infinity"),
        (
            "fp8",
            lambda folder: write_fp8(other_weights("llama", **WIDE), "fine-grained", folder),
            "another kind",
        ),
        ("fp8", lambda folder: write_fp8(other_weights("llama", **WIDE), "block", folder), "shape"),
        (
            None,
            lambda folder: write_fp8(other_weights("llama", **WIDE), "dynamic", folder),
            "drop its FP8 scales",
        ),
    ],
)
def test_a_state_that_cannot_be_loaded_changes_nothing(quantize, state, cause, tmp_path):
    model = prepared("llama", quantize, **WIDE)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=f"nothing was loaded.*{cause}"):
        model.load_state_dict(state(tmp_path), strict=False)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "llama4_text"])
def test_a_cast_leaves_the_packed_weights_alone(family):
    model = prepared(family)
    expected, state = logits(model), copy.deepcopy(model.state_dict())
    assert torch.equal(
        logits(model.to(torch.bfloat16).to(DEVICE)), logits(prepared(family).to(torch.bfloat16))
    )
    for cast in (
        torch.nn.Module.float,
        lambda own: own.type(torch.float32),
        lambda own: own.to(torch.float32),
    ):
        assert logits(cast(model)).dtype == torch.float32
        assert (logits(model) - expected).norm(dim=-1).median() < 0.15 * expected.norm(dim=-1).median()
    assert_same(fw.prepare(model.bfloat16(), FAST_KERNELS, "fp8").state_dict(), state)


@pytest.mark.parametrize(
    ("family", "target", "points"),
    [
        ("qwen3_moe", None, 25),
        pytest.param("qwen3_moe", "mi300x", 300, marks=pytest.mark.slow),
        pytest.param("llama4_text", None, 300, marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_anywhere_leaves_a_model_that_runs_and_can_be_finished(family, target, points):
    config = fw.Config(providers=("reference",), target=target, compile_cache_mib=0)  # each run is as long

    def build():
        return tiny_model(family, torch.float32, num_hidden_layers=1)

    plain, finished = logits(build()), build()
    fw.prepare(build(), config, "fp8")  # imports and cached functions run only the first time
    lines = count_lines(lambda: fw.prepare(finished, config, "fp8"))
    assert len(lines) > points
    for line in lines[:: len(lines) // points]:
        model = build()
        with pytest.raises(KeyboardInterrupt), interrupted_at(line):
            fw.prepare(model, config, "fp8")
        assert ((logits(model) - plain).norm(dim=-1) / plain.norm(dim=-1)).median() < 0.15, line
        assert torch.equal(logits(fw.prepare(model, config, "fp8")), logits(finished)), line


def is_ignored(name, description):
    return any(
        re.match(item[3:], name) if item.startswith("re:") else item == name for item in description["ignore"]
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "llama4_text"])
def test_a_saved_model_describes_itself_truly(family, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = prepared(family)
    projections = model.model.layers[1].self_attn
    projections.o_proj = tiny_model(family).model.layers[1].self_attn.o_proj
    model.save_pretrained(tmp_path)
    description = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for key, tensor in safetensors.load_file(tmp_path / "model.safetensors").items():
        if tensor.dim() >= 2 and not re.search("embed_tokens|_scale|bias", key):
            name = (
                key.removesuffix(".weight")
                if tensor.dim() == 2
                else key.rpartition(".")[0] + ".experts.0.up_proj"
            )
            assert is_ignored(name, description) == (tensor.dtype != FP8), key
    again = fw.prepare(load_model(str(tmp_path), DEVICE), FAST_KERNELS)
    errors = (logits(again) - logits(model)).norm(dim=-1) / logits(model).norm(dim=-1)
    assert errors.median() < 0.1


def test_a_checkpoint_of_0_1_0_with_16_bit_experts_opens_whole_and_is_described_anew(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = prepared("qwen3_moe")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    wanted, config["quantization_config"]["ignore"] = config["quantization_config"]["ignore"], ["lm_head"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    fw.prepare(load_model(str(tmp_path), DEVICE)).save_pretrained(tmp_path / "again")
    assert_same(
        *(safetensors.load_file(folder / "model.safetensors") for folder in (tmp_path / "again", tmp_path))
    )
    again = json.loads((tmp_path / "again" / "config.json").read_text())["quantization_config"]
    assert set(again["ignore"]) == set(wanted)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_a_published_checkpoint_whose_experts_were_expanded_is_saved_truly(quantize, tmp_path):
    pytest.importorskip("compressed_tensors")
    write_fp8(tiny_model("qwen3_moe", **WIDE), "dynamic", tmp_path)
    with pytest.warns(fw.FusionWarning, match="dequantized the experts"):
        model = fw.prepare(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), FAST_KERNELS, quantize)
    model.save_pretrained(tmp_path / "again")
    description = json.loads((tmp_path / "again" / "config.json").read_text())["quantization_config"]
    assert is_ignored("model.layers.0.mlp.experts.0.up_proj", description)
    assert_same(fw.prepare(load_model(str(tmp_path / "again"), DEVICE)).state_dict(), model.state_dict())


@pytest.mark.parametrize(("level", "compiles"), [(0, False), (2, False), slow(2, True)])
@pytest.mark.parametrize("preset", ["W4A16", "NVFP4A16"])
def test_4_bit_checkpoints_run(preset, level, compiles, tmp_path, recwarn):
    pytest.importorskip("compressed_tensors")
    write_packed(tiny_model("llama", **WIDE), preset, tmp_path)
    stock, model = (AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE) for _ in range(2))
    assert hasattr(model.model.layers[0].mlp.up_proj, "weight_packed")
    fw.optimize(model, fw.Config(level, FAST_KERNELS.providers), "fp8" if level else None)
    with contextlib.nullcontext() if compiles else model.forward.uncompiled():
        for _ in range(2):  # its library expands the weights at the first call
            assert (
                relative_error(*(generated_logits(own, {"input_ids": tokens()}) for own in (model, stock)))
                < 0.02
            )


@pytest.mark.slow
def test_a_checkpoint_with_a_kv_cache_scheme_stays_in_fp8(tmp_path):
    pytest.importorskip("compressed_tensors")
    write_fp8(tiny_model("llama", **WIDE), "dynamic", tmp_path, kv_cache_scale=0.02)
    model = fw.optimize(load_model(str(tmp_path), DEVICE), FAST_KERNELS)
    results = [generated_logits(own, {"input_ids": tokens()}) for own in (model, tiny_model("llama", **WIDE))]
    assert relative_error(*results) < 0.15
    assert model.model.layers[0].mlp.up_proj.weight.dtype == FP8


def test_a_checkpoint_that_has_run_before_is_packed_again(tmp_path):
    pytest.importorskip("compressed_tensors")
    written = write_fp8(tiny_model("llama", **WIDE), "dynamic", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    logits(model)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert type(fw.prepare(model).model.layers[0].mlp.up_proj) is Fp8Linear
    assert {site.status for site in fw.report(model).sites} == {"fused"}
    assert torch.equal(logits(model), logits(fw.prepare(load_model(str(tmp_path), DEVICE))))
    assert_same({key: model.state_dict()[key] for key in written}, written)
