"""Checkpoints as vLLM's own loader reads them, against Fusewright's loader."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import fusewright as fw
from fusewright.errors import ConfigError
from fusewright.hf.loading import load_model
from fusewright.quant import stored
from fusewright.quant.quantize import quantize_by_group
from fusewright.quant.schemes import Scheme
from tests.support.checkpoints import write_compressed, write_fp8, write_mxfp4
from tests.support.graphs import assert_matches_eager
from tests.support.models import tiny_model
from tests.support.ranks import rows
from tests.vllm_plugin.support.blocks import Block, experts, run_both_ways
from tests.vllm_plugin.support.engine import engine, randomized
from tests.vllm_plugin.support.gpu_kernels import choosing_as_on_a_gpu

# isort: split
from vllm.model_executor import utils
from vllm.model_executor.kernels.linear import MarlinLinearKernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod
from vllm.model_executor.model_loader import get_model

from fusewright.integrations.vllm.engine import pass_of

STORED = Path(__file__).parents[1] / "checkpoints"
KERNELS = {"providers": "triton", "kernels": "packed_linear,fp8_linear,moe"}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 128, "head_dim": 64}
GROUPS = {"group_size": 32}
COMPRESSED = {
    "w4a16": ("W4A16", "pack-quantized", GROUPS),
    "w4a16 with zero points": ("W4A16_ASYM", "pack-quantized", GROUPS),
    "w8a16": ("W8A16", "pack-quantized", {"strategy": "channel", "group_size": None}),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized", {}),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized", {}),
}


@pytest.fixture(autouse=True)
def _gpu_kernels(monkeypatch):
    choosing_as_on_a_gpu(monkeypatch)


def configured(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def write_integers(model, layout, folder):
    """The stored GPTQ and AWQ checkpoints are too narrow for Marlin's methods for experts."""
    model.save_pretrained(folder)
    tensors, scheme = load_file(folder / "model.safetensors"), Scheme(layout, "int4", 32, zero_points=True)
    for key in [key for key in tensors if re.search(r"(_proj|\.w\d)\.weight$", key)]:
        own = quantize_by_group(tensors.pop(key), scheme.group)
        if layout == "awq":
            own["zero_point"] = torch.randint(6, 11, own["scale"].shape, dtype=torch.uint8)
        for role, tensor in stored.write(own, scheme).items():
            tensors[key.removesuffix(".weight") + stored.LAYOUTS[layout].suffixes[role]] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    options = {"zero_point": True} if layout == "awq" else {"sym": True, "desc_act": False}
    common = {"quant_method": layout, "bits": 4, "group_size": 32, "modules_to_not_convert": ["gate"]}
    configured(folder, quantization_config=common | options)


def checkpoint(name, family, folder):
    if name in COMPRESSED:
        write_compressed(tiny_model(family, **WIDE), folder, *COMPRESSED[name][:2], **COMPRESSED[name][2])
        tensors = load_file(folder / "model.safetensors")  # vLLM rounds group scales to the model's dtype
        narrow = {
            key: own.bfloat16()
            for key, own in tensors.items()
            if own.dtype == torch.float32 and "global" not in key
        }
        save_file(tensors | narrow, folder / "model.safetensors", {"format": "pt"})
    elif name == "gpt-oss":
        write_mxfp4(tiny_model("gpt_oss", head_dim=64), folder)
    elif name.startswith("wide"):
        write_integers(tiny_model(family, **WIDE), name.removeprefix("wide "), folder)
    elif name == "fp8 modelopt":
        write_fp8(tiny_model(family, **WIDE_EXPERTS), "static", folder)
        configured(
            folder,
            quantization_config={
                "quant_method": "modelopt",
                "quant_algo": "FP8",
                "ignore": ["lm_head", "*.gate"],
            },
        )
    elif name.startswith("fp8"):
        write_fp8(tiny_model(family, **WIDE_EXPERTS), name.removeprefix("fp8 "), folder)
    else:
        shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
        configured(folder, architectures=["Qwen2ForCausalLM" if name == "gptq" else "MixtralForCausalLM"])
    return folder


def both(vllm, folder):
    """The first layer from each loader."""
    config = {"providers": "reference", "target": pass_of(vllm.config).config.target}
    ours = fw.prepare(load_model(str(folder), dtype=torch.bfloat16), config)
    theirs = get_model(vllm_config=vllm.config)
    return ours.model.layers[0], theirs.model.layers[0]


def checked(vllm, part):
    sites = [site for site in vllm.report.sites if site.parts == (part,)]
    return {(site.status, site.provider, site.check) for site in sites}


