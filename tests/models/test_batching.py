"""Transformers' continuous batching on an optimized model."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import fusewright as fw
from fusewright.compat.batching import IS_KNOWN_ENGINE
from fusewright.errors import FusionWarning
from fusewright.tools.bench import batching as bench
from tests.support.graphs import TRITON
from tests.support.marks import slow
from tests.support.models import deep_model, sites_with, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("without_cpp")
paged = pytest.mark.skipif(not IS_KNOWN_ENGINE, reason="needs a newer Transformers")
NEW_TOKENS = 5
PAGE = "page_size" if IS_KNOWN_ENGINE else "block_size"


def prompts():
    """The last shares two pages with the first, and starts after it has ended."""
    first = tokens(1, 19)[0].tolist()
    return [first, tokens(1, 3)[0].tolist(), tokens(1, 6)[0].tolist(), [*first[:9], 7]]


def greedy(model):
    settings = {"do_sample": False, "max_new_tokens": NEW_TOKENS}
    return [
        model.generate(torch.tensor([ids], device=model.device), **settings)[0, len(ids) :].tolist()
        for ids in prompts()
    ]


def batched(model, **changes):
    """Prompts are cut into chunks and mixed with decoding, and the last request decodes alone."""
    sizes = {PAGE: 4, "num_blocks": 32, "max_batch_tokens": 16, "max_requests_per_batch": 3}
    settings = GenerationConfig(do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    results = model.generate_batch(prompts(), settings, ContinuousBatchingConfig(**sizes | changes))
    assert [result.error for result in results.values()] == [None] * len(prompts())
    return [result.generated_tokens for result in results.values()]


def exact_model(family, **changes):
    return tiny_model(family, torch.float32, experts_implementation="eager", **changes)


@paged
@pytest.mark.parametrize("family", ["qwen3", slow("gemma2"), slow("gpt_oss"), slow("qwen3_moe")])
def test_the_whole_step_is_fused_and_gives_the_tokens_of_generate(family):
    model = exact_model(family)
    expected = greedy(model)
    assert batched(fw.optimize(model, TRITON)) == expected
    report = fw.report(model)
    assert report.notes == [] and len(report.graphs) == 3, report
    assert {site.status for site in report.sites if site.graph != "prepare"} == {"fused"}, report
    for graph in report.graphs:
        assert graph.name.startswith("paged_")
        assert [site.check for site in sites_with(report, "attention", graph.name)] == ["passed"] * 2
        assert sites_with(report, "rope", graph.name)
    assert {site.status for site in sites_with(report, "cache_write", "paged_prefill")} == {"fused"}


@paged
@pytest.mark.parametrize(("family", "depth"), [slow("qwen3", 5), slow("gemma2", 7)])
def test_layers_that_are_compiled_once_keep_their_own_pages(family, depth):
    model = deep_model(family, depth, dtype=torch.float32)
    expected = greedy(model)
    assert (
        batched(fw.optimize(model, {"providers": "reference"} if model.device.type == "cpu" else None))
        == expected
    )
    report = fw.report(model)
    assert report.notes == []
    assert [len(sites_with(report, "attention", graph.name)) for graph in report.graphs] == [depth] * 3


@paged
def test_windows_sinks_and_padding_without_compiling():
    """`q_padding_interval_size` pads only where the engine compiles or captures."""
    model = exact_model("gpt_oss")
    expected, own = greedy(model), fw.optimize(model).config._attn_implementation
    passive = CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    with torch.compiler.set_stance("force_eager"):
        padded = batched(model, decode_compile_config=passive, q_padding_interval_size=8)
    assert padded == expected
    assert model.config._attn_implementation == own


@paged
def test_the_host_lists_the_pages_of_a_mixed_step_and_not_its_keys():
    model, listed = exact_model("llama"), []
    expected = greedy(model)

    def note(module, args, kwargs):
        if kwargs.get("read_index") and len(kwargs["read_index"][0]):
            keys = kwargs["cu_seq_lens_k"]["full_attention"].diff()
            listed.append((len(kwargs["read_index"][0]), int((keys / 4).ceil().sum())))

    fw.optimize(model).register_forward_pre_hook(note, with_kwargs=True)
    with torch.compiler.set_stance("force_eager"):
        assert batched(model, use_cuda_graph=False) == expected
    assert listed and all(count == pages for count, pages in listed)


@paged
def test_on_an_accelerator_the_server_compiles_with_the_one_thread_that_it_serves_with(monkeypatch, request):
    from fusewright.integrations.serve import worker

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(worker, "load_model", lambda *_, **__: tiny_model().to("meta"))
    monkeypatch.setattr(worker, "optimize", lambda *_: torch.get_num_threads())
    assert worker.load(SimpleNamespace(name="any", dtype="auto", config=fw.Config(), quantize=None)) == 1


@pytest.mark.parametrize(
    ("family", "step", "reason"),
    [
        ("llama", fw.prepare, "prepared, but not optimized"),
        pytest.param("deepseek_v3", fw.optimize, "other keys and values", marks=paged),
    ],
)
def test_a_fallback_is_right_and_says_why(family, step, reason):
    model = exact_model(family)
    expected = greedy(model)
    step(model, {"providers": "reference"})
    with pytest.warns(FusionWarning, match=reason):
        assert batched(model) == expected
    assert any(reason in note.message for note in fw.report(model).notes)
    assert fw.report(model).graphs == []
    assert model.config._attn_implementation == "fusewright"


@paged
def test_the_benchmark_serves_every_request_to_every_contender(monkeypatch):
    monkeypatch.setitem(bench.STOCK, "broken", {"page_size": 1})
    load, config = bench.Load(5, 2, 20, 10), fw.Config(providers="reference")
    with torch.compiler.set_stance("force_eager"):
        stock, broken, ours = bench.run(
            lambda: exact_model("llama"), load, config, None, ["default", "broken"]
        )
    assert (stock["attention"], ours["attention"]) == ("sdpa", "fusewright")
    assert "page_size must be" in broken["error"] and "tokens_per_second" not in broken
    produced = sum(length for _, length in load.drawn(96))
    for row in (stock, ours):
        assert row["tokens_per_second"] * min(row["pass_seconds"]) == pytest.approx(produced)


@paged
@pytest.mark.slow
def test_the_peer_compiles_every_layer_of_a_deep_model(monkeypatch, caplog):
    passive = CompileConfig(backend="eager", mode=None, dynamic=True)
    monkeypatch.setitem(bench.STOCK, "traced", {"varlen_compile_config": passive})
    torch._dynamo.utils.counters.clear()
    model, load = deep_model("llama", 10, dtype=torch.float32), bench.Load(2, 2, 8, 3)
    monkeypatch.setattr(torch._dynamo.convert_frame.log, "handlers", [caplog.handler])
    stock = next(bench.run(lambda: model, load, fw.Config(), None, ["traced"]))
    assert "error" not in stock and "recompile_limit" not in caplog.text
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


@paged
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_the_engine_sizes_its_cache_and_captures_its_steps(family):
    model = exact_model(family)
    expected = greedy(model)
    assert batched(fw.optimize(model), num_blocks=None, max_memory_percent=0.01) == expected
    assert fw.report(model).notes == []
    settings = model.init_continuous_batching().continuous_batching_config
    assert settings.cuda_graph_booleans == (True, True) and settings.use_async_batching


@paged
def test_packed_weights_give_the_tokens_of_generate():
    model = fw.prepare(exact_model("qwen3_moe", num_hidden_layers=1), quantize="int4")
    expected = greedy(model)
    assert (
        batched(fw.optimize(model, TRITON if model.device.type == "cuda" else {"providers": "reference"}))
        == expected
    )
    assert fw.report(model).notes == []
