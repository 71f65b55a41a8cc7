"""The server's parts, without a server: fields, sampling and stop strings."""

import json

import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fusewright.compat.batching import IS_KNOWN_ENGINE

if not IS_KNOWN_ENGINE:
    pytest.skip("needs a newer Transformers", allow_module_level=True)

from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.utils import ReasoningText

from fusewright.integrations.serve.fields import honored
from fusewright.integrations.serve.sampler import choose
from fusewright.integrations.serve.stops import StopFilter

CHAT = ChatCompletionHandler._valid_params_class.__mutable_keys__
ASKED = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logprobs", True),
        ("logprobs", 0),
        ("n", 2),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        ("frequency_penalty", 0.5),
        ("presence_penalty", 0.5),
        ("repetition_penalty", 1.2),
        ("logit_bias", {"5": 100}),
        ("echo", True),
        ("reasoning_effort", "low"),
        ("no_such_field", 1),
        ("prompt", "of another route"),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", "high"),
        ("seed", "x"),
        ("stop", [""]),
        ("stop", 3),
        ("messages", None),
        ("generation_config", "["),
        ("generation_config", '{"num_beams": 2}'),
        ("generation_config", '{"top_k": "many"}'),
    ],
)
def test_a_field_that_cannot_be_honored_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        honored(ASKED | {name: value}, CHAT)


def test_values_that_ask_for_nothing_are_accepted():
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "repetition_penalty": 1.0, "stop": None}
    unwanted = {"user": "me", "tool_choice": "none", "tools": [{}], "ignore_eos": True}
    expected = ASKED | {"generation_config": json.dumps({"eos_token_id": -1})}
    assert honored(ASKED | neutral | unwanted, CHAT) == expected


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ((1.5, 0, 1.0, 0.0), []),
        ((0.7, 5, 0.9, 0.0), [TopKLogitsWarper(5), TopPLogitsWarper(0.9)]),
        ((1.0, 0, 0.0, 0.0), [TopKLogitsWarper(1)]),
        ((2.0, 0, 1.0, 0.3), [MinPLogitsWarper(0.3)]),
    ],
)
def test_tokens_are_drawn_as_transformers_would(settings, warpers):
    scores, draws = torch.randn(1, 20) * 2, 2000
    scores[0, 3] = -torch.inf
    evenly = (torch.arange(draws) + 0.5) / draws
    chosen = choose(
        scores.expand(draws, -1), torch.cat([torch.tensor(settings)[:, None].expand(4, draws), evenly[None]])
    )
    expected = LogitsProcessorList(warpers)(None, scores / settings[0]).softmax(-1)[0]
    torch.testing.assert_close(chosen.bincount(minlength=20) / draws, expected, atol=1 / draws, rtol=0)


def test_a_greedy_row_stays_greedy_beside_a_sampling_one():
    scores = torch.randn(2, 50)
    chosen = choose(scores, torch.tensor([[0, 0, 1, 0, 0.99], [100, 0, 1, 0, 0.999]]).T)
    assert chosen.tolist() == [scores[0].argmax(), 49]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected", "stopped"),
    [
        (["one, tw", "o, three"], ["two"], ["one, ", None], True),
        (["a", "a", "ab", "c"], ["aab", "zz"], ["a", None], True),
        (["one, tw", "elve", " t"], ["two"], ["one, ", "twelve", " ", "t", None], False),
        (["bc a"], ["a", "c"], ["b", None], True),
        (
            [ReasoningText("so t"), "wo"],
            ["two"],
            [ReasoningText("so "), ReasoningText("t"), "wo", None],
            False,
        ),
    ],
)
def test_a_stream_ends_before_its_stop_string(pieces, stops, expected, stopped):
    items, ends = [], []
    queue = StopFilter(items.append, stops, lambda: ends.append(None))
    for piece in [*pieces, None]:
        queue.put_nowait(piece)
    assert [(type(item), item) for item in items] == [(type(item), item) for item in expected]
    assert len(ends) == stopped
