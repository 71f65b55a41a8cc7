"""Ends an answer before the first of its request's stop strings. The engine knows only stop tokens."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from transformers.cli.serving.utils import prompt_length


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=len(text))]


class StopFilter:
    """Stands before an answer's queue, and holds back text that may be the start of a stop string."""

    def __init__(self, put: Callable[[Any], None], stops: Sequence[str], on_stop: Callable[[], None]) -> None:
        self._put, self._stops, self._on_stop = put, stops, on_stop
        self._held, self._stopped = "", False

    def put_nowait(self, item: Any) -> None:
        """Text has a class for each part of an answer. `None` ends it."""
        if self._stopped:
            return
        if type(item) is not type(self._held):
            self._release(self._held)
            self._held = type(item)() if isinstance(item, str) else ""
        if not isinstance(item, str):
            self._put(item)
            return
        text = self._held + item
        if len(kept := before_stop(text, self._stops)) < len(text):
            self._stopped = True
            self._release(kept)
            self._put(None)
            self._on_stop()
            return
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        at = next(starts, len(text))
        self._release(text[:at])
        self._held = type(item)(text[at:])

    def _release(self, text: str) -> None:
        if text:
            self._put(type(self._held)(text))


class StoppedText(str):
    """A whole answer's text, with the stop strings at which a parsed form of it must be cut as well."""

    stops: Sequence[str] = ()


def stream_until(
    stops: Sequence[str], start: Callable[[], tuple[asyncio.Queue[Any], Any]], settings: dict[str, Any]
) -> tuple[asyncio.Queue[Any], Any]:
    queue, streamer = start()

    def end() -> None:
        streamer.cancel()
        settings["max_new_tokens"] = None  # so that the reason is "stop" even at the last token

    streamer._queue = StopFilter(queue.put_nowait, stops, end)
    return queue, streamer


async def answer_until(
    stops: Sequence[str],
    start: Callable[[], tuple[asyncio.Queue[Any], Any]],
    inputs: Any,
    settings: dict[str, Any],
) -> tuple[str, int, list[int]]:
    """The text, the prompt's length and the tokens."""
    queue, streamer = stream_until(stops, start, settings)
    ids, chunks, put = list[int](), list[str](), streamer.put_token

    def keep(token: int) -> None:
        ids.append(token)
        put(token)

    streamer.put_token = keep
    try:
        while (item := await queue.get()) is not None:
            if not isinstance(item, str):
                raise RuntimeError(item.msg)
            chunks.append(item)
    finally:
        streamer.cancel()
    text = StoppedText("".join(chunks))
    text.stops = stops
    return text, prompt_length(inputs), ids
