"""Steps whose inputs move on in place give what Transformers' steps give. On a CPU, graphs are simulated."""

import pytest
import torch
from transformers import MaxTimeCriteria

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.runtime import cuda_graphs, generate, shapes
from fusewright.runtime.runner import ModelRunner
from tests.support.drafts import run_ahead
from tests.support.graphs import FAST_KERNELS
from tests.support.models import left_padded, tiny_model, tokens
from tests.support.reports import notes


@pytest.fixture(autouse=True)
def fresh_inference_state(without_cpp):
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shared():
    stock, model = (tiny_model("qwen3", torch.float32, num_hidden_layers=1) for _ in range(2))
    return stock, fw.optimize(model, FAST_KERNELS)


@pytest.fixture
def models(shared, graphs, monkeypatch):
    run_ahead(monkeypatch)
    shared[1].generate._idle.clear()
    return shared


@pytest.fixture
def in_place_only(monkeypatch):
    monkeypatch.setattr(generate, "_decode", lambda *_: pytest.fail("Transformers' steps were used"))


def both(models, **options):
    return [model.generate(**{"max_new_tokens": 24} | options) for model in models]


@pytest.mark.parametrize("prompt", [{"input_ids": tokens(1, 7)}, left_padded(3, 7)], ids=["one", "padded"])
def test_the_same_tokens_while_the_cache_grows(prompt, models, in_place_only, monkeypatch):
    monkeypatch.setattr(shapes, "_CAPACITY_STEP", 4)
    monkeypatch.setattr(shapes, "_FIRST_NEW_TOKENS", 4)
    free = models[0].generate(**prompt, max_new_tokens=24)
    for options in ({}, {"eos_token_id": free[:, 12:20:3].diagonal().tolist()}, {"max_new_tokens": 1}, {}):
        assert torch.equal(*both(models, **prompt, **options))


def test_a_returned_cache_holds_the_pads_and_no_step_in_vain(models, in_place_only):
    free = models[0].generate(**left_padded(), max_new_tokens=9)
    ends = [free[0, -7].item(), free[1, -3].item()]
    expected, actual = both(models, **left_padded(), eos_token_id=ends, return_dict_in_generate=True)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(*(own[CACHE_ARGUMENT].layers[0].keys for own in (actual, expected)))


def test_a_warm_step_is_two_graphs_and_copies_no_input(models, graphs, monkeypatch):
    for _ in range(3):
        models[1].generate(tokens(), max_new_tokens=6)
    before, shares, with_inputs = graphs.copy(), [], cuda_graphs.StepGraphs._with_inputs

    def watched(self, shape, inputs):
        step = with_inputs(self, shape, inputs)
        shares.append(all(own is given for own, given in zip(step.buffers, inputs.values(), strict=True)))
        return step

    monkeypatch.setattr(cuda_graphs.StepGraphs, "_with_inputs", watched)
    assert torch.equal(*both(models, input_ids=tokens(), max_new_tokens=6))
    assert (graphs - before, shares) == ({"replays": 2 * 6}, [False] + [True] * 5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stopping_criteria": [MaxTimeCriteria(0)]}, "MaxTimeCriteria"),
        ({"no_repeat_ngram_size": 1}, "NoRepeatNGramLogitsProcessor"),
    ],
)
def test_other_callbacks_are_called_at_every_step(options, cause, models):
    assert torch.equal(*both(models, input_ids=tokens(), **options))
    assert f"because of {cause}" in notes(models[1])


def test_a_model_s_own_inputs_are_kept(models, monkeypatch):
    for model in models:

        def from_the_start(*args, usual=model.prepare_inputs_for_generation, **kwargs):
            inputs = usual(*args, **kwargs)
            return inputs | {"position_ids": inputs["position_ids"] % 9}

        monkeypatch.setattr(model, "prepare_inputs_for_generation", from_the_start)
    assert torch.equal(*both(models, input_ids=tokens()))
    assert "the model's own prepare_inputs_for_generation" in notes(models[1])


def test_what_a_step_does_to_its_inputs_does_not_reach_the_next(models, in_place_only, monkeypatch):
    run = ModelRunner.run

    def spoiling(self, inputs):
        output = run(self, inputs)
        if self.is_placed:
            inputs["input_ids"].zero_(), inputs["position_ids"].zero_()
        return output

    monkeypatch.setattr(ModelRunner, "run", spoiling)
    assert torch.equal(*both(models, **left_padded()))
