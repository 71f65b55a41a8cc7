"""Decode steps that skip Dynamo's guards give what guarded ones give."""

import functools
import threading

import pytest
import torch
from transformers import MaxLengthCriteria, PrefixConstrainedLogitsProcessor, TextStreamer, TopKLogitsWarper

import fusewright as fw
from fusewright.compat import dynamo
from fusewright.models.running.replay import Replayed
from fusewright.models.running.shortcut import foreign_code
from tests.support.models import deep_model, left_padded, tiny_model, tokens
from tests.support.words import word_tokenizer

STEPS = 12
SETTINGS = {"do_sample": False, "min_new_tokens": STEPS, "max_new_tokens": STEPS}


def unchanged(_, item):
    return item


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_an_optimised_model_and_transformers_callbacks_are_known_code(family):
    model = fw.optimize(tiny_model(family), "providers=reference", "fp8")
    callbacks = [TopKLogitsWarper(2), MaxLengthCriteria(9), TextStreamer(word_tokenizer())]
    assert foreign_code(model, callbacks) is None


class OwnStreamer(TextStreamer):
    pass


class OwnLayer(torch.nn.Identity):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "callback",
    [
        unchanged,
        functools.partial(unchanged),
        OwnStreamer(None),
        PrefixConstrainedLogitsProcessor(unchanged, 1),
    ],
    ids=["function", "partial", "subclass", "held by a known class"],
)
def test_a_callback_of_the_users_is_named(callback):
    assert foreign_code(torch.nn.Identity(), [callback]).startswith(__name__)


@pytest.mark.parametrize("way", ["hook", "pre-hook", "global hook", "layer", "forward", "class", "root"])
def test_code_of_the_users_in_the_model_is_named(way, monkeypatch, request):
    model = tiny_model()
    norm = model.model.norm
    {
        "hook": lambda: norm.register_forward_hook(lambda *_: None),
        "pre-hook": lambda: norm.register_forward_pre_hook(unchanged),
        "global hook": lambda: request.addfinalizer(
            torch.nn.modules.module.register_module_forward_pre_hook(unchanged).remove
        ),
        "layer": lambda: setattr(model.model, "norm", OwnLayer()),
        "forward": lambda: setattr(norm, "forward", wrapped(norm.forward)),
        "class": lambda: monkeypatch.setattr(type(norm), "forward", wrapped(type(norm).forward)),
        "root": lambda: setattr(model, "forward", wrapped(model.forward)),
    }[way]()
    assert foreign_code(fw.optimize(model, fw.Config(0)), []).startswith(__name__)


@pytest.fixture
def guarded_steps(monkeypatch):
    steps, call = [], Replayed.__call__
    monkeypatch.setattr(Replayed, "__call__", lambda *args: (steps.append(None), call(*args))[1])
    return steps


def logits(model, **inputs):
    output = model.generate(**inputs, **SETTINGS, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def notes(model):
    return [note.message for note in fw.report(model).notes]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "quantize"), [("qwen3", "fp8"), ("qwen3_moe", None), ("gpt_oss", None)])
def test_steady_steps_skip_the_guards_and_give_the_same_logits(family, quantize, guarded_steps):
    model = fw.optimize(deep_model(family), quantize=quantize)
    quick = logits(model, **left_padded())
    assert (len(guarded_steps), notes(model)) == (3, [])
    assert torch.equal(logits(model, **left_padded()), quick)
    guarded_steps.clear()
    assert torch.equal(logits(model, **left_padded(), logits_processor=[unchanged]), quick)
    assert len(guarded_steps) == STEPS - 1
    assert notes(model) == [
        f"generate() checks the model again at every step, since {__name__}.unchanged may change it"
    ]


def pair():
    plain, other = (tiny_model("qwen3", torch.float32, num_hidden_layers=1) for _ in range(2))
    return plain, fw.optimize(other)


@pytest.mark.gpu
def test_a_cache_that_grows_is_followed(monkeypatch, guarded_steps):
    monkeypatch.setattr("fusewright.models.running.cache._STEP", 4)
    monkeypatch.setattr("fusewright.models.running.cache._FIRST_ROOM", 5)
    expected, actual = (logits(model, input_ids=tokens(1, 7)) for model in pair())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert len(guarded_steps) == 6


@pytest.mark.gpu
def test_a_processor_that_changes_the_model_is_followed():
    def run(model):
        def change(ids, scores):
            if ids.shape[1] == 14:
                model.lm_head.weight.data = model.lm_head.weight.flip(0)
            return scores

        return logits(model, input_ids=tokens(1, 7), logits_processor=[change])

    torch.testing.assert_close(*map(run, pair()), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_threads_keep_their_own_steps():
    plain, model = pair()
    prompts, results = [tokens(1, length) for length in (5, 7, 9)], {}
    model.generate(prompts[0], **SETTINGS)

    def run(prompt):
        results[prompt] = logits(model, input_ids=prompt)

    threads = [threading.Thread(target=run, args=[prompt]) for prompt in prompts]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for prompt in prompts:
        torch.testing.assert_close(results[prompt], logits(plain, input_ids=prompt), atol=1e-4, rtol=1e-4)


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize(("function", "expected"), [(torch.sin, {True}), (broken, {False})])
def test_no_graph_of_a_broken_call_counts_as_the_whole_step(function, expected):
    caller, found = dynamo.private_caller("step"), set()

    def backend(module, _):
        found.add(dynamo.is_whole_call(module, caller))
        return module

    torch.compile(caller, backend=backend)(function, (torch.ones(2),), {})
    assert found == expected
