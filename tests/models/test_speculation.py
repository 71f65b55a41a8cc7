"""Speculative decoding gives what stock Transformers gives without it. In fp32."""

import copy

import pytest
import torch
from transformers import DynamicCache, StoppingCriteria

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.runtime import shapes
from fusewright.runtime.cache_layers import WindowLayer
from fusewright.runtime.speculation import loop, steps
from tests.support.drafts import run_ahead, similar_model, uncompiled, vary_drafts
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import left_padded, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes
from tests.support.words import letter_tokenizer

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
LOOKUP = {"prompt_lookup_num_tokens": 15}


@pytest.fixture(autouse=True)
def fresh_inference_state(without_cpp, monkeypatch):
    """Unlike the usual fixture it keeps compiled code, so that the tests can share models."""
    run_ahead(monkeypatch)
    with torch.no_grad():
        yield


def trio(family="qwen3", **changes):
    stock, model = (tiny_model(family, torch.float32, **changes) for _ in range(2))
    return stock, *(fw.optimize(own, FAST_KERNELS) for own in (model, similar_model(family, **changes)))


@pytest.fixture(scope="module")
def shared():
    return trio(num_hidden_layers=1)


@pytest.fixture
def models(shared, graphs, monkeypatch):
    vary_drafts(monkeypatch)
    for model in shared[1:]:
        model.generate._idle.clear()
    with uncompiled(*shared[1:]):
        yield shared


def assert_same(stock, model, drafting, new=40, **options):
    options |= DETAILS | {"max_new_tokens": new}
    expected, actual = stock.generate(**options), model.generate(**options, **drafting)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for name in ("logits", "scores"):
        assert (
            relative_error(*(torch.stack(own[name]).nan_to_num(neginf=0) for own in (actual, expected)))
            < 1e-4
        )
    return expected, actual


def assert_continues_alike(stock, expected, actual, mask=None):
    ids = expected.sequences
    given = (
        {}
        if mask is None
        else {"attention_mask": torch.cat([mask, torch.ones_like(ids)], 1)[:, : ids.shape[1]]}
    )
    logits = (
        stock(ids[:, -1:], **given, **{CACHE_ARGUMENT: own[CACHE_ARGUMENT]}).logits
        for own in (actual, expected)
    )
    assert relative_error(*logits) < 1e-4


FAMILIES = ["qwen3", "gemma3_text", "qwen3_5_text", "nemotron_h", "lfm2", "deepseek_v3", "gemma4_text"]


@pytest.mark.parametrize(
    "family", [*FAMILIES, *map(slow, ["gpt_oss", "granitemoehybrid", "qwen3_next", "llama4_text"])]
)
def test_every_kind_of_state_rolls_back(family, graphs, monkeypatch):
    vary_drafts(monkeypatch)
    stock, model, assistant = trio(family)
    with uncompiled(model, assistant):
        for inputs in ({"input_ids": tokens(1, 9)}, left_padded(2, 6)):
            outputs = assert_same(stock, model, {"assistant_model": assistant}, 50, **inputs)
            assert 0 < model.generate.drafts.accepted < model.generate.drafts.drafted
            if family != "deepseek_v3":  # whose cache holds the latent
                assert_continues_alike(stock, *outputs, inputs.get("attention_mask"))
        plain = {"input_ids": tokens(1, 5), "max_new_tokens": 30}
        assert model.generate(**plain, **LOOKUP).tolist() == stock.generate(**plain).tolist()
    assert notes(model) == notes(assistant) == ""


@pytest.mark.parametrize("family", ["gemma3_text", slow("qwen3_5_text"), slow("granitemoehybrid")])
def test_steps_are_compiled_once_and_replayed(family, graphs, monkeypatch):
    vary_drafts(monkeypatch)
    stock, model = (tiny_model(family, torch.float32) for _ in range(2))
    fw.optimize(model, FAST_KERNELS)
    for length in (9, 10, 11, 12):
        before = graphs.copy()
        assert_same(stock, model, LOOKUP, 60, input_ids=tokens(1, length))
    report, counts = fw.report(model), model.generate.drafts
    assert (sorted(graph.name for graph in report.graphs), report.notes) == (
        ["decode", "prefill", "verify"],
        [],
    )
    assert not [site for site in report.sites if site.status == "declined"]
    assert (graphs - before).keys() == {"replays"}
    assert (graphs - before)[
        "replays"
    ] >= 4 * counts.steps  # the draft, its loading, the model and the outcome


@pytest.mark.slow
def test_an_assistant_is_optimized_too(graphs, monkeypatch):
    vary_drafts(monkeypatch, (3, 1, 0))
    stock, model, _ = trio(num_hidden_layers=1)
    assistant = similar_model(num_hidden_layers=1)
    assert_same(stock, model, {"assistant_model": assistant}, input_ids=tokens(1, 9))
    assert sorted(graph.name for graph in fw.report(assistant).graphs) == ["decode", "prefill", "verify"]
    assert notes(model) == notes(assistant) == ""


