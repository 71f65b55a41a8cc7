"""Hybrids, shared and sliding caches and MLA, against stock Transformers in fp32."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.models.probe import generate_options
from fusewright.models.record import record_of
from fusewright.ops.attn.spec import LatentAttentionSpec
from fusewright.ops.dispatch import without_providers
from fusewright.ops.scan.spec import ScanSpec
from fusewright.runtime import cache_layers, conversation, runner
from fusewright.runtime.cache import RunnerCache, cache_layout
from fusewright.runtime.shapes import MAX_DRAFT_STEP
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS, TRITON
from tests.support.marks import slow
from tests.support.models import generated_logits, left_padded, sites_with, tiny_config, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes

pytestmark = pytest.mark.usefixtures("without_cpp")
FAMILIES = [
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid",
    "lfm2",
    "gemma4_text",
    "deepseek_v3",
]


def pair(family, config=FAST_KERNELS, **changes):
    stock, model = (tiny_model(family, torch.float32, **changes) for _ in range(2))
    return stock, fw.optimize(model, config)


def assert_same_logits(model, stock, inputs, steps, **options):
    actual, expected = (generated_logits(own, inputs, steps, **options) for own in (model, stock))
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-4


def fused(model, graph):
    return {
        "+".join(site.parts)
        for site in fw.report(model).sites
        if (site.graph, site.status) == (graph, "fused")
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_300_compiled_steps_give_stocks_logits(family, graphs):
    stock, model = pair(family)
    for inputs in ({"input_ids": tokens(1, 11)}, left_padded(3, 70)):
        assert_same_logits(model, stock, inputs, 300)
    assert fw.report(model).notes == []
    assert graphs["replays"] > 590
    assert not [s for s in fw.report(model).sites if s.status == "declined" and s.graph != "prepare"]


@pytest.mark.parametrize("family", [*FAMILIES[3:], "qwen3_5_text", *map(slow, FAMILIES[1:3])])
def test_padded_and_chunked_prompts_leave_stocks_state(family, graphs, monkeypatch):
    stock, model = pair(family)
    monkeypatch.setattr(runner, "chunk_size", lambda *_: 16)
    assert fw.report(model).notes == []
    with model.forward.uncompiled(), without_providers():
        for inputs in ({"input_ids": tokens(1, 1)}, {"input_ids": tokens(1, 5)}, left_padded(3, 43)):
            assert_same_logits(model, stock, inputs, 12)


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("qwen3_5_text", {"conv", "scan+gated_norm", "rms_norm+rope+cache_write", "rope+attention"}),
        slow("nemotron_h", {"conv", "scan", "gated_norm", "moe"}),
        slow("gemma4_text", {"rms_norm+rope", "rms_norm+rope+cache_write", "rope+attention"}),
        slow("deepseek_v3", {"rope", "attention"}),
        slow("glm", {"rope+cache_write", "rope+attention"}),
    ],
)
def test_the_kernels_in_replayed_steps(family, parts, graphs):
    stock, model = pair(family, TRITON)
    for length in (5, 6, 7):  # the last is a replay
        assert_same_logits(model, stock, {"input_ids": tokens(1, length)}, 3)
    assert fused(model, "decode") >= parts
    assert (graphs["alive"], len(fw.report(model).graphs), notes(model)) == (2, 2, "")


@pytest.mark.parametrize("family", [slow("qwen3_5_text"), slow("gemma4_text")])
def test_a_step_that_is_replayed_before_its_guards_fail_is_taken_back(family, graphs):
    stock, model = pair(family)
    for _ in range(3):
        generated_logits(model, {"input_ids": tokens(1, 13)})
    for own in (stock, model):
        norm = own.model.norm
        vars(norm).update({name: 0.5 for name in ("eps", "variance_epsilon") if name in vars(norm)})
    assert_same_logits(model, stock, {"input_ids": tokens(1, 13)}, 4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", slow("nemotron_h"), slow("deepseek_v3")])
def test_stock_continues_from_the_cache_that_generate_returns(family):
    stock, model = pair(family)
    options = {"input_ids": tokens(1, 11), "return_dict_in_generate": True, **generate_options(9)}
    with model.forward.uncompiled(), without_providers():
        caches = [own.generate(**options)[CACHE_ARGUMENT] for own in (model, stock)]
    assert type(caches[0]) is DynamicCache
    assert relative_error(*(stock(tokens(1, 3), **{CACHE_ARGUMENT: cache}).logits for cache in caches)) < 1e-4


@pytest.mark.parametrize(
    ("family", "per_token", "fixed"),
    [
        ("gpt_oss", 2 * 2 * 16, (4 + MAX_DRAFT_STEP) * 2 * 2 * 16),
        ("gemma4_text", 2 * 2 * 32, (8 + MAX_DRAFT_STEP) * 2 * 2 * 16),
        ("deepseek_v3", 2 * 32, 0),
    ],
)
def test_the_cache_holds_what_the_architecture_needs(family, per_token, fixed):
    cache = RunnerCache(cache_layout(tiny_model(family), rings=True), DEVICE)
    cache.allocate(1, 2)
    cache.grow(1000)
    assert sum(tensor.numel() for tensor in cache.state) == 1000 * per_token + fixed


def test_a_cache_is_exported_whole_when_transformers_adds_its_layers_lazily():
    cache = RunnerCache(cache_layout(tiny_model("qwen3")), DEVICE)
    cache.allocate(1, 8)
    assert [layer.keys.shape[2] for layer in conversation.export(cache, None, 5).layers] == [5, 5]


def test_a_wrong_scan_is_not_used(monkeypatch):
    right = ScanSpec.reference
    monkeypatch.setattr(ScanSpec, "reference", lambda *call: [right(*call)[0], call[-1].clone()])
    with pytest.warns(fw.FusionWarning, match="recurrent layers keep their own code"):
        stock, model = pair("qwen3_5_text")
    assert "prefill runs uncompiled" in notes(model)
    with model.forward.uncompiled(), without_providers():
        assert_same_logits(model, stock, left_padded(2, 5), 3)


def test_a_wrong_ring_is_not_used(monkeypatch):
    right = cache_layers._in_slots
    monkeypatch.setattr(cache_layers, "_in_slots", lambda newest, size: right(newest, size).flip(0))
    stock, model = pair("gemma3_text")
    assert list(record_of(model).verdicts) == ["windows"]
    with model.forward.uncompiled(), without_providers():
        assert_same_logits(model, stock, left_padded(2, 9), 6)


def test_wrongly_absorbed_projections_are_not_used(monkeypatch):
    right = LatentAttentionSpec.reference
    monkeypatch.setattr(
        LatentAttentionSpec, "reference", lambda spec, q, rope, *rest: right(spec, q, -rope, *rest)
    )
    stock, model = pair("deepseek_v3")
    assert {site.reason.code for site in sites_with(fw.report(model), "absorb")} == {"check_failed"}
    with model.forward.uncompiled(), without_providers():
        assert_same_logits(model, stock, left_padded(2, 5), 3)


def test_mla_decodes_without_expanding_its_cache_unless_a_hook_watches(monkeypatch):
    stock, model = pair("deepseek_v3")
    kind, calls = type(model.model.layers[0].self_attn), []
    monkeypatch.setattr(kind, "expand_kv", lambda *call, own=kind.expand_kv: calls.append(1) or own(*call))
    with model.forward.uncompiled(), without_providers():
        generated_logits(model, left_padded(), 1)
        calls.clear()
        generated_logits(model, left_padded(), 4)
        assert len(calls) == 2
        seen = []
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: seen.append(1))
        assert_same_logits(model, stock, left_padded(), 4)
        assert len(seen) == 4


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
@pytest.mark.parametrize(
    "family", ["deepseek_v3", *map(slow, ("qwen3_5_moe_text", "nemotron_h", "gemma4_text"))]
)
def test_quantized_models_stay_on_the_fast_path_and_are_saved_whole(family, quantize, tmp_path):
    sizes = ("hidden_size", "moe_intermediate_size", "kv_lora_rank")
    changes = {name: 128 for name in sizes if hasattr(tiny_config(family), name)}
    model = fw.optimize(tiny_model(family, torch.float32, **changes), FAST_KERNELS, quantize)
    before = {name: own.dtype for name, own in model.state_dict().items()}
    fw.optimize(model, FAST_KERNELS, quantize)
    assert before == {name: own.dtype for name, own in model.state_dict().items()}
    assert not record_of(model).verdicts
    assert all(site.status == "fused" for site in sites_with(fw.report(model), "absorb"))
    assert all(
        own.itemsize == 1 for name, own in model.named_parameters() if name.endswith("experts.down_proj")
    )
    model.save_pretrained(tmp_path)
    loaded = fw.from_pretrained(tmp_path, FAST_KERNELS, dtype=torch.float32, device_map=DEVICE)
    with model.forward.uncompiled(), loaded.forward.uncompiled(), without_providers():
        assert_same_logits(loaded, model, left_padded(), 3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_copies_and_training_keep_working(family):
    stock, model = pair(family)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with clone.forward.uncompiled(), without_providers():
            assert_same_logits(clone, stock, left_padded(), 2)
    with torch.enable_grad(), model.forward.uncompiled():
        gradients = [
            torch.autograd.grad(own(tokens()).logits.square().sum(), own.model.embed_tokens.weight)[0]
            for own in (model, stock)
        ]
    assert relative_error(*gradients) < 1e-4


@pytest.mark.slow
def test_rope_that_stays_unfused_has_a_site_and_a_reason():
    report = fw.explain_model(tiny_config("llama4_text", num_hidden_layers=1), {"target": "h100"})
    assert {(site.status, site.reason.code) for site in sites_with(report, "rope")} == {
        ("declined", "unrecognized")
    }
