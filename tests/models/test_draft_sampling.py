"""Sampling with drafts has the model's own distribution. A chi-squared test, with fixed seeds."""

import itertools

import pytest
import torch

import fusewright as fw
from fusewright.runtime.speculation import accept
from tests.support.drafts import run_ahead, similar_model, uncompiled, vary_drafts
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_model

SIZES = {"vocab_size": 4, "num_hidden_layers": 1, "pad_token_id": None}
PROMPT, NEW, TEMPERATURE = [1, 2, 3, 0, 1, 2, 1, 3], 4, 0.8
CALLS, BATCH = 500, 2
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def models():
    stock, model = (tiny_model("qwen3", torch.float32, **SIZES) for _ in range(2))
    return stock, *(fw.optimize(own, FAST_KERNELS) for own in (model, similar_model(noise=0.08, **SIZES)))


@pytest.fixture(autouse=True)
def fresh_inference_state(monkeypatch):
    run_ahead(monkeypatch)
    vary_drafts(monkeypatch, (2,))
    with torch.no_grad():
        yield


def p_value(stock, model, calls=CALLS, **options):
    """Of the counts of whole continuations. Those too rare to count are pooled."""
    texts = torch.tensor([[*PROMPT, *new] for new in itertools.product(range(4), repeat=NEW)], device=DEVICE)
    logs = (stock(texts).logits[:, -NEW - 1 : -1] / TEMPERATURE).log_softmax(-1)
    expected = logs.gather(2, texts[:, -NEW:, None]).sum((1, 2)).exp() * calls * BATCH
    torch.manual_seed(0)
    observed, accepted = torch.zeros_like(expected), 0
    for _ in range(calls):
        drawn = model.generate(
            texts[:BATCH, :-NEW], max_new_tokens=NEW, do_sample=True, temperature=TEMPERATURE, **options
        )
        observed += (drawn[:, None] == texts).all(2).sum(0)
        accepted += model.generate.drafts.accepted
    assert accepted > calls / 10
    is_common = expected >= 5
    observed, expected = (torch.cat([x[is_common], x[~is_common].sum(0, True)]) for x in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic.cpu() / 2))


@pytest.mark.parametrize(
    "drafter", ["assistant", *(pytest.param(own, marks=pytest.mark.slow) for own in ("lookup", "by token"))]
)
def test_sampled_text_has_the_target_s_distribution(models, drafter):
    stock, model, assistant = models
    options = {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else {"assistant_model": assistant}
    options |= {"logits_processor": [lambda ids, scores: scores]} if drafter == "by token" else {}
    with uncompiled(model, assistant):
        assert p_value(stock, model, **options) > SIGNIFICANCE


def resampling_from_the_target(target, drafted, tokens):
    """It accepts by the right ratio, but forgets to take the draft's share out of what it draws instead."""
    stays = (target / drafted).gather(-1, tokens[..., None]).clamp_max(1)
    return (target * (1 - stays)).scatter_add(-1, tokens[..., None], stays)


def test_a_wrong_acceptance_rule_is_caught(models, monkeypatch):
    stock, model, assistant = models
    monkeypatch.setattr(accept, "given_draft", resampling_from_the_target)
    with uncompiled(model, assistant):
        assert p_value(stock, model, assistant_model=assistant) < SIGNIFICANCE


@pytest.mark.parametrize("drafted", [[0.5, 0.3, 0.2, 0], [0, 0, 0.1, 0.9], [0.1, 0.6, 0, 0.3]])
def test_the_rule_averages_to_the_target_exactly(drafted):
    target, drafted = torch.tensor([0.1, 0.6, 0, 0.3]), torch.tensor(drafted)
    given = accept.given_draft(target.expand(4, 4), drafted.expand(4, 4), torch.arange(4))
    assert torch.allclose(drafted @ given, target) and torch.allclose(given.sum(1), torch.ones(4))
    assert torch.isclose(drafted @ given.diagonal(), torch.minimum(target, drafted).sum())


def test_a_seed_gives_the_same_text_again(models):
    _, model, assistant = models
    options = {"max_new_tokens": 40, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2}
    texts = []
    with uncompiled(model, assistant):
        for _ in range(2):
            torch.manual_seed(1)
            texts.append(
                model.generate(torch.tensor([PROMPT], device=DEVICE), assistant_model=assistant, **options)
            )
    assert torch.equal(*texts)
