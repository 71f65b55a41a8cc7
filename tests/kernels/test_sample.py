import math

import pytest
import torch
from transformers import generation

from fusewright.ops.sample.launch import run_sample
from fusewright.ops.sample.spec import SampleSpec, Settings
from tests.support.environment import DEVICE
from tests.support.numerics import randn

SETTINGS = [
    Settings(),
    Settings(1.3, 0.7, 20, 0.8),
    Settings(top_k=1),
    Settings(top_k=200, temperature=5),
    Settings(0.8, top_p=0.2),
    Settings(top_p=0),
    Settings(1.1, 2.0, 50, 0.9, 0.6),
    Settings(min_p=0.5),
]


def operands(settings, vocabulary, rows, dtype=torch.bfloat16):
    """The first row has few distinct values, and the second few tokens that are not ruled out."""
    logits = randn(rows, vocabulary, dtype=dtype) * 2 - 5 * (torch.arange(rows, device=DEVICE)[:, None] % 3)
    logits[0], logits[1, 7:] = logits[0].round(), -math.inf
    noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
    return logits, noise, randn(rows, vocabulary) > 0, torch.tensor(settings, device=DEVICE)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_definition_draws_what_transformers_does(settings):
    logits, _, seen, held = operands(settings, 5000, 64)
    seen[:] = seen[0].clone()
    processors = [
        generation.RepetitionPenaltyLogitsProcessor(float(settings.penalty)),
        generation.TemperatureLogitsWarper(float(settings.temperature)),
        generation.TopKLogitsWarper(settings.top_k or 5000),
        generation.TopPLogitsWarper(settings.top_p),
        generation.MinPLogitsWarper(settings.min_p),
    ]
    scores = generation.LogitsProcessorList(processors)(seen[0].nonzero().T.expand(64, -1), logits.float())
    torch.manual_seed(1)
    expected = torch.multinomial(scores.softmax(1), 1)
    torch.manual_seed(1)
    (actual,) = SampleSpec().reference(logits, torch.empty_like(scores).exponential_(), seen, held)
    # Transformers leaves open which of a tie top-p drops.
    assert (actual == expected).float().mean() > 0.9 if settings.top_p < 1 else torch.equal(actual, expected)
    assert (scores.gather(1, actual) > -math.inf).float().mean() > 0.9


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("vocabulary", "dtype"), [(96, torch.float32), (17001, torch.bfloat16)])
def test_the_kernel_draws_the_same_tokens(target, settings, vocabulary, dtype):
    given = operands(settings, vocabulary, 4 if DEVICE.type == "cpu" else 64, dtype)
    assert torch.equal(run_sample(SampleSpec(), target, *given)[0], SampleSpec().reference(*given)[0])


@pytest.mark.parametrize("penalizes", [False, True])
def test_greedy_takes_the_first_of_the_best(target, penalizes):
    logits, _, seen, settings = operands(Settings(1.5), 17001, 5)
    logits[3], logits[4, 9000] = -math.inf, math.nan
    given = (logits, None, seen if penalizes else None, settings)
    assert torch.equal(run_sample(SampleSpec(), target, *given)[0], SampleSpec().reference(*given)[0])


def test_top_k_finds_tokens_that_share_a_lane(target):
    logits, noise, _, settings = operands(Settings(top_k=2), 2**14, 4)
    logits[:, 0:9000:4096] = torch.tensor([31.0, 30.0, 30.5], device=DEVICE)
    noise[:, 0:9000:4096] = torch.tensor([1.0, 1e-9, 1e-3], device=DEVICE)
    assert run_sample(SampleSpec(), target, logits, noise, None, settings)[0].flatten().tolist() == [8192] * 4
