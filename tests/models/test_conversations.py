"""A cache that is passed to `generate()` ends as stock Transformers leaves it. In fp32."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.runtime import shapes
from fusewright.runtime.runner import ModelRunner
from tests.support.drafts import run_ahead, uncompiled
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import left_padded, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes

pytestmark = pytest.mark.usefixtures("without_cpp")
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 9}


def pair(family="qwen3"):
    stock, model = (tiny_model(family, torch.float32) for _ in range(2))
    return stock, fw.optimize(model, FAST_KERNELS)


@pytest.fixture
def models(graphs, monkeypatch):
    run_ahead(monkeypatch)
    stock, model = pair()
    with uncompiled(model):
        yield stock, model


@pytest.fixture
def fed(monkeypatch):
    """The tokens of each call that came to a runner."""
    counts, run = [], ModelRunner.run
    monkeypatch.setattr(
        ModelRunner,
        "run",
        lambda self, inputs: counts.append(inputs["input_ids"].shape[1]) or run(self, inputs),
    )
    return counts


def converse(stock, model, inputs, cache, fed, turns=(5, 30, 1)):
    """Stock prefills every turn whole."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for turn, new in enumerate(turns):
        expected = stock.generate(ids, attention_mask=mask, **DETAILS)
        fed.clear()
        actual = model.generate(ids, attention_mask=mask, past_key_values=cache, **DETAILS)
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
        assert turn == 0 or fed[0] == turns[turn - 1] + 1
        assert cache is None or actual[CACHE_ARGUMENT] is cache
        cache, ids = actual[CACHE_ARGUMENT], torch.cat([expected.sequences, tokens(len(ids), new)], 1)
        assert cache.get_seq_length() == expected.sequences.shape[1] - 1
        mask = torch.cat([mask, torch.ones_like(ids)], 1)[:, : ids.shape[1]]
    return cache


@pytest.mark.parametrize(
    "family",
    [
        "gemma3_text",
        "qwen3_5_text",
        "deepseek_v3",
        "gemma4_text",
        *map(slow, ["nemotron_h", "lfm2", "gpt_oss"]),
    ],
)
def test_a_returned_cache_is_passed_back(family, graphs, fed, monkeypatch):
    run_ahead(monkeypatch)
    stock, model = pair(family)
    with uncompiled(model):
        converse(stock, model, left_padded(1, 7), None, fed)
        converse(stock, model, left_padded(2, 7), DynamicCache(config=model.config), fed)
    assert notes(model) == ""


def test_later_turns_compile_one_more_graph_and_replay_it(graphs, fed):
    stock, model = pair()
    converse(stock, model, left_padded(1, 7), None, fed, [5] * 4)
    before = graphs.copy()
    converse(stock, model, left_padded(1, 8), DynamicCache(), fed, [5] * 4)
    assert [graph.name for graph in fw.report(model).graphs] == ["prefill", "decode", "prefill.2"]
    assert (graphs - before).keys() == {"replays"} and notes(model) == ""


def test_a_cache_without_windows_keeps_all_its_tokens(graphs, fed):
    stock, model = pair("gemma3_text")
    with uncompiled(model):
        cache = converse(stock, model, left_padded(1, 7), DynamicCache(), fed)
    assert [layer.keys.shape[2] for layer in cache.layers] == [cache.get_seq_length()] * 2
    assert notes(model) == ""


def test_a_cache_from_the_stock_model_with_only_the_new_tokens(models):
    stock, model = models
    cache, mask = stock(tokens(1, 20))[CACHE_ARGUMENT], torch.ones_like(tokens(1, 23))
    caches = [copy.deepcopy(cache), cache]
    outputs = [
        own.generate(tokens(1, 3), attention_mask=mask, past_key_values=given, max_new_tokens=9)
        for own, given in zip(models, caches, strict=True)
    ]
    assert torch.equal(*outputs) and notes(model) == ""
    for theirs, ours in zip(*(own.layers for own in caches), strict=True):
        assert (
            relative_error(ours.keys, theirs.keys) < 1e-5
            and relative_error(ours.values, theirs.values) < 1e-5
        )


def contents(cache):
    return [tensor.tolist() for layer in cache.layers for tensor in (layer.keys, layer.values)]


def test_no_other_call_writes_to_a_cache_that_the_user_holds(models):
    _, model = models
    first = model.generate(tokens(), **DETAILS)
    held, longer = contents(first[CACHE_ARGUMENT]), torch.cat([first.sequences, tokens(1, 2)], 1)
    keys = first[CACHE_ARGUMENT].layers[0].keys
    model.generate(tokens(1, 9), **DETAILS)
    model.generate(longer, past_key_values=copy.deepcopy(first[CACHE_ARGUMENT]), **DETAILS)
    assert contents(first[CACHE_ARGUMENT]) == held
    model.generate(longer, past_key_values=first[CACHE_ARGUMENT], **DETAILS)
    assert keys.tolist() == held[0]


def test_a_call_that_fails_leaves_the_cache_as_it_was(models):
    _, model = models
    first = model.generate(tokens(), **DETAILS)
    held, longer = contents(first[CACHE_ARGUMENT]), torch.cat([first.sequences, tokens(1, 2)], 1)

    def interrupt(ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(
            longer, past_key_values=first[CACHE_ARGUMENT], stopping_criteria=[interrupt], **DETAILS
        )
    assert contents(first[CACHE_ARGUMENT]) == held


def test_a_cache_that_does_not_fit_is_named(models):
    stock, model = models
    cache = stock(tokens(1, 7))[CACHE_ARGUMENT]
    with pytest.raises(ValueError, match="the cache holds 7 tokens, the prompt 7 and its mask 7"):
        model.generate(tokens(1, 7), past_key_values=cache, **DETAILS)
    with pytest.raises(ValueError, match=r"layer 0 .* holds \[1, 2, 7, 16\] where .* need \[3, 2, 7, 16\]"):
        model.generate(tokens(3, 9), past_key_values=cache, **DETAILS)
    del cache.layers[1]
    with pytest.raises(ValueError, match=r"layer 1 .* it is empty"):
        model.generate(tokens(1, 9), past_key_values=cache, **DETAILS)


def test_another_kind_of_cache_takes_transformers_loop_with_a_note(models):
    outputs = [
        own.generate(tokens(), past_key_values=StaticCache(own.config, 20), max_new_tokens=4)
        for own in models
    ]
    assert torch.equal(*outputs) and "because of the StaticCache that was given" in notes(models[1])


def test_many_turns_share_a_capacity():
    sizes = {length: shapes.conversation_capacity(1, length, 256) for length in range(1, 2**15, 7)}
    assert len(set(sizes.values())) <= 12
    assert all(length + 256 <= size <= 1.8 * length + 1280 for length, size in sizes.items())
