"""Gives each sequence of a batch its token, by its own settings, seed and grammar."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from fusewright.integrations.serve.messages import Failure, Job, Logprobs, Token
from fusewright.integrations.serve.vocabulary import Vocabulary
from fusewright.runtime.request import start_copy

_COLDEST = 1e-5  # a lower temperature could overflow, and gives the best token anyway
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_MOST_ROWS = 64  # at a time, since the cache leaves little memory


class Sequence:
    """A job in the engine."""

    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self.job, self.position = job, job.start
        self._errors: dict[int, str] = {}  # by position, since a step may run past the sequence's end
        own = job.sampling
        changes_scores = own.temperature or own.penalizes or own.logit_bias or job.grammar
        self._is_plain = not (changes_scores or job.scores_prompt or job.logprobs is not None)
        self.ids = np.array(job.prompt + [0] * job.max_tokens * (not self._is_plain), np.int64)
        self.logprobs: dict[int, Logprobs] = {}  # by position, until they are sent
        self._matcher = vocabulary.matcher(job.grammar) if job.grammar else None
        self._matched = len(job.prompt)

    def needs_sampler(self, position: int) -> bool:
        return not self._is_plain and position < len(self.ids)

    def allowed(self, position: int) -> np.ndarray:
        """The grammar's bit for each token. An error ends the sequence at that position."""
        matcher: LLMatcher = self._matcher  # type: ignore[assignment]
        matcher.consume_tokens(self.ids[self._matched : position].tolist())
        self._matched, bits = position, np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            self._errors[position] = matcher.get_error().partition("\n")[0]
        return bits

    def accept(self, token: int) -> Token | Failure:
        job, position = self.job, self.position
        self.position += 1
        if position in self._errors:
            return Failure(job.id, f"the grammar could not be followed: {self._errors[position]}", 400)
        stops = position >= len(job.prompt) and token in job.stop_tokens
        reason = "stop" if stops else "length" if self.position == job.start + job.steps else None
        return Token(job.id, token, self.logprobs.pop(position, None), reason)


Row = tuple[Sequence, int]  # and the position of its new token


class Sampler:
    """A draw depends on the seed and the position alone, and so not on the other sequences of the batch."""

    def __init__(self) -> None:
        self._unread: list[tuple[list[Row], Callable[[], list[Tensor]]]] = []

    def overwrite(self, tokens: Tensor, logits: Tensor, rows: dict[int, Row]) -> None:
        """`tokens` are the likeliest, as plain rows need. It waits only for the step before."""
        special = [(index, row) for index, row in rows.items() if row[0].needs_sampler(row[1])]
        if special:
            self._read()
        for first in range(0, len(special), _MOST_ROWS):
            places, own = (list(part) for part in zip(*special[first : first + _MOST_ROWS], strict=True))
            index = _sent(places, logits)
            raw = logits[index].float()
            chosen = _tokens(raw, own)
            tokens[index] = chosen.to(tokens.dtype)
            for sequence, position in own:  # a step that was dropped may have left some
                sequence.logprobs.pop(position, None)
            self._unread.append((own, start_copy(chosen, *_logprobs(raw, chosen, own))))

    def accept(self, sequence: Sequence, token: int) -> Token | Failure:
        if sequence.job.logprobs is not None and sequence.position not in sequence.logprobs:
            self._read()
        return sequence.accept(token)

    def _read(self) -> None:
        while self._unread:
            rows, copies = self._unread.pop(0)
            for (sequence, position), token, *found in zip(rows, *map(Tensor.tolist, copies()), strict=True):
                sequence.ids[position] = token
                if (count := sequence.job.logprobs) is not None:
                    own, values, ids = found
                    sequence.logprobs[position] = Logprobs(own, list(zip(ids, values, strict=True))[:count])


