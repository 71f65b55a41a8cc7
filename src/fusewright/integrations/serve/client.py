"""The HTTP process's end of the engine."""

import asyncio
import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from fusewright.compat.noise import silence_libraries
from fusewright.errors import ModelError
from fusewright.integrations.serve.messages import EngineOptions, Failure, Job, Load, Ready, Token

Events = asyncio.Queue[Token | Failure]


class EngineClient:
    def __init__(self, pipe: Connection) -> None:
        """Waits until the engine is ready, or raises what has stopped it."""
        self._pipe, self._ids = pipe, itertools.count()
        self._queues: dict[str, Events] = {}
        self.load = Load(0, 0, 0.0)
        self.death: tuple[float, Exception] | None = None  # when, and why
        if isinstance(first := self._receive(), Exception):
            raise first
        self.ready: Ready = first

    @property
    def jobs(self) -> int:
        return len(self._queues)

    def listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._read)

    @contextlib.contextmanager
    def running(self, jobs: list[Job]) -> Iterator[tuple[list[str], Events]]:
        """Their ids, and what becomes of them. Leaving cancels the rest."""
        ids, events = [str(next(self._ids)) for _ in jobs], Events()
        try:
            for name, job in zip(ids, jobs, strict=True):
                if job.steps:
                    self._queues[name] = events
                    self._send(replace(job, id=name))
            self._fail_if_dead()
            yield ids, events
        finally:
            for name in ids:
                self.cancel(name)

    def cancel(self, job: str) -> None:
        if self._queues.pop(job, None) is not None:
            self._send(job)

    def _send(self, message: Job | str) -> None:
        with contextlib.suppress(ConnectionError):  # `_read` finds out why
            self._pipe.send(message)

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return ModelError("the engine's process has ended")

    def _read(self) -> None:
        if isinstance(message := self._receive(), Exception):
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
            self.death = (time.monotonic(), message)
            self._fail_if_dead()
        elif isinstance(message, Load):
            self.load = message
        else:
            self._route(message)

    def _route(self, events: list[Token | Failure]) -> None:
        for event in events:
            if (queue := self._queues.get(event.job)) is not None:
                queue.put_nowait(event)
                if isinstance(event, Failure) or event.finish_reason:
                    del self._queues[event.job]

    def _fail_if_dead(self) -> None:
        if self.death:
            self._route([Failure(job, str(self.death[1]), 503) for job in self._queues])


def _run_engine(options: EngineOptions, pipe: Connection) -> None:
    silence_libraries()
    from fusewright.integrations.serve.worker import run_worker

    run_worker(options, pipe)


@contextlib.contextmanager
def engine_process(options: EngineOptions) -> Iterator[EngineClient]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_engine, args=(options, theirs), name="engine")
    process.start()
    try:
        theirs.close()
        yield EngineClient(ours)
    finally:
        process.kill()
        process.join()
