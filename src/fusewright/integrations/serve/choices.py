"""Turns a job's tokens into text, reasoning and tool calls. Streamed and whole answers share it."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers.cli.serving.utils import ToolCall, build_response_parser, response_events_to_chunks

from fusewright.integrations.serve.client import EngineClient
from fusewright.integrations.serve.messages import Failure, Logprobs, Token
from fusewright.integrations.serve.metrics import Metrics
from fusewright.integrations.serve.prompts import Plan, Planner
from fusewright.integrations.serve.protocol import ApiError, ChatRequest
from fusewright.integrations.serve.stops import StopFilter

_CONTEXT = 8  # of the prompt's tokens, by which a tokenizer decides on a leading space


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None  # the prompt's first has none
    offset: int  # in the text


@dataclass
class Delta:
    index: int
    pieces: list[Any] = field(default_factory=list)  # each a `str`, `ReasoningText` or `ToolCall`
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    def __init__(self, plan: Plan, index: int, planner: Planner) -> None:
        job, request, tokenizer = plan.jobs[index], plan.request, planner.vocabulary.tokenizer
        self.job, self.generated, self._position, self._plan = job, 0, job.start, plan
        self._tokenizer, self._stops, self._calls = tokenizer, StopFilter(request.stop), 0
        self._most_calls = 1 if isinstance(request, ChatRequest) and not request.parallel_tool_calls else None
        is_chat, self._delta = isinstance(request, ChatRequest), Delta(index, plan.echoes[index : index + 1])
        self._decoder = DecodeStream(
            [] if is_chat else job.prompt[: job.start][-_CONTEXT:], skip_special_tokens=True
        )
        self._offset = (
            len(tokenizer.decode(job.prompt[: job.start], skip_special_tokens=True))
            if job.logprobs is not None and not is_chat
            else 0
        )
        self._delta.scored += [Scored(job.prompt[0], None, 0)] * job.scores_prompt
        parses = is_chat and not job.grammar
        self._parser = (
            build_response_parser(tokenizer, planner.config, job.prompt, plan.tools) if parses else None
        )
        self._unparsed = ""  # the text since the last piece

    def feed(self, token: Token) -> Delta | None:
        delta, is_prompt, reason = self._delta, self._position < len(self.job.prompt), token.finish_reason
        self._position, self.generated = self._position + 1, self.generated + (not is_prompt)
        delta.scored += [Scored(token.id, token.logprobs, self._offset)] if token.logprobs else []
        text = (
            "" if reason == "stop" else self._decoder.step(self._tokenizer.backend_tokenizer, token.id) or ""
        )
        self._offset += len(text)
        pieces = [] if is_prompt else self._pieces(token.id, text, reason)
        for piece in self._stops.passed(pieces, is_last=bool(reason)):
            if self._calls != self._most_calls:
                delta.pieces.append(piece)
                self._calls += isinstance(piece, ToolCall)
        reason = "stop" if self._stops.has_stopped or self._calls == self._most_calls else reason
        if is_prompt and not reason:
            return None
        return self.taken("tool_calls" if self._calls and reason == "stop" else reason)

    def taken(self, finish_reason: str | None) -> Delta:
        delta, self._delta = self._delta, Delta(self._delta.index)
        delta.finish_reason = finish_reason
        return delta

    def _pieces(self, token: int, text: str, reason: str | None) -> list[Any]:
        """What cannot be read as a call, such as one that was cut off, is given as text."""
        self._unparsed += text
        if self._plan.is_call and not reason:
            return []
        pieces: list[Any] = [self._unparsed]
        if self._plan.is_call and reason == "stop":
            call = json.loads(self._unparsed)
            pieces = [ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False))]
        elif self._parser:
            parsed: list[Any] = []
            try:
                parsed += response_events_to_chunks(self._parser.feed([token]))
                pieces = parsed + (response_events_to_chunks(self._parser.finalize()[1]) if reason else [])
            except (ValueError, RuntimeError, LookupError, TypeError):
                self._parser, pieces = None, parsed or pieces
        self._unparsed = "" if pieces else self._unparsed
        return pieces


class Answer:
    """All the choices of one request."""

    def __init__(self, plan: Plan, planner: Planner) -> None:
        self.plan, self.choices = plan, [Choice(plan, index, planner) for index in range(len(plan.jobs))]

    @property
    def usage(self) -> dict[str, int]:
        prompt = sum(len(job.prompt) for job in self.plan.jobs[:: self.plan.request.n])
        answered = sum(choice.generated for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": answered, "total_tokens": prompt + answered}

    async def deltas(self, engine: EngineClient, metrics: Metrics, arrival: float) -> AsyncIterator[Delta]:
        """Closing it cancels the jobs. Raises `ApiError`."""
        with engine.running(self.plan.jobs) as (ids, events):
            running = {
                name: (own, metrics.timer(own.job, arrival))
                for name, own in zip(ids, self.choices, strict=True)
                if own.job.steps
            }
            for choice in (own for own in self.choices if not own.job.steps):
                yield choice.taken("length")
            while running:
                if (event := await events.get()).job not in running:
                    continue
                if isinstance(event, Failure):
                    raise ApiError(event.message, status=event.status)
                choice, timer = running[event.job]
                if (delta := choice.feed(event)) is None:
                    continue
                timer.note(choice.generated, delta.finish_reason)
                if delta.finish_reason:
                    del running[event.job]
                    engine.cancel(event.job)
                yield delta
