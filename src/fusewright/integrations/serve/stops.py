"""Ends an answer before the first of its request's stop strings. The engine knows only stop tokens."""

from collections.abc import Iterator, Sequence
from typing import Any


class StopFilter:
    """Holds back text that may be the start of a stop string. Each part of an answer has its own class."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def passed(self, pieces: Sequence[Any], *, is_last: bool) -> list[Any]:
        found = [own for piece in pieces for own in self._put(piece)]
        return [own for own in (*found, self._held if is_last else "") if own]

    def _put(self, piece: Any) -> Iterator[Any]:
        if self.has_stopped:
            return
        if type(piece) is not type(self._held):
            yield self._held
            self._held = ""
        if not isinstance(piece, str):
            yield piece
            return
        text = self._held + piece
        ends = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        at, self.has_stopped = min(ends) if ends else next(starts, len(text)), bool(ends)
        self._held = type(piece)("" if ends else text[at:])
        yield type(piece)(text[:at])
