"""`generate()` gives what it gave before. In fp32, so that tokens can be compared exactly."""

import copy
import io
import threading

import pytest
import torch
from transformers import GenerationConfig, StaticCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.runtime import attention
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.models import left_padded, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes


@pytest.fixture(autouse=True)
def fresh_inference_state(without_cpp):
    """Unlike the usual fixture it keeps compiled code, so that the tests can share one model."""
    with torch.no_grad():
        yield


def one_layer():
    return tiny_model("qwen3", torch.float32, num_hidden_layers=1)


@pytest.fixture(scope="module")
def models():
    return one_layer(), fw.optimize(one_layer(), FAST_KERNELS)


def both(models, **options):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(**{"max_new_tokens": 6} | options))
    return results


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "temperature": 1.5},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 1},
        {"cache_implementation": "static", "disable_compile": True},
        {"generation_config": GenerationConfig(max_new_tokens=4)},
    ],
    ids=str,
)
def test_the_same_tokens(models, options):
    for inputs in ({"input_ids": tokens(2)}, left_padded(3, 9)):
        assert torch.equal(*both(models, **inputs, **options))


def test_embeddings_as_the_prompt(models):
    assert torch.equal(*both(models, inputs_embeds=models[0].get_input_embeddings()(tokens(2))))


def test_finished_sequences_are_padded(models):
    free = models[0].generate(**left_padded(), max_new_tokens=6)
    expected, actual = both(models, **left_padded(), eos_token_id=[free[0, -5].item(), free[1, -3].item()])
    assert torch.equal(actual, expected)
    assert actual.shape[1] < free.shape[1]


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_streamers_and_criteria_see_the_same_calls(models):
    logs = [Recorder(), Recorder()]
    for model, log in zip(models, logs, strict=True):

        def stop(ids, scores, log=log):
            log.append(ids.tolist())
            return torch.full([len(ids)], ids.shape[1] == 10, device=DEVICE)

        options = {"inputs": tokens(), "max_new_tokens": 9, "streamer": log, "stopping_criteria": [stop]}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
        thread.join()
    assert logs[0] == logs[1]
    assert logs[1][-1] == "end"


def test_scores_and_a_cache_to_go_on_with(models):
    expected, actual = both(models, input_ids=tokens(), return_dict_in_generate=True, output_scores=True)
    assert relative_error(torch.stack(actual.scores), torch.stack(expected.scores)) < 1e-5
    prompt = torch.cat([actual.sequences, tokens(1, 3)], 1)
    continued = models[1].generate(prompt, max_new_tokens=3, **{CACHE_ARGUMENT: actual[CACHE_ARGUMENT]})
    assert torch.equal(continued, models[0].generate(prompt, max_new_tokens=3))


@pytest.mark.parametrize(
    ("options", "cause"), [({"num_beams": 2}, "beam_search"), ({"use_cache": False}, "use_cache")]
)
def test_other_modes_work_and_say_why_they_are_slower(models, options, cause):
    assert torch.equal(*both(models, input_ids=tokens(), **options))
    assert cause in notes(models[1])


def test_the_caller_s_static_cache(models):
    results = [
        model.generate(
            tokens(),
            max_new_tokens=6,
            disable_compile=True,
            **{CACHE_ARGUMENT: StaticCache(model.config, 20)},
        )
        for model in models
    ]
    assert torch.equal(*results)


def test_lengths_batch_sizes_and_a_growing_cache_do_not_recompile(monkeypatch):
    monkeypatch.setattr("fusewright.runtime.shapes._CAPACITY_STEP", 4)
    monkeypatch.setattr("fusewright.runtime.shapes._FIRST_NEW_TOKENS", 2)
    pair = one_layer(), fw.optimize(one_layer(), FAST_KERNELS)
    for batch, length in (
        (1, 7),
        (1, 2),
        (1, 16),
        (1, 65),
        (1, 1),
        (3, 5),
        (2, 2),
        (4, 16),
        (16, 4),
        (7, 70),
    ):
        assert torch.equal(*both(pair, input_ids=tokens(batch, length), max_new_tokens=12))
    assert [graph.name for graph in fw.report(pair[1]).graphs] == [
        "prefill",
        "sample",
        "decode",
        "prefill.2",
        "decode.2",
    ]
    assert notes(pair[1]) == ""


def test_prefill_without_padding_builds_no_mask(models, monkeypatch):
    masks, model = [], fw.optimize(one_layer(), FAST_KERNELS)
    monkeypatch.setattr(
        fw.ops, "attention", lambda q, k, v, mask, **_: masks.append(mask) or q.transpose(1, 2)
    )
    model.generate(tokens(2), max_new_tokens=1)
    assert masks[-1] is None
    model.generate(**left_padded(), max_new_tokens=1)
    assert masks[-1].shape[:2] == (2, 1)


def test_packed_sequences_stay_apart(models):
    options = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=DEVICE), "use_cache": False}
    assert relative_error(*(model(tokens(), **options).logits for model in models)) < 1e-5


def test_attention_weights_are_still_returned():
    plain, prepared = (
        tiny_model("gpt_oss", torch.float32, experts_implementation="batched_mm") for _ in range(2)
    )
    fw.prepare(prepared, FAST_KERNELS)
    assert prepared.config._attn_implementation == attention.NAME
    expected, actual = (model(tokens(), output_attentions=True).attentions for model in (plain, prepared))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_copies_compile_for_themselves(models):
    stored = io.BytesIO()
    torch.save(fw.optimize(one_layer(), FAST_KERNELS), stored)
    stored.seek(0)
    for twin in (copy.deepcopy(models[1]), torch.load(stored, weights_only=False)):
        twin.lm_head.weight.zero_()
        assert not twin(tokens()).logits.any()
        assert [graph.name for graph in fw.report(twin).graphs] == ["prefill"]
    assert models[1](tokens()).logits.any()


def test_a_bad_call_leaves_the_model_usable(models):
    with pytest.raises(ValueError, match="exactly one of"):
        models[1]()
    with pytest.raises(ValueError, match="no_such_option"):
        models[1].generate(tokens(), no_such_option=1)
    assert torch.equal(*both(models, input_ids=tokens()))