@pytest.mark.parametrize("name", [*COMPRESSED, "gptq", "awq", "modelopt"])
def test_packed_layers(name, tmp_path):
    folder = checkpoint(name, "qwen2", tmp_path)
    with engine(KERNELS, checkpoint=folder, level=0) as vllm:
        ours, theirs = (layer.self_attn for layer in both(vllm, folder))
        x, heads = rows(5, ours.q_proj.in_features), rows(5, ours.o_proj.in_features)
        theirs.qkv_proj.return_bias = theirs.o_proj.return_bias = False
        expected = torch.cat([ours.q_proj(x), ours.k_proj(x), ours.v_proj(x)], 1)
        if name not in ("nvfp4", "modelopt"):  # vLLM gives the three one global scale, and here they differ
            assert_matches_eager(vllm.run(theirs.qkv_proj, x), expected)
        assert_matches_eager(vllm.run(theirs.o_proj, heads), ours.o_proj(heads))
        assert checked(vllm, "linear") == {("fused", "triton", "passed")}


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "mixtral") for name in COMPRESSED if name != "mxfp4"),
        *(
            (f"fp8 {name}", "qwen3_moe")
            for name in ("dynamic", "static", "block", "fine-grained", "modelopt")
        ),
        *((f"wide {name}", "mixtral") for name in ("gptq", "awq")),
        *((name, None) for name in ("awq", "modelopt", "gpt-oss")),
    ],
)
def test_experts(name, family, tmp_path):
    assert_same_experts(checkpoint(name, family, tmp_path), KERNELS)


@pytest.mark.parametrize("target", ["a100", "mi300x"])
def test_fp8_experts_where_the_gpu_lacks_their_type(target, tmp_path):
    assert_same_experts(
        checkpoint("fp8 static", "qwen3_moe", tmp_path), KERNELS | {"target": target, "kernels": "moe"}
    )


def assert_same_experts(folder, switch):
    with engine(switch, checkpoint=folder, level=0) as vllm:
        ours, theirs = both(vllm, folder)
        (layer,) = (own for own in theirs.modules() if isinstance(own, RoutedExperts))
        x, width = rows(5, ours.input_layernorm.weight.numel()), layer.moe_config.hidden_dim
        shares, ids = rows(5, layer.global_num_experts, seed=1).float().softmax(1).topk(layer.top_k)
        padded = torch.nn.functional.pad(x, (0, width - x.shape[1]))
        out = layer.forward_modular(padded, shares, ids.int())
        assert_matches_eager(out[:, : x.shape[1]].contiguous(), ours.mlp.experts(x, ids, shares))
        assert checked(vllm, "moe") == {("fused", "triton", "passed")}


def test_checkpoints_in_a_compiled_graph(tmp_path):
    def forward(self, x, residual):
        return self.experts(self.projection(x)[0], residual[:, :4].contiguous())

    folder = checkpoint("w4a16 with zero points", "mixtral", tmp_path)
    with engine(KERNELS, checkpoint=folder) as vllm:
        options = {"quant_config": vllm.config.quant_config}
        layers = {
            "projection": ReplicatedLinear(128, 128, prefix="projection", **options),
            "experts": experts(128, 128, **options),
        }
        assert run_both_ways(vllm, Block(forward, **layers), 128).float().std() > 0
        assert vllm.witness.count("fusewright.packed_linear_triton") == 1
        assert checked(vllm, "moe") == {("fused", "triton", "passed")}


@pytest.mark.parametrize(("name", "family"), [("w4a16", "qwen2"), ("gpt-oss", None)])
def test_weights_that_are_declined_reach_vllm_s_own_repacking_unchanged(name, family, tmp_path):
    def loaded(switch):
        seen = []

        def repack(_, layer):
            seen.extend(own.clone() for own in layer.parameters())

        with (
            mock.patch.object(MarlinLinearKernel, "process_weights_after_loading", repack),
            mock.patch.object(GptOssMxfp4MoEMethod, "process_weights_after_loading", repack),
            engine(switch, checkpoint=folder, level=0) as vllm,
        ):
            get_model(vllm_config=vllm.config)
            return seen, {site.status for site in vllm.report.sites}

    folder = checkpoint(name, family, tmp_path)
    stock, _ = loaded({"providers": "triton"})
    kept, statuses = loaded(KERNELS | {"fuse_linear": False, "fuse_moe": False})
    assert stock and statuses == {"declined"}
    torch.testing.assert_close(kept, stock, rtol=0, atol=0)


def test_weights_that_another_process_has_repacked_are_refused(monkeypatch):
    monkeypatch.setattr(utils, "is_weights_pre_processed", lambda: True)
    with engine(KERNELS, level=0), pytest.raises(ConfigError, match="another process"):
        randomized(experts(64))
