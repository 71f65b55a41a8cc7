import pytest
import torch
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.hf.loading import load_model
from fusewright.ops.row.quant import Quant
from fusewright.tools.bench.model import quantize_with_torchao
from tests.support.checkpoints import write_fp8
from tests.support.environment import DEVICE
from tests.support.graphs import TRITON
from tests.support.marks import slow
from tests.support.models import deep_model, generated_logits, sites_with, tiny_model, tokens
from tests.support.numerics import relative_error

pytestmark = pytest.mark.usefixtures("without_cpp")
FP8_ERROR = 0.12  # of one layer's logits; wrong or missing scales give 0.3 and more


def one_layer(family="llama"):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
    return tiny_model(family, num_hidden_layers=1, **sizes)


def assert_runs_in_fp8(model, family="llama"):
    """Each activation is quantized once, by the kernel that makes it where there is one."""
    inputs = {"input_ids": tokens()}
    expected = generated_logits(one_layer(family), inputs, 2)
    assert (
        0.01 < relative_error(generated_logits(fw.optimize(model, TRITON), inputs, 2), expected) < FP8_ERROR
    )
    report = fw.report(model)
    for graph in ("prefill", "decode"):
        quantizers = ["+".join(site.parts) for site in sites_with(report, "quant", graph)]
        assert quantizers == ["rms_norm+quant", "add+rms_norm+quant", "swiglu+quant", "quant"], report
        linears = [site.status for site in sites_with(report, "linear", graph) if site.parts == ("linear",)]
        assert linears == ["fused"] * 8, report
    report.require("quant", "linear", "merge")
    assert report.notes == []


@pytest.mark.parametrize("family", [slow("llama"), "qwen2"])
def test_quantizing_a_bf16_model(family):
    model = fw.prepare(one_layer(family), quantize="fp8")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert_runs_in_fp8(model, family)


def test_a_quantized_model_saves_as_compressed_tensors_and_loads_again(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = fw.prepare(one_layer(), quantize="fp8")
    expected = model(tokens()).logits
    model.save_pretrained(tmp_path)
    assert torch.equal(fw.prepare(load_model(str(tmp_path), DEVICE))(tokens()).logits, expected)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert relative_error(plain(tokens()).logits, expected) < FP8_ERROR


@pytest.mark.parametrize("kind", [slow("dynamic"), slow("static"), slow("block"), "fine-grained"])
def test_checkpoints_stay_in_fp8(kind, tmp_path):
    if kind != "fine-grained":
        pytest.importorskip("compressed_tensors")
    written = write_fp8(one_layer(), kind, tmp_path)
    model = load_model(str(tmp_path), DEVICE)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    assert_runs_in_fp8(model)
    model.save_pretrained(tmp_path / "again")
    for state in (model.state_dict(), load_model(str(tmp_path / "again"), DEVICE).state_dict()):
        for name, tensor in written.items():
            assert state[name].dtype == tensor.dtype
            assert torch.equal(state[name].cpu().float(), tensor.float())


@pytest.mark.skipif(
    DEVICE.type == "cpu" and torch.__version__ < "2.13",
    reason="torchao's own per-row matmul needs a GPU there",
)
@pytest.mark.slow
def test_a_model_that_torchao_quantized():
    pytest.importorskip("torchao")
    model = one_layer()
    quantize_with_torchao(model)
    assert_runs_in_fp8(model)
    assert type(model.state_dict()["model.layers.0.mlp.up_proj.weight"]).__name__ == "Float8Tensor"


def test_torchao_s_per_tensor_scales_keep_their_quantizer_and_gain_the_matmul():
    torchao = pytest.importorskip("torchao.quantization")
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    layer, x = (
        torch.nn.Linear(256, 64, bias=False).to(DEVICE, torch.bfloat16),
        torch.randn(3, 256).to(DEVICE, torch.bfloat16),
    )
    options = {
        "mm_config": Float8MMConfig(),
        "act_quant_kwargs": QuantizeTensorToFloat8Kwargs(granularity=torchao.PerTensor()),
    }
    layer.weight = torch.nn.Parameter(
        torchao.Float8Tensor.from_hp(layer.weight, granularity=torchao.PerTensor(), **options), False
    )
    expected = layer(x)
    assert relative_error(fw.optimize(layer, TRITON)(x), expected) < 0.04
    assert [(site.parts, site.status) for site in fw.report(layer).sites] == [
        (("quant",), "declined"),
        (("linear",), "fused"),
    ]


def test_a_gpu_without_fp8_quantizes_only_the_weights():
    plain = tiny_model("mixtral", torch.float32)
    model = fw.prepare(
        tiny_model("mixtral", torch.float32), fw.Config(target="a100", fuse_attention=False), "fp8"
    )
    state = model.state_dict()  # which has the experts dequantized
    for key in [key for key in state if key.endswith("weight_scale")]:
        state[key.removesuffix("_scale")] = state[key.removesuffix("_scale")].float() * state.pop(key)
    plain.load_state_dict(state)
    assert model.model.layers[0].mlp.experts.down_proj.itemsize == 1
    assert relative_error(model(tokens()).logits, plain(tokens()).logits) < 1e-5
    assert "a100 has no FP8 GEMM" in str(fw.report(model).notes[0])


@pytest.mark.parametrize(
    ("kind", "target"), [("dynamic", "a100"), ("fine-grained", "a100"), ("weight only", None)]
)
def test_a_checkpoint_runs_weight_only(kind, target, tmp_path):
    plain = tiny_model("llama", torch.float32, hidden_size=128, intermediate_size=256, head_dim=64)
    written = write_fp8(plain, kind, tmp_path)
    for key in [key for key in written if "weight_scale" in key]:
        weight, scale = plain.get_parameter(name := key.partition("_scale")[0]), written[key].float()
        weight.data.copy_(
            written[name].float()
            * scale.kron(torch.ones(*(a // b for a, b in zip(weight.shape, scale.shape, strict=True))))
        )
    model = fw.prepare(load_model(str(tmp_path), DEVICE), fw.Config(target=target))
    assert relative_error(model(tokens()).logits, plain(tokens()).logits) < 1e-5
    assert {site.status for site in sites_with(fw.report(model), "fp8")} == {"fused"}


def test_zero_rows_stay_zero_and_a_broken_weight_is_not_hidden():
    model = one_layer()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[3], mlp.down_proj.weight[0, 0] = 0, float("inf")
    fw.prepare(model, quantize="fp8")
    assert not (mlp.up_proj.weight[3].float() * mlp.up_proj.weight_scale[3]).any()
    assert mlp.down_proj.weight.dtype == torch.bfloat16
    assert model.config.quantization_config["ignore"] == ["model.layers.0.mlp.down_proj", "lm_head"]


@pytest.mark.slow
def test_the_quantizer_is_traced_once_for_layers_that_repeat(monkeypatch):
    def traces(depth):
        calls, reference = [], Quant.reference
        model = fw.optimize(
            deep_model("llama", depth), {"providers": "reference", "compile_cache_mib": 0}, "fp8"
        )
        with monkeypatch.context() as patch, torch._inductor.config.patch(force_disable_caches=True):
            patch.setattr(Quant, "reference", lambda *own: calls.append(type(own[1])) or reference(*own))
            model(tokens())
        return sum(kind is not torch.Tensor for kind in calls)

    assert 0 < traces(9) <= traces(6)
