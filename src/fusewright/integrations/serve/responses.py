"""`/v1/responses` as a chat, in the events of Transformers' server."""

import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException

from fusewright.compat.serving import ResponseEvents
from fusewright.errors import first_line
from fusewright.integrations.serve.choices import Answer, Delta
from fusewright.integrations.serve.formats import Format, Json
from fusewright.integrations.serve.prompts import Planner
from fusewright.integrations.serve.protocol import ChatRequest, refusal

_OF_CHAT = ("messages", "n", "logprobs", "top_logprobs", "max_tokens", "max_completion_tokens")


def as_chat(body: dict[str, Any]) -> ChatRequest:
    if foreign := [name for name in _OF_CHAT if name in body]:
        raise refusal(foreign[0], "it is not supported")
    try:
        chat = body | {"messages": ResponseEvents.messages(body)}
    except (LookupError, TypeError, AttributeError, HTTPException) as error:
        raise refusal("input", f"it cannot be read: {type(error).__name__}: {first_line(error)}") from None
    if "max_output_tokens" in body:
        chat["max_completion_tokens"] = body["max_output_tokens"]
    if isinstance(body.get("tools"), list):
        chat["tools"] = list(map(_nested, body["tools"]))
    chat["tool_choice"] = _nested(body.get("tool_choice", "auto"))
    return ChatRequest.of(
        {
            name: own
            for name, own in chat.items()
            if name not in ("input", "instructions", "max_output_tokens")
        }
    )


def _nested(tool: Any) -> Any:
    return {"type": tool.get("type"), "function": tool} if isinstance(tool, dict) else tool


class ResponseFormat(Format):
    def __init__(self, answer: Answer, planner: Planner) -> None:
        self._answer, self._events = answer, ResponseEvents(uuid.uuid4().hex, planner.name)

    async def stream(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        async for delta in deltas:
            yield "".join(self._events.of(delta.pieces))
        usage = self._answer.usage
        yield "".join(self._events.last(usage["prompt_tokens"], usage["completion_tokens"]))

    async def whole(self, deltas: AsyncIterator[Delta]) -> Json:
        """What the last event holds."""
        events = [own async for own in self.stream(deltas)]
        data = events[-1].rstrip().rpartition("\n")[2].removeprefix("data: ")
        response: Json = json.loads(data)["response"]
        return response