def _sent(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """To the device of `like`, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (tensor.pin_memory() if like.is_cuda else tensor).to(like.device, non_blocking=True)


def _tokens(logits: Tensor, rows: list[Row]) -> Tensor:
    scores, settings = logits.clone(), [sequence.job.sampling for sequence, _ in rows]
    if biases := [(row, *item) for row, own in enumerate(settings) for item in own.logit_bias.items()]:
        *places, values = zip(*biases, strict=True)
        scores[tuple(_sent(places, logits))] += _sent(values, logits, logits.dtype)
    if any(own.penalizes for own in settings):
        scores = _penalized(scores, rows)
    if bits := {
        row: own.allowed(at)
        for row, (own, at) in enumerate(rows)
        if own.job.grammar and at >= len(own.job.prompt)
    }:
        packed, index = _sent(np.stack(list(bits.values())), logits), _sent(list(bits), logits)
        allowed = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        scores[index] = scores[index].masked_fill(allowed.flatten(1)[:, : scores.shape[1]] == 0, -math.inf)
    if any(own.temperature for own in settings):
        draws = [
            random.Random(f"{own.seed} {at}").getrandbits(24) / 2**24
            for own, (_, at) in zip(settings, rows, strict=True)
        ]
        columns = [
            (own.temperature, own.top_k, own.top_p, own.min_p, draw)
            for own, draw in zip(settings, draws, strict=True)
        ]
        tokens = choose(scores, _sent(columns, logits, logits.dtype).T)
    else:
        tokens = scores.argmax(1)
    forced = _sent([own.job.prompt[at] if at < len(own.job.prompt) else -1 for own, at in rows], logits)
    return forced.where(forced >= 0, tokens)


def _penalized(scores: Tensor, rows: list[Row]) -> Tensor:
    """As in vLLM: repetition counts the prompt too, and presence and frequency only the answer."""
    size, penalties = scores.shape[1], []
    held = np.full((len(rows), max(at for own, at in rows if own.job.sampling.penalizes)), size)
    for line, (sequence, position) in zip(held, rows, strict=True):
        own = sequence.job.sampling
        penalties.append((own.repetition_penalty, own.presence_penalty, own.frequency_penalty))
        if own.penalizes:
            line[:position] = sequence.ids[:position]
    ids, starts = _sent(held, scores), _sent([len(own.job.prompt) for own, _ in rows], scores)
    repetition, presence, frequency = _sent(penalties, scores, scores.dtype).T[:, :, None]
    in_answer = torch.arange(ids.shape[1], device=ids.device) >= starts[:, None]
    count = functools.partial(torch.scatter_add, scores.new_zeros(len(rows), size + 1), 1, ids)
    anywhere, answered = (count(own.to(scores.dtype))[:, :size] for own in (torch.ones_like(ids), in_answer))
    repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
    return repeated.where(anywhere > 0, scores) - frequency * answered - presence * (answered > 0)


def choose(scores: Tensor, settings: Tensor) -> Tensor:
    """A token for each row. `settings` are temperature, top-k, top-p, min-p and a draw from [0, 1)."""
    temperature, top_k, top_p, min_p, uniform = settings[:, :, None]
    probabilities = (scores / temperature.clamp_min(_COLDEST)).softmax(-1)
    ordered = probabilities.sort(descending=True).values
    ranks = torch.arange(scores.shape[1], device=scores.device)
    mass = ordered.where((ranks < top_k) | (top_k == 0), 0)
    mass = mass / mass.sum(-1, keepdim=True)
    in_nucleus = (mass.cumsum(-1) - mass < top_p) | (top_p == 1)
    count = (in_nucleus & (mass > 0) & (ordered >= min_p * ordered[:, :1])).sum(-1, keepdim=True)
    # In the vocabulary's order, so that two near-equal tokens that change places move no other's share.
    kept = probabilities.where(probabilities >= ordered.gather(1, (count - 1).clamp_min(0)), 0)
    totals = kept.cumsum(-1)
    drawn = ((totals > uniform * totals[:, -1:]) & (kept > 0)).byte().argmax(-1)
    return drawn.where(temperature[:, 0] > 0, scores.argmax(-1))


def _logprobs(logits: Tensor, tokens: Tensor, rows: list[Row]) -> list[Tensor]:
    if not (counts := [own.job.logprobs for own, _ in rows if own.job.logprobs is not None]):
        return []
    every = logits.log_softmax(1).nan_to_num(_LEAST_LOGPROB).clamp_min(_LEAST_LOGPROB)
    return [every.gather(1, tokens[:, None])[:, 0], *every.topk(min(max(counts), every.shape[1]))]
