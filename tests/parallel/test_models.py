"""Models that Transformers has sharded, against the unsharded ones."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import fusewright as fw
from fusewright.compat.tensor_parallel import distributed_config
from fusewright.errors import ModelError
from fusewright.hf.configs import check_shardable
from fusewright.hf.experts.adapters import expert_modules, is_adapted
from fusewright.hf.loading import load_model
from fusewright.models.shards import summing_groups
from fusewright.ops.all_reduce.communicator import communicators
from fusewright.ops.dispatch import without_providers
from fusewright.providers.triton import TritonProvider
from fusewright.reporting.site import Reason
from tests.support.checkpoints import write_compressed, write_fp8, write_mxfp4
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import generated_logits, in_fp32, sites_with, tiny_config, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.ranks import PEER, assert_same_bits_on_all_ranks, disconnect, on_ranks, peer_launches

SHARDABLE = {"num_key_value_heads": 4, "intermediate_size": 128}
# Transformers 5.17 leaves DeepSeek's attention replicated.
LATENT_ATTENTION = {"q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}
PROMPT = {"input_ids": tokens(1, 3)}


class OnlyCollectives(TritonProvider):
    """Interpreting the other kernels on every rank would take minutes."""

    def declines(self, call):
        return super().declines(call) if call.spec.op == "all_reduce" else Reason("unsupported", "too slow")


QUICK = replace(PEER, providers=(OnlyCollectives(), "reference"))


def logits(model):
    return model(**PROMPT, use_cache=False).logits


def sharded(model, folder, plan=None):
    model.save_pretrained(folder)  # which only rank 0 writes
    dist.barrier()
    config = type(model.config).from_pretrained(folder)
    if hasattr(config, "kv_lora_rank"):
        attention = {f"layers.*.self_attn.{name}": style for name, style in LATENT_ATTENTION.items()}
        config.base_model_tp_plan = config.base_model_tp_plan | attention
    plan = plan or distributed_config(config, dist.get_world_size())
    return AutoModelForCausalLM.from_pretrained(folder, config=config, distributed_config=plan).eval()


def collective_sites(report, graph):
    """Some releases also shard the embedding, whose sum meets the first norm with no residual."""
    sites = [site for site in report.sites if site.graph == graph]
    assert [site for site in sites if site.why_unfused("all_reduce")] == [], report
    return [site for site in sites if {"all_reduce", "add"} <= set(site.parts)]


def assert_close_to_unsharded(optimized, whole, run):
    exact = run(in_fp32(whole))
    assert_same_bits_on_all_ranks(optimized)
    assert relative_error(optimized, exact) <= 1.5 * relative_error(run(whole), exact)


@pytest.mark.parametrize(
    ("world", "family"),
    [
        (2, "qwen3_moe"),
        *(slow(2, family) for family in ("llama", "qwen3", "deepseek_v3")),
        *(slow(4, family) for family in ("llama", "qwen3", "qwen3_moe", "deepseek_v3")),
    ],
)
@on_ranks()
def test_two_fused_all_reduces_a_layer(family, world, tmp_path):
    whole = tiny_model(family, num_hidden_layers=1, first_k_dense_replace=0, **SHARDABLE)
    model = fw.optimize(sharded(whole, tmp_path), QUICK)
    with peer_launches() as launches:
        optimized = logits(model)
    report = fw.report(model)
    sites = collective_sites(report, "prefill")
    assert [(site.status, site.provider, site.check) for site in sites] == [("fused", "triton", "passed")] * 2
    assert len(launches) == len(sites_with(report, "all_reduce"))
    assert [site.status for site in sites_with(report, "moe")] == ["fused"] * len(expert_modules(whole))
    assert {site.status for site in sites_with(report, "merge")} == {"fused"}, report
    assert_close_to_unsharded(optimized, whole, logits)


@pytest.mark.parametrize(
    ("family", "config", "layers"),
    [slow("llama", QUICK, 5), slow("qwen3", PEER, 2), slow("deepseek_v3", PEER, 2)],
)
@on_ranks(2)
def test_generate(family, config, layers, tmp_path):
    def run(model):
        return generated_logits(model, PROMPT, 3)

    whole = tiny_model(family, num_hidden_layers=layers, **SHARDABLE)
    model = fw.optimize(sharded(whole, tmp_path), config)
    assert_close_to_unsharded(run(model), whole, run)
    report = fw.report(model)
    assert [(graph.name, len(collective_sites(report, graph.name))) for graph in report.graphs] == [
        ("prefill", 2 * layers),
        ("decode", 2 * layers),
    ]
    assert any("passed its test on all ranks" in note.message for note in report.notes), report
    assert not any("compiles slowly" in note.message for note in report.notes), report


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("deepseek_v3", {}),
        slow("mixtral", {}),
        ("gpt_oss", {}),
        slow("gemma3_text", {}),
        slow("olmo2", {}),
        slow("phi3", {}),
    ],
)
@pytest.mark.parametrize("providers", [(), ("reference",)])
@on_ranks(2)
def test_prepared_shards_compute_and_save_the_whole_model(family, changes, providers, tmp_path):
    """With no provider, Transformers' own experts run on each rank's share of them."""
    whole = tiny_model(family, torch.float32, **SHARDABLE | changes)
    model = sharded(whole, tmp_path / "whole")
    names = list(model.state_dict())
    for _ in range(2):
        fw.prepare(model, fw.Config(providers=providers))
        assert relative_error(model(tokens()).logits, whole(tokens()).logits) < 1e-5
    assert sorted(model.state_dict()) == sorted(names)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again").to(DEVICE).state_dict()
    assert all(torch.equal(again[name], weight) for name, weight in whole.state_dict().items())


@on_ranks(2)
def test_experts_that_are_split_along_their_width(tmp_path):
    whole = tiny_model("qwen3_moe", torch.float32, num_hidden_layers=1, **SHARDABLE)
    split = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
    plan = whole._tp_plan | {f"model.layers.*.mlp.experts{name}": style for name, style in split.items()}
    model = fw.prepare(sharded(whole, tmp_path, DistributedConfig(tp_size=2, tp_plan=plan)), QUICK)
    assert relative_error(logits(model), logits(whole)) < 1e-5
    assert model.model.layers[0].mlp.experts.down_proj.shape == (4, 64, 16)
    assert is_adapted(model.model.layers[0].mlp.experts)


def wide(family="llama"):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
    return tiny_model(family, num_hidden_layers=1, **SHARDABLE | sizes)


@pytest.mark.parametrize("family", [slow("llama"), slow("qwen3_moe")])
@on_ranks(2)
def test_fp8_on_shards_runs_fused_and_saves_the_weights_of_one_device(family, tmp_path):
    whole = wide(family)
    expected, model = logits(whole), fw.optimize(sharded(whole, tmp_path / "bf16"), QUICK, "fp8")
    assert 0.01 < relative_error(logits(model), expected) < 0.12
    report = fw.report(model)
    assert "quant" in collective_sites(report, "prefill")[0].parts
    report.require("linear", "quant", *(["moe"] if family == "qwen3_moe" else []))
    stored = model.state_dict()
    for name, wanted in fw.prepare(whole, QUICK, "fp8").state_dict().items():
        found = stored[name].float()  # gloo cannot gather FP8
        assert torch.equal(
            (found.full_tensor() if isinstance(found, DTensor) else found).cpu(), wanted.cpu().float()
        )


@pytest.mark.parametrize("kind", [slow("fine-grained"), "dynamic", slow("static")])
@on_ranks(2)
def test_fp8_checkpoints_load_as_shards(kind, tmp_path):
    if dist.get_rank() == 0:
        write_fp8(wide(), kind, tmp_path)
    dist.barrier()
    model = fw.prepare(load_model(str(tmp_path), DEVICE, ranks=2), QUICK)
    assert model.model.layers[0].mlp.down_proj.weight.shape == (256, 128)
    assert relative_error(logits(model), logits(wide())) < 0.12
    assert {site.status for site in sites_with(fw.report(model), "fp8")} == {"fused"}


@on_ranks(2)
def test_the_switch_sets_nothing_up_and_gradients_are_refused(tmp_path):
    disconnect()
    whole = tiny_model("llama", torch.float32, num_hidden_layers=1, **SHARDABLE)
    model = fw.optimize(sharded(whole, tmp_path), replace(QUICK, fuse_allreduce_rms=False))
    assert communicators(summing_groups(model)) == []
    with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        assert relative_error(logits(model), logits(whole)) < 1e-5
        with pytest.raises(RuntimeError, match="for inference"):
            model.model.layers[0].mlp(torch.ones(1, 64, device=DEVICE, requires_grad=True))


@on_ranks(2)
def test_the_call_that_misses_a_rank_raises():
    class Block(torch.nn.Module):
        def forward(self, x):
            dist.all_reduce(x := x * 2)
            return torch.nn.functional.rms_norm(x, (64,))

    model = fw.optimize(Block(), replace(QUICK, collective_timeout=0.5))
    with fw.ops.connect(config=QUICK):
        if dist.get_rank() == 0:
            with pytest.raises(fw.CollectiveError, match="did not reach an all-reduce"):
                model(torch.ones(1, 64, device=DEVICE))
        dist.barrier()


def test_heads_that_the_ranks_cannot_share():
    with pytest.raises(ModelError, match="num_key_value_heads is 2, which 4 ranks cannot share"):
        check_shardable(tiny_config("llama"), 4)


@pytest.mark.parametrize("world", [slow(2)])
@on_ranks()
def test_packed_checkpoints_are_sharded_as_they_load(world, tmp_path):
    if dist.get_rank() == 0:
        with mock.patch.object(dist, "is_initialized", lambda: False):
            for family in ("qwen2", "qwen3_moe"):
                model = tiny_model(family, moe_intermediate_size=64, **SHARDABLE)
                write_compressed(model, tmp_path / family, "W4A16_ASYM", "pack-quantized", group_size=32)
            write_compressed(tiny_model(**SHARDABLE), tmp_path / "nvfp4", "NVFP4A16", "nvfp4-pack-quantized")
            write_mxfp4(tiny_model("gpt_oss", **SHARDABLE), tmp_path / "mxfp4")
            write_fp8(tiny_model("qwen3_moe", **SHARDABLE), "static", tmp_path / "fp8")
            ordered = shutil.copytree(
                Path(__file__).parents[1] / "checkpoints/actorder", tmp_path / "ordered"
            )
            config = json.loads((ordered / "config.json").read_text())
            plan = {
                f"layers.*.mlp.{name}_proj": "rowwise" if name == "down" else "colwise"
                for name in ("gate", "up", "down")
            }
            (ordered / "config.json").write_text(json.dumps(config | {"base_model_tp_plan": plan}))
    dist.barrier()
    for folder in sorted(map(str, tmp_path.glob("*/"))):
        ids = tokens(1, 3) % 32
        whole, model = (
            fw.prepare(load_model(folder, DEVICE, torch.float32, ranks), QUICK) for ranks in (1, world)
        )
        sizes = [sum(own.nbytes for own in each.model.layers.parameters()) for each in (model, whole)]
        assert sizes[0] < 0.85 * sizes[1], folder
        expected, kernel_error = whole(ids).logits, 0.0
        if folder.endswith("fp8"):  # tensor cores sum FP8 in few bits, and then the split of K matters
            with without_providers():
                exact = whole(ids).logits
                assert relative_error(model(ids).logits, exact) < 1e-4
            kernel_error = relative_error(expected, exact)
        assert relative_error(model(ids).logits, expected) < max(1e-4, 2 * kernel_error), folder
    with pytest.raises(ModelError, match="packed and sharded"):
        model.save_pretrained(tmp_path / "again")
    quantized = fw.prepare(
        sharded(tiny_model(dtype=torch.float32, **SHARDABLE), tmp_path / "plain"), QUICK, "int4"
    )
    assert (
        0.01 < relative_error(logits(quantized), logits(tiny_model(dtype=torch.float32, **SHARDABLE))) < 0.5
    )
