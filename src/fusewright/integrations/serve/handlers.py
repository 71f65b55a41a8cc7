"""Amends the server's handlers, so that each field of a request is honored or refused."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from transformers.cli.serving import chat_completion, server
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import BaseHandler, GenerationState, Modality, prompt_length

from fusewright.errors import first_line
from fusewright.integrations.serve.fields import honored, require_text
from fusewright.integrations.serve.stops import answer_until, before_stop, stream_until

_LENGTHS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_ASKED_LENGTH = "length_field"  # among a request's settings: the field that set its `max_new_tokens`

Stock = Callable[..., Any]


@contextlib.contextmanager
def amended(state: GenerationState) -> Iterator[None]:
    """The server makes its handlers itself."""
    amendments: list[tuple[Any, str, Any]] = [
        (BaseHandler, "_validate_request", _validate),
        (BaseHandler, "_build_generation_kwargs", _settings),
        (BaseHandler, "render_messages", _render),
        (EngineClient, "generate_streaming", functools.partial(_stream, state)),
        (
            EngineClient,
            "generate_non_streaming",
            functools.partial(_answer, state, EngineClient.generate_streaming),
        ),
        (chat_completion, "parse_assistant_message", _parse),
        (server, "build_server", _build),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, amendment in amendments:
            patches.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), amendment)))
        yield


def _around(stock: Stock, amendment: Stock) -> Stock:
    """A function, since a partial would not become a method."""
    return lambda *args, **kwargs: amendment(stock, *args, **kwargs)


def _build(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    async def refuse(_: Any, error: ValueError) -> JSONResponse:
        """OpenAI's clients show `error`, and Transformers' `detail`."""
        described = {"message": str(error), "type": "invalid_request_error"}
        return JSONResponse({"error": described, "detail": str(error)}, status_code=400)

    app = stock(*args, **kwargs)
    app.add_exception_handler(ValueError, refuse)
    return app


def _validate(_: Stock, handler: Any, body: dict[str, Any]) -> None:
    kept = honored(body, handler._valid_params_class.__mutable_keys__)
    body.clear()
    body.update(kept)


def _settings(stock: Stock, handler: Any, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
    settings: dict[str, Any] = stock(handler, body, defaults)
    asked = json.loads(body["generation_config"])
    if "temperature" in body or ("temperature" in asked and "do_sample" not in asked):
        settings["do_sample"] = settings["temperature"] > 0
    fields = [name for name in (*_LENGTHS, "max_new_tokens") if name in body or name in asked]
    return settings | {_ASKED_LENGTH: next(iter(fields), None)}


def _render(
    stock: Stock, handler: Any, engine: Any, messages: list[dict[str, Any]], body: dict[str, Any]
) -> Any:
    try:
        if engine.modality == Modality.LLM:
            require_text(messages)
        inputs = stock(handler, engine, messages, body)
        without = stock(handler, engine, messages, body | {"tools": None}) if body.get("tools") else None
    except (LookupError, TypeError, AttributeError, TemplateError) as error:
        raise ValueError(f"messages cannot be read: {type(error).__name__}: {first_line(error)}") from error
    if without is not None and prompt_length(without) == prompt_length(inputs):
        raise ValueError("tools is not supported, since the model's chat template leaves them out")
    return inputs


def _admit(state: GenerationState, engine: Any, inputs: Any, settings: dict[str, Any]) -> list[str]:
    """Keeps the answer within the model's context, and takes out the stop strings."""
    field, limit = settings.pop(_ASKED_LENGTH), state.context_length(engine.model_config)
    if limit is not None and settings["max_new_tokens"] > (room := limit - prompt_length(inputs)):
        if field:
            raise ValueError(
                f"{field} can be at most {room}: the model takes at most {limit}, prompt and answer"
            )
        settings["max_new_tokens"] = room
    stops = settings.pop("stop_strings", [])
    return [stops] if isinstance(stops, str) else stops


def _stream(
    state: GenerationState, stock: Stock, engine: Any, inputs: Any, settings: dict[str, Any], **options: Any
) -> Any:
    stops = _admit(state, engine, inputs, settings)
    start = functools.partial(stock, engine, inputs, settings, **options)
    return stream_until(stops, start, settings) if stops else start()


async def _answer(
    state: GenerationState, streaming: Stock, stock: Stock, engine: Any, inputs: Any, settings: dict[str, Any]
) -> Any:
    if stops := _admit(state, engine, inputs, settings):
        return await answer_until(
            stops, functools.partial(streaming, engine, inputs, settings), inputs, settings
        )
    return await stock(engine, inputs, settings)


def _parse(stock: Stock, *args: Any, cleaned_content: str, **kwargs: Any) -> Any:
    """A model with a response template is parsed from its tokens, which run into the stop string."""
    *texts, tool_calls = stock(*args, cleaned_content=str(cleaned_content), **kwargs)
    stops = getattr(cleaned_content, "stops", ())
    return *(text and before_stop(text, stops) for text in texts), tool_calls
