"""A swap that would change a model's results is undone, and the report says which and why."""

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    BertModel,
)
from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

import fusewright as fw
from fusewright.models.record import record_of
from fusewright.quant.linear import Fp8Linear
from fusewright.runtime import attention
from fusewright.runtime.cache import RunnerCache
from tests.support.architectures import tiny_architecture
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import (
    deep_model,
    generated_logits,
    left_padded,
    sites_with,
    tiny_config,
    tiny_model,
    tokens,
)
from tests.support.numerics import relative_error
from tests.support.reports import notes

pytestmark = pytest.mark.usefixtures("without_cpp")


def architecture(name):
    return tiny_architecture(name, lambda model: model(tokens()))[0]()


def agrees(model, stock, inputs, steps=3, limit=1e-5):
    with model.forward.uncompiled():
        return relative_error(*(generated_logits(own, inputs, steps) for own in (model, stock))) < limit


def test_a_model_that_extends_its_mask_keeps_its_attention():
    stock = architecture("deepseek_v4")
    with pytest.warns(fw.FusionWarning, match="attention stays with eager"):
        model = fw.optimize(architecture("deepseek_v4"), FAST_KERNELS)
    with model.forward.uncompiled():
        assert relative_error(model(tokens(1, 8)).logits, stock(tokens(1, 8)).logits) < 1e-5
    assert agrees(model, stock, {"input_ids": tokens(1, 8)})
    assert fw.report(model).notes[0].code == "check_failed"


def test_a_model_that_reads_the_cache_s_length_keeps_its_cache():
    def build():
        torch.manual_seed(0)
        sizes = {
            "vocab_size": 96,
            "hidden_size": 64,
            "num_layers": 2,
            "num_heads": 4,
            "initializer_range": 0.1,
        }
        config = AutoConfig.for_model(
            "gpt_neo", attention_types=[[["global", "local"], 1]], eos_token_id=None, **sizes
        )
        return AutoModelForCausalLM.from_config(config).to(DEVICE).eval()

    with pytest.warns(fw.FusionWarning, match="Transformers' loop and cache"):
        model = fw.optimize(build(), FAST_KERNELS)
    assert model.config.window_size == 256
    for steps in (250, 20):
        assert agrees(model, build(), {"input_ids": tokens(1, 12)}, steps)


def test_a_window_that_only_the_cache_applies_is_kept():
    stock, model = (tiny_model("llama", torch.float32, sliding_window=300) for _ in range(2))
    with pytest.warns(fw.FusionWarning, match="Transformers' loop and cache"):
        fw.optimize(model, FAST_KERNELS)
    assert agrees(model, stock, {"input_ids": tokens(1, 298)}, 8)


@pytest.mark.slow
def test_a_mask_that_is_computed_from_the_cache_keeps_the_cache_write_apart():
    def build():
        return tiny_model("doge", torch.float32, num_hidden_layers=1)

    model = fw.optimize(build(), FAST_KERNELS)
    assert relative_error(*(generated_logits(own, left_padded()) for own in (model, build()))) < 1e-5
    (site,) = sites_with(fw.report(model), "attention", "decode")
    assert (site.status, site.parts) == ("fused", ("attention",))


def test_a_cache_class_of_the_model_s_own():
    model = fw.optimize(architecture("minimax"), FAST_KERNELS)
    assert agrees(model, architecture("minimax"), {"input_ids": tokens(1, 5)})
    assert "its cache is a MiniMaxCache" in notes(model)


@pytest.mark.parametrize("config", [None, FAST_KERNELS], ids=["default", "swapped"])
def test_a_prompt_of_one_token_uncompiled(config):
    stock, model = tiny_model("llama", torch.float32), fw.optimize(tiny_model("llama", torch.float32), config)
    assert agrees(model, stock, {}, 8)
    assert notes(model) == ""


def wrong_scale(monkeypatch):
    right = fw.ops.attention
    monkeypatch.setattr(
        fw.ops, "attention", lambda *args, scale, **rest: right(*args, scale=scale * 1.2, **rest)
    )


def lost_padding(monkeypatch):
    right = attention.sdpa_mask
    monkeypatch.setattr(attention, "sdpa_mask", lambda **options: right(**options | {"attention_mask": None}))


def raising(monkeypatch):
    monkeypatch.setattr(fw.ops, "attention", lambda *args, **options: 1 / 0)


def lost_lone_mask(monkeypatch):
    monkeypatch.setattr(RunnerCache, "is_compileable", False)