def test_a_model_can_assist_itself_and_then_never_misses(models, monkeypatch):
    stock, model, _ = models
    assert_same(stock, model, {"assistant_model": model}, 100, **left_padded(3, 8))
    assert model.generate.drafts.drafted - 15 <= model.generate.drafts.accepted > 50


@pytest.mark.parametrize("new", [1, 2, 3, 6, 11])
def test_max_new_tokens_ends_a_run(models, new):
    stock, model, _ = models
    assert_continues_alike(
        stock, *assert_same(stock, model, {"assistant_model": model}, new, input_ids=tokens())
    )


class Recorder(StoppingCriteria):
    """A processor, a criterion and a streamer."""

    def __init__(self, last):
        self.calls, self._last = [], last

    def __call__(self, ids, scores):
        self.calls.append(("stop?", ids, len(scores)))
        return ids[:, -1] == self._last

    def process(self, ids, scores):
        self.calls.append(("process", ids))
        return scores.roll(int(len(self.calls) % 7 == 0), 1)

    def put(self, new):
        self.calls.append(("put", new))

    def end(self):
        self.calls.append(("end",))

    def seen(self):
        return [[item.tolist() if torch.is_tensor(item) else item for item in call] for call in self.calls]


@pytest.mark.parametrize("place", [2, 3, 7, 10])
@pytest.mark.parametrize("batch", [1, 3])
def test_stop_tokens_and_streamers_in_the_middle_of_a_run(models, place, batch):
    stock, model, _ = models
    inputs, streamers = left_padded(batch, 8), [Recorder(None) for _ in range(2)]
    stops = stock.generate(**inputs, max_new_tokens=30)[:, 8 + place :].diagonal().tolist()
    outputs = assert_same(stock, model, {"assistant_model": model}, **inputs, eos_token_id=stops)
    assert outputs[0].sequences.shape[1] <= 8 + place + batch
    assert_continues_alike(stock, *outputs, inputs["attention_mask"])
    for own, streamer, drafting in zip(models, streamers, ({}, {"assistant_model": model}), strict=False):
        own.generate(**inputs, max_new_tokens=30, eos_token_id=stops, streamer=streamer, **drafting)
    assert streamers[0].seen() == streamers[1].seen()


