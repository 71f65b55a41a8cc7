"""Answers one batch at a time through `generate()`, for a model that continuous batching cannot hold."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import first_line
from fusewright.integrations.serve.messages import Failure, Job, Load, Token
from fusewright.integrations.serve.sampler import Sampler, Sequence

_MOST_REQUESTS = 32  # each brings its own cache, and nothing bounds their memory but this
_WARM_UP_TOKENS = 32


class BatchEngine:
    """The jobs that came during one batch form the next. One with an image goes alone."""

    def __init__(
        self, model: Any, max_requests: int, context: int, send: Callable[[list[Token | Failure]], None]
    ) -> None:
        """Compiles for one request and for several, with padding and without, and starts."""
        self._model, self._most, self.context, self._send = (
            model,
            min(max_requests, _MOST_REQUESTS),
            context,
            send,
        )
        self._waiting: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._live: set[str] = set()
        self._batch: list[Sequence] = []
        self._sampler = Sampler()
        for lengths in ([_WARM_UP_TOKENS], [_WARM_UP_TOKENS] * 2, [_WARM_UP_TOKENS, _WARM_UP_TOKENS // 2]):
            self._generate([Job([1] * length, 2) for length in lengths])
        self._thread = threading.Thread(target=self._answer_batches, name="batches", daemon=True)
        self._thread.start()

    def add(self, sequence: Sequence) -> None:
        self._live.add(sequence.job.id)
        self._waiting.put(sequence)

    def cancel(self, job: str) -> None:
        self._live.discard(job)

    def load(self) -> Load:
        if not self._thread.is_alive():
            raise RuntimeError("the engine's thread has ended")
        running = len(self._rows())
        return Load(running, len(self._live) - running, 0.0)

    def stop(self) -> None:
        self._live.clear()
        self._waiting.put(None)

    def _rows(self) -> dict[int, Sequence]:
        return {index: own for index, own in enumerate(self._batch) if own.job.id in self._live}

    def _answer_batches(self) -> None:
        while first := self._waiting.get():
            taken = [first]
            while len(taken) < self._most and not self._waiting.empty():
                if (sequence := self._waiting.get()) is None:
                    return
                taken.append(sequence)
            for batch in (
                [own for own in taken if not own.job.media],
                *([own] for own in taken if own.job.media),
            ):
                self._answer([own for own in batch if own.job.id in self._live])

    def _answer(self, batch: list[Sequence]) -> None:
        self._batch = batch
        try:
            if batch:
                self._generate(
                    [own.job for own in batch],
                    logits_processor=[self._draw],
                    stopping_criteria=[self._are_done],
                    streamer=self,
                )
        except Exception as error:  # the next batch may succeed, unless this has broken the GPU's context
            message = f"{type(error).__name__}: {first_line(error)}"
            self._publish([Failure(own.job.id, message) for own in self._rows().values()])
            torch.get_device_module(self._model.device).synchronize()
        self._batch = []

    def _generate(self, jobs: list[Job], **callbacks: Any) -> None:
        longest, device = max(job.start for job in jobs), self._model.device
        ids = torch.tensor([job.prompt[:1] * (longest - job.start) + job.prompt[: job.start] for job in jobs])
        mask = torch.arange(longest) >= torch.tensor([longest - job.start for job in jobs])[:, None]
        media = {name: torch.from_numpy(own).to(device) for name, own in jobs[0].media.items()}
        self._model.generate(
            ids.to(device),
            attention_mask=mask.long().to(device),
            max_new_tokens=max(job.steps for job in jobs),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=None,
            **{
                name: own.to(self._model.dtype) if own.is_floating_point() else own
                for name, own in media.items()
            },
            **callbacks,
        )

    def _draw(self, _: Tensor, scores: Tensor) -> Tensor:
        tokens = scores.argmax(1)
        self._sampler.overwrite(
            tokens, scores, {index: (own, own.position) for index, own in self._rows().items()}
        )
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def _are_done(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([own.job.id not in self._live for own in self._batch]).to(
            ids.device, non_blocking=True
        )

    def put(self, tokens: Tensor) -> None:
        """As `generate`'s streamer, which is first given the prompts."""
        if tokens.dim() == 1:
            self._publish(
                [self._sampler.accept(own, int(tokens[index])) for index, own in self._rows().items()]
            )

    def end(self) -> None:
        pass

    def _publish(self, events: list[Token | Failure]) -> None:
        self._live -= {own.job for own in events if isinstance(own, Failure) or own.finish_reason}
        self._send(events)
