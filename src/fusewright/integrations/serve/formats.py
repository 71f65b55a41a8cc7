"""Answers in OpenAI's formats for chat and for completions."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from transformers.cli.serving.utils import ReasoningText, ToolCall

from fusewright.integrations.serve.choices import Answer, Delta, Scored
from fusewright.integrations.serve.prompts import Planner

Json = dict[str, Any]


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Format(ABC):
    @abstractmethod
    def __init__(self, answer: Answer, planner: Planner) -> None: ...

    @abstractmethod
    def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]: ...

    @abstractmethod
    async def whole(self, deltas: AsyncIterator[Delta]) -> Json: ...


class CompletionFormat(Format):
    prefix, objects = "cmpl", ("text_completion", "text_completion")  # whole, and streamed

    def __init__(self, answer: Answer, planner: Planner) -> None:
        self._answer, self._vocabulary = answer, planner.vocabulary
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": planner.name,
        }

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        head = self._head | {"object": self.objects[1]}
        async for delta in deltas:
            yield event(head | {"choices": [self._choice(delta, is_whole=False)]})
        if self._answer.plan.request.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": self._answer.usage})
        yield "data: [DONE]\n\n"

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        joined = [Delta(index) for index in range(len(self._answer.choices))]
        async for delta in deltas:
            own = joined[delta.index]
            own.pieces += delta.pieces
            own.scored += delta.scored
            own.finish_reason = delta.finish_reason
        choices = [self._choice(own, is_whole=True) for own in joined]
        return self._head | {"object": self.objects[0], "choices": choices, "usage": self._answer.usage}

    def _choice(self, delta: Delta, *, is_whole: bool) -> Json:
        asked = self._answer.plan.jobs[delta.index].logprobs is not None
        logprobs = self._logprobs(delta.scored) if asked else None
        return {
            "index": delta.index,
            **self._content(delta, is_whole),
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        return {"text": "".join(delta.pieces)}

    def _logprobs(self, scored: list[Scored]) -> Json:
        """A token's own is always among its alternatives."""
        text = self._vocabulary.text_of
        return {
            "tokens": [text(own.token) for own in scored],
            "token_logprobs": [own.logprobs and own.logprobs.own for own in scored],
            "top_logprobs": [
                own.logprobs
                and {
                    text(token): value
                    for token, value in [(own.token, own.logprobs.own), *own.logprobs.top[::-1]]
                }
                for own in scored
            ],
            "text_offset": [own.offset for own in scored],
        }


class ChatFormat(CompletionFormat):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, answer: Answer, planner: Planner) -> None:
        super().__init__(answer, planner)
        self._calls: Counter[int] = Counter()  # by choice, once it has begun

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        message: Json = {} if delta.index in self._calls else {"role": "assistant"}
        self._calls[delta.index] += 0
        calls = [self._call(own, delta.index, is_whole) for own in delta.pieces if isinstance(own, ToolCall)]
        text = "".join(own for own in delta.pieces if type(own) is str)
        reasoning = "".join(own for own in delta.pieces if isinstance(own, ReasoningText))
        message["content"] = text or (None if calls else "")
        message |= {
            name: own for name, own in (("reasoning_content", reasoning), ("tool_calls", calls)) if own
        }
        return {"message" if is_whole else "delta": message}

    def _call(self, call: ToolCall, choice: int, is_whole: bool) -> Json:
        place = {} if is_whole else {"index": self._calls[choice]}
        self._calls[choice] += 1
        return place | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(call)}

    def _logprobs(self, scored: list[Scored]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {
                "token": self._vocabulary.text_of(token),
                "logprob": value,
                "bytes": list(self._vocabulary.bytes_of(token)),
            }

        found = [(own.token, own.logprobs) for own in scored if own.logprobs]
        return {
            "content": [
                entry(token, own.own) | {"top_logprobs": [entry(*top) for top in own.top]}
                for token, own in found
            ]
        }