def lost_on_growing(monkeypatch):
    right = RunnerCache.grow

    def grow(cache, capacity):
        cache.layers[1].values.zero_()
        right(cache, capacity)

    monkeypatch.setattr(RunnerCache, "grow", grow)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "undone"),
    [
        (wrong_scale, "attention stays with sdpa"),
        (lost_padding, "attention stays with sdpa.* on a padded batch"),
        (raising, "attention stays with sdpa.*division by zero"),
        (lost_lone_mask, "Transformers' loop.* on a prompt of one token"),
        (lost_on_growing, "Transformers' loop.*layers.1.self_attn.o_proj"),
    ],
)
def test_the_check_catches_a_planted_fault(fault, undone, dtype, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(fw.FusionWarning, match=undone):
        model = fw.optimize(tiny_model("qwen3_moe", dtype), FAST_KERNELS)
    assert [note.code for note in fw.report(model).notes] == ["check_failed"]
    if dtype == torch.float32:
        assert agrees(model, tiny_model("qwen3_moe", dtype), left_padded())


def test_a_model_whose_tokens_see_later_ones_is_neither_padded_nor_split(graphs):
    def build():
        return tiny_model("llama", torch.float32, is_causal=False)

    model = fw.optimize(build())
    assert agrees(model, build(), {"input_ids": tokens(1, 11)})
    assert notes(model).startswith(
        "prefill runs in one step, without CUDA graphs (slower): on the start of a prompt alone"
    )


def test_a_swap_that_cannot_be_checked_is_not_used(monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("fusewright.runtime.cache.KVLayer.allocate", no_memory)
    with pytest.warns(fw.FusionWarning, match="Transformers' loop.*out of memory"):
        model = fw.optimize(tiny_model("llama", torch.float32), FAST_KERNELS)
    assert [note.code for note in fw.report(model).notes] == ["unchecked"]
    assert agrees(model, tiny_model("llama", torch.float32), left_padded())


def test_a_fault_in_a_late_layer_of_another_kind_is_caught():
    model = deep_model(depth=7, dtype=torch.float32)
    late = model.model.layers[5].self_attn

    class ReadsTheMask(type(late)):
        def forward(self, *args, attention_mask, **kwargs):
            out, weights = super().forward(*args, attention_mask=attention_mask, **kwargs)
            return out * (1 if attention_mask is None or attention_mask.shape[-1] < 200 else 2), weights

    late.__class__ = ReadsTheMask
    with pytest.warns(fw.FusionWarning, match="layers.5"):
        fw.optimize(model, FAST_KERNELS)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_large_scores_in_bf16_are_no_fault(family):
    model = deep_model(family, depth=8, attn_implementation="eager")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias += 100
    assert notes(fw.optimize(model, FAST_KERNELS, "fp8")) == ""
    assert model.config._attn_implementation == attention.NAME


def test_the_check_leaves_no_trace():
    model, calls = tiny_model(attention_dropout=0.5).train(), []
    norm = model.model.norm

    class Noisy(type(norm)):
        def forward(self, x):
            return super().forward(x) + torch.rand_like(x) + torch.randn((), device=x.device)

    norm.__class__ = Noisy
    for module in (model, model.model.layers[0].mlp):
        module.register_forward_hook(lambda *_: calls.append(None))

    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    before = states()
    fw.optimize(model, FAST_KERNELS, "fp8")
    assert all(map(torch.equal, before, states()))
    assert (calls, all(module.training for module in model.modules())) == ([], True)
    assert list(record_of(model).verdicts) == ["prefill"]  # padding would change its draws


def test_a_model_that_does_not_generate_is_checked_too(monkeypatch):
    def build():
        sizes = {
            "hidden_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "initializer_range": 0.1,
        }
        return BertModel(AutoConfig.for_model("bert", vocab_size=96, intermediate_size=96, **sizes)).to(
            DEVICE
        )

    assert fw.prepare(build(), FAST_KERNELS).config._attn_implementation == attention.NAME
    lost_padding(monkeypatch)
    with pytest.warns(fw.FusionWarning, match="padded batch"):
        assert fw.prepare(build(), FAST_KERNELS).config._attn_implementation == "sdpa"


def with_a_grid_of_patches():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}
    text = tiny_config("qwen3_5_text").to_dict()
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, image_token_id=1)
    inputs = left_padded(2, 9)
    inputs["input_ids"][:, 3:7] = 1
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 1).long()
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=DEVICE)
    inputs["pixel_values"] = torch.randn(32, 12).to(DEVICE)
    return AutoModelForImageTextToText.from_config(config).to(DEVICE).eval(), inputs


def with_an_image(name):
    """Its fifth token stands for an image of one patch."""
    if name == "qwen3_5":
        return with_a_grid_of_patches()
    vision = {"image_size": 16, "patch_size": 16, "hidden_size": 64, "intermediate_size": 64}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 4}
    text = tiny_config({"gemma3": "gemma3_text", "llava": "llama"}[name]).to_dict()
    own = {"mm_tokens_per_image": 1} if name == "gemma3" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision, image_token_index=1, **own)
    inputs = left_padded(2, 9)
    inputs["input_ids"][:, 4] = 1
    inputs["pixel_values"] = torch.randn(2, 3, 16, 16).to(DEVICE)
    inputs |= {"token_type_ids": (inputs["input_ids"] == 1).long()} if name == "gemma3" else {}
    return AutoModelForImageTextToText.from_config(config).to(DEVICE).eval(), inputs


