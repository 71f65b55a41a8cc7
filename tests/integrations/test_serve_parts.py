"""The server's parts, without a server: sampling and stop strings."""

import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tests.support.servers  # noqa: F401  # skips without the server's libraries

# isort: split
from transformers.cli.serving.utils import ReasoningText

from fusewright.integrations.serve.sampler import choose
from fusewright.integrations.serve.stops import StopFilter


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
        (["one, tw", "o, three"], ["two"], ["one, "], True),
        (["a", "a", "ab", "c"], ["aab", "zz"], ["a"], True),
        (["one, tw", "elve", " t"], ["two"], ["one, ", "twelve", " ", "t"], False),
        (["bc a"], ["a", "c"], ["b"], True),
        (
            [ReasoningText("so t"), "wo"],
            ["two"],
            [ReasoningText("so "), ReasoningText("t"), "wo"],
            False,
        ),
    ],
)
def test_a_stream_ends_before_its_stop_string(pieces, stops, expected, stopped):
    own = StopFilter(stops)
    items = [
        item for piece in [*pieces, None] for item in own.passed([piece] if piece else [], is_last=not piece)
    ]
    assert [(type(item), item) for item in items] == [(type(item), item) for item in expected]
    assert own.has_stopped == stopped
