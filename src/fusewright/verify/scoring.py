"""A model's predictions for each token of a text, and how far two sets of them are apart."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.dtypes import PLAIN_DTYPES


@dataclass(frozen=True)
class Sample:
    windows: Tensor  # of tokens
    steps: int  # how many of each window's last predictions come from decoding

    @property
    def prompt(self) -> int:
        return self.windows.shape[1] - 1 - self.steps


@dataclass(frozen=True)
class Score:
    """Against the predictions of another run."""

    perplexity: float
    prefill_kl: float
    decode_kl: float
    top1: float


def score(predictions: Tensor, reference: Tensor, sample: Sample) -> Score:
    pairs = zip(predictions, reference, strict=True)
    kl = torch.stack([_divergence(own.double(), other.double()) for own, other in pairs])
    return Score(
        perplexity=float(F.nll_loss(predictions.flatten(0, 1), sample.windows[:, 1:].flatten()).exp()),
        prefill_kl=float(kl[:, : sample.prompt].mean()),
        decode_kl=float(kl[:, sample.prompt :].mean()),
        top1=float((predictions.argmax(-1) == reference.argmax(-1)).float().mean()),
    )


def _divergence(own: Tensor, other: Tensor) -> Tensor:
    """A token that the reference rules out adds nothing."""
    return (other.exp() * (other - own)).where(other != -torch.inf, 0).sum(-1)


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits[0].float().log_softmax(-1).cpu()


@torch.no_grad()
def predict(model: Any, sample: Sample) -> Tensor:
    """Log-probabilities as `[windows, tokens, vocabulary]`, from one call for each window."""
    rows = sample.windows[:, None, :-1].to(model.device)
    return torch.stack([_log_probabilities(model(row, use_cache=False).logits) for row in rows])


def predict_by_generating(model: Any, sample: Sample) -> Tensor:
    """The same from `generate`, which is held to the text, so that prefill and decode run as in use."""
    return torch.stack([_generated(model, row[None].to(model.device), sample) for row in sample.windows])


def _generated(model: Any, row: Tensor, sample: Sample) -> Tensor:
    def force(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, row[:, ids.shape[1], None], 1.0)

    chunks: list[Tensor] = []
    prompt = row[:, : sample.prompt]
    every_logit = {"logits_to_keep": 0} if "logits_to_keep" in model.forward.__signature__.parameters else {}
    with model.register_forward_hook(lambda _, __, output: chunks.append(_log_probabilities(output.logits))):
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=sample.steps + 1,
            do_sample=False,
            num_beams=1,
            pad_token_id=0,
            eos_token_id=None,
            logits_processor=[force],
            **every_logit,
        )
    return torch.cat(chunks)


@contextlib.contextmanager
def computing_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Each layer's weights are cast only while it runs, so the model needs little more memory."""
    stored: dict[Tensor, Tensor] = {}

    def cast(module: nn.Module, _: Any) -> None:
        for weight in module.parameters():
            if weight.dtype in PLAIN_DTYPES:
                stored[weight], weight.data = weight.data, weight.data.to(dtype)

    def restore(*_: Any) -> None:
        while stored:
            weight, data = stored.popitem()
            weight.data = data

    with contextlib.ExitStack() as hooks:
        for module in _layers(model):
            hooks.enter_context(module.register_forward_pre_hook(cast))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList):
        yield from module
    elif list(module.parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)
