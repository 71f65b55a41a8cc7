"""Answers one batch at a time through `generate()`, for a model that continuous batching cannot hold."""

import queue
import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.utils import GenerateRunner

from fusewright.errors import first_line
from fusewright.integrations.serve.sampler import choose, sampling_of, settings_row

MOST_REQUESTS = 32  # each brings its own recurrent state, and nothing bounds their memory but this
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


@dataclass
class Request:
    id: int
    prompt: list[int]
    sampling: dict[str, Any]
    max_new_tokens: int
    stop_tokens: list[int]
    stream: bool
    tokens: list[int] = field(default_factory=list)
    is_done: bool = False


class BatchRunner(GenerateRunner):
    """The requests that came during one batch form the next. One with an image goes alone."""

    def __init__(
        self, model: Any, processor: Any, send_results: Any, max_requests: int = MOST_REQUESTS
    ) -> None:
        super().__init__(model, processor, send_results)
        self._waiting: queue.Queue[Request] = queue.Queue()
        self._max_requests = min(max_requests, MOST_REQUESTS)
        threading.Thread(target=self._answer_batches, name="batches", daemon=True).start()

    def generate(self, request_id: int, inputs: Any, generation_kwargs: dict[str, Any], stream: bool) -> None:
        if not inputs.keys() <= _TEXT_INPUTS:
            super().generate(request_id, inputs, generation_kwargs, stream)
            return
        given = generation_kwargs
        sampling = sampling_of(given, given.get("seed", secrets.randbits(64)), self.model.generation_config)
        stops = given["eos_token_id"] if isinstance(given["eos_token_id"], list) else [given["eos_token_id"]]
        prompt = inputs["input_ids"][0].tolist()
        self.count_tokens(prompt=len(prompt))
        self.unfinished_request_ids.add(request_id)
        self._waiting.put(Request(request_id, prompt, sampling, given["max_new_tokens"], stops, stream))

    def finish(self, request: Request, result: Any) -> None:
        request.is_done = True
        with self.lock:
            self.unfinished_request_ids.discard(request.id)
            self.cancelled_request_ids.discard(request.id)
        self.send_results([], [], [(request.id, result)])

    def _answer_batches(self) -> None:
        while True:
            requests = [self._waiting.get()]
            while len(requests) < self._max_requests and not self._waiting.empty():
                requests.append(self._waiting.get())
            try:
                generate_batch(self.model, requests, _Delivery(self, requests))
            except Exception as error:  # the next batch may still succeed
                for request in (request for request in requests if not request.is_done):
                    self.finish(request, RuntimeError(f"{type(error).__name__}: {first_line(error)}"))


class _Delivery:
    """A streamer that gives each request its own tokens, and answers it as soon as it ends."""

    def __init__(self, runner: BatchRunner, requests: list[Request]) -> None:
        self._runner, self._requests = runner, requests

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() > 1:  # the prompts
            return
        for request, token in zip(self._requests, tokens.tolist(), strict=True):
            if request.is_done:
                continue
            request.tokens.append(token)
            self._runner.count_tokens(generated=1)
            if request.stream:
                self._runner.send_results([request.id], [token], [])
            is_last = token in request.stop_tokens or len(request.tokens) == request.max_new_tokens
            if is_last or request.id in self._runner.cancelled_request_ids:
                self._runner.finish(request, None if request.stream else request.tokens)

    def end(self) -> None:
        pass


def generate_batch(model: Any, requests: list[Request], streamer: Any = None) -> None:
    """A prompt is padded with its own first token, which no penalty then tells from the prompt."""
    longest, device = max(len(request.prompt) for request in requests), model.device
    padding = [longest - len(request.prompt) for request in requests]
    ids = torch.tensor(
        [own.prompt[:1] * count + own.prompt for own, count in zip(requests, padding, strict=True)]
    )
    mask = torch.arange(longest) >= torch.tensor(padding)[:, None]

    def draw(so_far: Tensor, scores: Tensor) -> Tensor:
        if not any(request.sampling for request in requests):
            return scores
        rows = [
            settings_row(own.sampling, so_far.shape[1] - count)
            for own, count in zip(requests, padding, strict=True)
        ]
        chosen = choose(scores, torch.tensor(rows).T.to(device, non_blocking=True))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def are_done(*_: Any, **__: Any) -> Tensor:
        return torch.tensor([request.is_done for request in requests]).to(device, non_blocking=True)

    model.generate(
        ids.to(device),
        attention_mask=mask.long().to(device),
        max_new_tokens=max(request.max_new_tokens for request in requests),
        logits_processor=[draw],
        stopping_criteria=[are_done],
        streamer=streamer,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
    )


def warm_up(model: Any, length: int) -> None:
    """Compiles for one request and for several, with padding and without."""
    for lengths in ([length], [length, length], [length, length // 2]):
        generate_batch(model, [Request(0, [1] * own, {}, 2, [], False) for own in lengths])