@pytest.mark.parametrize("name", [slow("llava"), slow("gemma3"), slow("qwen3_5")])
def test_an_image_compiles_no_further_graph(name):
    (model, inputs), (stock, _) = with_an_image(name), with_an_image(name)
    text = {key: inputs[key] for key in ("input_ids", "attention_mask")} | {
        "input_ids": tokens(2, 9) % 90 + 2
    }
    fw.optimize(model, FAST_KERNELS)
    for given in (text, inputs):
        assert notes(model) == ""
        assert relative_error(*(generated_logits(own, given) for own in (model, stock))) < 1e-5
        assert len(fw.report(model).graphs) == 2
    assert notes(model).startswith("a prompt with an image")


def test_a_fault_that_only_an_image_shows_is_caught_before_that_call():
    def build():
        model, inputs = with_an_image("llava")

        class ReadsTheMask(type(model.model)):
            def forward(self, *, input_ids, attention_mask=None, **kwargs):
                output = super().forward(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
                if (input_ids == 1).any():
                    output.last_hidden_state *= attention_mask.shape[1]
                return output

        model.model.__class__ = ReadsTheMask
        return model, inputs

    (model, inputs), (stock, _) = build(), build()
    assert notes(fw.optimize(model, FAST_KERNELS)) == ""
    with pytest.warns(fw.FusionWarning, match="Transformers' loop.*pixel_values"):
        assert agrees(model, stock, inputs)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 4}
    config = AutoConfig.for_model("t5", decoder_start_token_id=0, **sizes)
    return AutoModelForSeq2SeqLM.from_config(config, dtype=torch.bfloat16).to(DEVICE).eval()


def test_a_layer_whose_dtype_the_model_casts_to_is_not_quantized():
    inputs, model = (
        {"input_ids": tokens(1, 5), "decoder_input_ids": tokens(1, 3)},
        fw.prepare(t5(), quantize="fp8"),
    )
    assert relative_error(model(**inputs).logits, t5()(**inputs).logits) < 0.12
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(block.wi), type(block.wo)) == (Fp8Linear, torch.nn.Linear)
    assert "outside the layer" in str(fw.report(model))


def test_such_a_layer_of_a_checkpoint_is_expanded():
    inputs, model = {"input_ids": tokens(1, 5), "decoder_input_ids": tokens(1, 3)}, t5()
    block = model.encoder.block[0].layer[1].DenseReluDense
    block.wo = fw.prepare(block.wo, quantize="fp8")
    assert block.wo.weight.dtype == torch.float8_e4m3fn
    assert relative_error(fw.prepare(model)(**inputs).logits, t5()(**inputs).logits) < 0.05
    assert block.wo.weight.dtype == torch.bfloat16


def in_fp8(layer):
    layer.weight = torch.nn.Parameter(torch.randn(layer.weight.shape).to(torch.float8_e4m3fn), False)
    layer.weight_scale_inv.data.fill_(0.5)
    return layer


def test_a_subclass_of_linear_that_is_not_one_keeps_its_class():
    grouped, plain = (
        in_fp8(FP8GroupedLinear(128, 256, 2, (128, 128))),
        in_fp8(FP8Linear(128, 256, (128, 128))),
    )
    x = torch.randn(3, 2, 128)
    expected = torch.einsum("tgk,gnk->tgn", x, grouped.weight.float().view(2, 128, 128) * 0.5)
    with pytest.warns(fw.FusionWarning, match="FP8GroupedLinear"):
        fw.prepare(torch.nn.Sequential(grouped, plain))
    assert (type(grouped), type(plain)) == (FP8GroupedLinear, Fp8Linear)
    torch.testing.assert_close(grouped(x), expected, atol=1e-4, rtol=1e-4)


def test_layers_that_were_never_seen_to_run_are_not_quantized():
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(32, 32)})
    with pytest.warns(fw.FusionWarning, match="example_inputs"):
        fw.prepare(model, quantize="fp8")
    assert model.layer.weight.dtype == torch.float32


@pytest.mark.parametrize("family", [slow("llama"), slow("phi3")])
def test_long_rope(family):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + index for index in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24, **factors}
    stock, model = (
        tiny_model(
            family,
            torch.float32,
            original_max_position_embeddings=24,
            rope_parameters=dict(rope),
            max_position_embeddings=96,
        )
        for _ in range(2)
    )
    fw.optimize(model)
    assert "prefill runs in one step" in notes(model)
    for length, steps in ((12, 24), (6, 10)):
        results = [generated_logits(own, {"input_ids": tokens(1, length)}, steps) for own in (model, stock)]
        assert relative_error(*results) < 1e-4