@pytest.mark.parametrize("eos", [None, 5])
def test_a_user_s_callbacks_get_exactly_the_calls_of_plain_decoding(models, eos):
    stock, model, _ = models
    inputs = left_padded(2, 8) | DETAILS | {"max_new_tokens": 40, "eos_token_id": eos}
    recorders = [Recorder(stock.generate(**inputs).sequences[0, 10]) for _ in range(2)]
    for own, recorder, drafting in zip(models, recorders, ({}, {"assistant_model": model}), strict=False):
        callbacks = {
            "logits_processor": [recorder.process],
            "stopping_criteria": [recorder],
            "streamer": recorder,
        }
        own.generate(**inputs, **callbacks, **drafting)
    assert recorders[0].seen() == recorders[1].seen()
    assert model.generate.drafts.accepted > 3


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 9, "eos_token_id": list(range(40))},
        {"suppress_tokens": list(range(48)), "renormalize_logits": True},
        {"guidance_scale": 1.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_transformers_processors(models, options):
    stock, model, _ = models
    assert_same(stock, model, {"assistant_model": model}, input_ids=tokens(), **options)


def test_a_stop_string_in_the_middle_of_a_run(models):
    stock, model, _ = models
    tokenizer = letter_tokenizer()
    stop = tokenizer.decode(stock.generate(tokens(), max_new_tokens=8)[0, -2:])
    options = {"input_ids": tokens(), "stop_strings": [stop], "tokenizer": tokenizer}
    expected, _ = assert_same(stock, model, {"assistant_model": model}, **options)
    assert 1 < len(expected.scores) <= 8


def test_caches_grow_under_drafts(models, monkeypatch):
    monkeypatch.setattr(shapes, "_CAPACITY_STEP", 4)
    monkeypatch.setattr(shapes, "_FIRST_NEW_TOKENS", 4)
    stock, model, assistant = models
    assert_same(stock, model, {"assistant_model": assistant}, 70, input_ids=tokens())


def test_lookup_outgrows_its_history(models):
    stock, model, _ = models
    assert_same(stock, model, LOOKUP, 600, input_ids=tokens(1, 490))


def test_embeddings_and_a_conversation(models):
    stock, model, _ = models
    for drafting in (LOOKUP, {"assistant_model": model}):
        assert_same(stock, model, drafting, inputs_embeds=stock.get_input_embeddings()(tokens()))
        ids, cache = tokens(), DynamicCache()
        for _ in range(2):
            expected = stock.generate(ids, max_new_tokens=20)
            assert torch.equal(
                model.generate(ids, max_new_tokens=20, past_key_values=cache, **drafting), expected
            )
            ids = torch.cat([expected, tokens(1, 3)], 1)


def test_no_step_passes_a_table_of_positions(graphs, monkeypatch):
    vary_drafts(monkeypatch, (15,))
    stock, model = (tiny_model("gpt2", torch.float32, max_position_embeddings=48) for _ in range(2))
    with uncompiled(fw.optimize(model, FAST_KERNELS)):
        assert_same(stock, model, {"assistant_model": model}, 42, input_ids=tokens())
    assert model.generate.drafts.accepted >= 15


def test_the_host_waits_once_for_each_step_and_after_starting_the_next(models, monkeypatch):
    events, start_copy, run = [], loop.start_copy, steps.DraftSteps.run

    def watched(*tensors):
        finish = start_copy(*tensors)
        return lambda: (events.append("wait"), finish())[1]

    models[1].generate(tokens(), max_new_tokens=50, **LOOKUP)  # the first call also runs the check of drafts
    monkeypatch.setattr(loop, "start_copy", watched)
    monkeypatch.setattr(steps.DraftSteps, "run", lambda *args: (events.append("step"), run(*args))[1])
    models[1].generate(tokens(), max_new_tokens=50, **LOOKUP)
    count = models[1].generate.drafts.steps
    first_token = ["wait", "step"]  # it does not wait for the first step's launch
    assert events[: 2 * count] == first_token + ["step", "wait"] * (count - 1)
    assert events.count("wait") == count + 1


def forcing(text):
    def force(ids, scores):
        return torch.zeros_like(scores).index_fill_(1, text[ids.shape[1]], 1)

    return [force]


def test_the_draft_length_follows_the_acceptance_rate(shared, graphs):
    """The text is first without repeats, then a copy of the prompt, and then again without repeats."""
    order = torch.randperm(90, generator=torch.Generator().manual_seed(0)).to(DEVICE) + 2
    fresh = order[
        torch.arange(1, 12, device=DEVICE)[:, None] * torch.arange(90, device=DEVICE) % 89
    ].flatten()
    text, counts, model = torch.cat([fresh[:200], fresh[:100], fresh[200:400]]), [], shared[1]
    with uncompiled(model):
        for new in (100, 200, 400):
            model.generate(text[None, :100], max_new_tokens=new, logits_processor=forcing(text), **LOOKUP)
            counts.append(copy.copy(model.generate.drafts))
    missing, copying, after = counts
    assert missing.drafted <= 4 * 15 and missing.steps > 95
    assert copying.steps - missing.steps < 25
    assert after.drafted - copying.drafted <= 15 * 15


def test_an_assistant_that_misses_is_left_out(shared, graphs):
    _, model, _ = shared
    assistant, calls = fw.optimize(similar_model(noise=1, num_hidden_layers=1), FAST_KERNELS), []
    assistant.register_forward_hook(lambda *_: calls.append(1))
    with uncompiled(model, assistant):
        model.generate(tokens(), max_new_tokens=100, assistant_model=assistant)
    assert len(calls) < 8 and model.generate.drafts.drafted < 8


def test_the_check_catches_a_state_that_does_not_roll_back(graphs, monkeypatch):
    """A ring without room for a draft."""
    monkeypatch.setattr("fusewright.runtime.cache_layers.MAX_DRAFT_STEP", 4)
    vary_drafts(monkeypatch)
    stock, model, _ = trio("gemma3_text")
    with (
        uncompiled(model),
        pytest.warns(fw.FusionWarning, match="decodes without drafts: on drafts that are"),
    ):
        assert_same(stock, model, LOOKUP, input_ids=tokens())
    assert isinstance(model.generate._idle[0].runner.cache.layers[0], WindowLayer)
    assert model.generate.drafts.drafted == 0 and "without drafts" in notes(model)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"assistant_early_exit": 1}, "assisted_generation"),
        (LOOKUP | {"output_hidden_states": True}, "output_hidden_states"),
        (LOOKUP | {"num_beams": 2}, "beam_search"),
    ],
    ids=["early exit", "hidden states", "beams"],
)
def test_other_options_take_transformers_loop_with_a_note(options, why):
    stock, model, _ = trio(num_hidden_layers=1)
    with uncompiled(model):
        outputs = [own.generate(tokens(), max_new_tokens=5, **options) for own in (stock, model)]
    assert torch.equal(*outputs) and f"because of {why}" in notes(model)


def test_another_vocabulary_is_named_and_the_assistant_is_left_as_it_is(models):
    assistant = tiny_model(vocab_size=128)
    with pytest.raises(ValueError, match="different tokenizers"):
        models[1].generate(tokens(), max_new_tokens=5, assistant_model=assistant)
    assert "a vocabulary of 128, and not 96" in notes(models[1]) and "forward" not in vars(assistant)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"prompt_lookup_num_tokens": 0},
            ValueError,
            "prompt_lookup_num_tokens must be a whole number from 1",
        ),
        (LOOKUP | {"max_matching_ngram_size": -1}, ValueError, "max_matching_ngram_size must be"),
        ({"assistant_model": "a name"}, TypeError, "must be a loaded Transformers model, not a str"),
        ({"use_mtp": True}, ValueError, "no num_mtp_layers"),
    ],
)
def test_bad_arguments(models, options, error, message):
    with pytest.raises(error, match=message):
        models[1].generate(tokens(), max_new_tokens=5, **options)
