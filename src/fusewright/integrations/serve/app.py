"""The HTTP routes, with their key and limits."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fusewright.integrations.serve import responses
from fusewright.integrations.serve.choices import Answer, Delta
from fusewright.integrations.serve.client import EngineClient
from fusewright.integrations.serve.formats import ChatFormat, CompletionFormat, Format, event
from fusewright.integrations.serve.metrics import Metrics
from fusewright.integrations.serve.prompts import Planner
from fusewright.integrations.serve.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    fields_of,
    refusal,
)


@dataclass(frozen=True)
class Limits:
    api_keys: Sequence[str]
    body_bytes: int
    sequences: int  # that run or wait


class Api:
    def __init__(self, engine: EngineClient, planner: Planner, limits: Limits) -> None:
        self._engine, self._planner, self._limits = engine, planner, limits
        self._metrics, self._started = Metrics(planner.name, engine), int(time.time())
        self._tokenizing = ThreadPoolExecutor(1, "tokenizer")  # a tokenizer's settings are not thread-safe
        self._admitted = 0

    def app(self) -> Starlette:
        @contextlib.asynccontextmanager
        async def lifespan(_: Any) -> AsyncIterator[None]:
            self._engine.listen()
            yield

        generating = {
            "chat/completions": (ChatRequest.of, self._planner.chat, ChatFormat),
            "completions": (CompletionRequest.of, self._planner.completion, CompletionFormat),
            "responses": (responses.as_chat, self._planner.chat, responses.ResponseFormat),
        }
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._exposition),
            Route("/v1/models", self._models),
            *(
                Route(f"/v1/{path}", _Endpoint(self._generate, *own), methods=["POST"])
                for path, own in generating.items()
            ),
        ]
        handlers: Any = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)

    async def _health(self, _: Request) -> Response:
        self._require_engine()
        return JSONResponse({"status": "ok"})

    async def _exposition(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._require_key(request)
        model = {
            "id": self._planner.name,
            "object": "model",
            "created": self._started,
            "owned_by": "fusewright",
        }
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": self._planner.context}]})

    async def _generate(
        self, request: Request, send: Send, parse: Any, plan: Any, kind: type[Format]
    ) -> None:
        self._require_key(request)
        self._require_engine()
        with self._admitting(0):
            body, arrival = await self._body(request), time.monotonic()
        asked = parse(fields_of(body))
        if asked.model not in (None, self._planner.name):
            raise ApiError(f"model: only {self._planner.name} is served", "model", 404, "model_not_found")
        with self._admitting(asked.n * len(getattr(asked, "prompt", [None]))):
            answer = await asyncio.get_running_loop().run_in_executor(
                self._tokenizing, lambda: Answer(plan(asked), self._planner)
            )
            deltas: Any = answer.deltas(self._engine, self._metrics, arrival)
            async with contextlib.aclosing(deltas):
                await _while_connected(
                    request, _respond(kind(answer, self._planner), deltas, asked.stream, request, send)
                )

    def _require_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [
            hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in self._limits.api_keys
        ]
        if matches and not (scheme.lower() == "bearer" and any(matches)):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def _require_engine(self) -> None:
        if self._engine.death:
            raise ApiError(f"the engine is dead: {self._engine.death[1]}", status=503)

    async def _body(self, request: Request) -> bytes:
        """Another type would let any web page post here without asking."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("the Content-Type must be application/json", status=415)
        limit, body = self._limits.body_bytes, bytearray()
        too_large = ApiError(f"the body is larger than {limit} bytes", status=413)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    @contextlib.contextmanager
    def _admitting(self, count: int) -> Any:
        if count > (most := self._limits.sequences):
            raise refusal("n", f"a request can ask for at most {most} choices")
        if self._admitted + max(count, 1) > most:
            raise ApiError(f"the server holds its limit of {most} sequences; try again", status=429)
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count


class _Endpoint:
    """An ASGI application, since a handler's work would end before its response is sent."""

    def __init__(self, handle: Callable[..., Any], *arguments: Any) -> None:
        self._handle, self._arguments = handle, arguments

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle(Request(scope, receive), send, *self._arguments)


async def _respond(
    form: Format, deltas: AsyncIterator[Delta], streams: bool, request: Request, send: Send
) -> None:
    async def events() -> AsyncIterator[str]:
        try:
            async for own in form.stream(deltas):
                yield own
        except ApiError as error:
            yield event(error.body)

    if streams:
        await StreamingResponse(events(), media_type="text/event-stream").stream_response(send)
    else:
        await JSONResponse(await form.whole(deltas))(request.scope, request.receive, send)


async def _while_connected(request: Request, work: Any) -> None:
    """The body has been read, so the next message is that the client has gone."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the body was cut off")
    elif not isinstance(error, ApiError):
        error = ApiError("the server has failed; its log says why", status=500)
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)
