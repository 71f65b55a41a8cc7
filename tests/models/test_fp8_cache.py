"""`kv_cache_dtype="fp8"`"""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.errors import ConfigError, ModelError
from fusewright.ops.attn.spec import AttentionSpec, RopeAttentionSpec
from fusewright.ops.rotary.spec import RopeCacheSpec
from tests.support.checkpoints import write_fp8
from tests.support.marks import slow
from tests.support.models import deep_model, generated_logits, left_padded, sites_with, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.providers import Custom, changing
from tests.support.reports import notes

FP8 = {"kv_cache_dtype": "fp8"}


def cache_sites(model):
    sites = [site for site in fw.report(model).sites if (site.module or "").startswith("kv_cache")]
    return [site.reason and site.reason.message for site in sites]


def eagerly(model, inputs, **options):
    with model.forward.uncompiled():
        return generated_logits(model, inputs, **options)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [(tiny_model, left_padded()), slow(partial(deep_model, depth=7), {"input_ids": tokens()})],
)
def test_quantizing_and_dequantizing_are_fused(make, inputs, without_cpp, graphs):
    model = fw.optimize(make("qwen3"), FP8 | {"providers": "triton"})
    actual, report = generated_logits(model, inputs), fw.report(model)
    assert relative_error(actual, eagerly(model, inputs)) < 0.04
    assert 0.02 < relative_error(actual, generated_logits(make("qwen3"), inputs)) < 0.12
    for graph in ("prefill", "decode"):
        sites = [site for part in ("cache_write", "attention") for site in sites_with(report, part, graph)]
        assert {(site.status, site.dropped_parts, site.rejected_providers) for site in sites} == {
            ("fused", (), ())
        }
    assert {site.parts for site in sites_with(report, "attention", "decode")} == {("rope", "attention")}
    assert (sites_with(report, "quant"), report.notes) == ([], [])


def test_it_takes_half_the_memory_as_it_grows():
    models = [fw.optimize(tiny_model(num_hidden_layers=1), config) for config in ({}, FP8)]
    results = [eagerly(model, {"input_ids": tokens(1, 250)}, steps=530) for model in models]
    assert relative_error(results[1][:, -5:], results[0][:, -5:]) < 0.12
    assert models[0].generate.cache_bytes() == 2 * models[1].generate.cache_bytes()


@pytest.mark.parametrize("gain", [1e-2, 1e3])
def test_scales_follow_the_size_of_the_values(gain):
    model = tiny_model("llama", torch.float32, num_hidden_layers=1)
    model.model.layers[0].self_attn.v_proj.weight *= gain
    model.model.layers[0].self_attn.o_proj.weight /= gain
    expected = generated_logits(model, left_padded())
    assert relative_error(eagerly(fw.optimize(model, FP8), left_padded()), expected) < 0.06


@pytest.mark.parametrize("scale", [0.3, 0.0])
def test_a_checkpoint_s_scales_are_used(scale, tmp_path):
    write_fp8(tiny_model("llama"), "dynamic", tmp_path, kv_cache_scale=0.3)
    model, cache = fw.from_pretrained(tmp_path, FP8, dtype=torch.float32), DynamicCache()
    stored = model.model.layers[1].self_attn.v_scale.mul_(bool(scale))
    if not scale:
        with pytest.raises(ModelError, match=r"v_scale of model\.layers\.1"):
            model.generate(tokens(), max_new_tokens=1)
        return
    eagerly(model, {"input_ids": tokens(), CACHE_ARGUMENT: cache})
    codes = cache.layers[1].values / stored.float()
    torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())


def test_conversations_and_drafts_give_what_one_plain_call_does():
    model, ids = fw.optimize(tiny_model(dtype=torch.float32), FP8), tokens(1, 5).repeat(1, 3)
    with model.forward.uncompiled():
        whole = model.generate(ids, max_new_tokens=12)
        first = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        rest = model.generate(first.sequences, max_new_tokens=8, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
        drafted = model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3)
    assert whole.tolist() == rest.tolist() == drafted.tolist()
    assert model.generate.drafts.drafted
    assert not notes(model)


@pytest.mark.parametrize(
    ("family", "config", "reasons"),
    [
        ("gemma3_text", {"providers": "reference"}, ["ring", None]),
        ("deepseek_v3", {}, ["MLA", "MLA"]),
        slow("gemma4_text", {"providers": "reference"}, ["ring", "later layers"]),
        slow("qwen3_next", {}, [None]),
        ("llama", {"target": "a100"}, ["a100 has no FP8"] * 2),
    ],
)
def test_layers_that_keep_their_dtype_say_why(family, config, reasons):
    model = tiny_model(family, torch.float32, kv_lora_rank=32)
    expected = generated_logits(model, left_padded())
    fw.optimize(model, FP8 | config)
    assert relative_error(eagerly(model, left_padded()), expected) < (0.15 if None in reasons else 1e-4)
    assert all(found is own or own in found for own, found in zip(reasons, cache_sites(model), strict=True))


@pytest.mark.parametrize(
    ("kind", "place"), [(AttentionSpec, 5), slow(RopeCacheSpec, 9), slow(RopeAttentionSpec, 11)]
)
def test_a_kernel_that_ignores_a_scale_is_caught(kind, place, without_cpp):
    mutant = Custom(
        "mutant", changing(place, lambda scale: None if scale is None else torch.ones_like(scale)), kind=kind
    )
    model = fw.optimize(tiny_model(num_hidden_layers=1), FP8 | {"providers": (mutant, "reference")})
    with pytest.warns(fw.FusionWarning, match="'mutant'"):
        model.generate(tokens(), max_new_tokens=1 + (kind is RopeAttentionSpec))


def test_a_reader_that_is_not_our_attention_is_reported(without_cpp):
    config = FP8 | {"providers": "reference", "fuse_attention": False}
    model = fw.optimize(tiny_model(num_hidden_layers=1), config)
    model.generate(tokens(), max_new_tokens=1)
    declined = [site.reason.message for site in sites_with(fw.report(model), "quant") if site.reason]
    assert sum("dequantizes a whole FP8 cache" in message for message in declined) == 2


@pytest.mark.slow
def test_explain_plans_for_it(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    report = fw.explain_model(str(tmp_path), config=FP8 | {"target": "mi300x"})
    assert [site.status for site in sites_with(report, "fp8")] == ["fused"] * 2
    assert {site.status for site in sites_with(report, "cache_write")} == {"fused"}


def test_another_dtype_is_refused():
    with pytest.raises(ConfigError, match="kv_cache_dtype"):
        fw.Config(kv_cache_dtype="int8")
