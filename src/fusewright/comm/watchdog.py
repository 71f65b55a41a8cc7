"""Ends a process whose GPU waits for a lost rank in a kernel that has no timeout of its own."""

import os
import sys
import threading
import time
from collections.abc import Callable


class Watchdog:
    """Nothing can interrupt such a kernel, or a thread that waits for it. NCCL ends the process too."""

    def __init__(self, what: str, timeout: float) -> None:
        self._what, self._timeout = what, timeout
        self._latest: tuple[float, Callable[[], bool]] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="fusewright-watchdog", daemon=True).start()

    def expect(self, has_finished: Callable[[], bool]) -> None:
        """This replaces the previous work, which the GPU does first."""
        self._latest = (time.monotonic() + self._timeout, has_finished)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        """It asks once, and only when the time is up, since a query can spoil a CUDA graph's capture."""
        finished = None
        while not self._closed.wait(self._timeout / 10):
            if (latest := self._latest) is None or latest is finished or time.monotonic() < latest[0]:
                continue
            if not latest[1]():
                late = f"a rank did not reach {self._what} within collective_timeout ({self._timeout:g} s)"
                print(f"fusewright: {late}; ending this process", file=sys.stderr, flush=True)
                os._exit(1)
            finished = latest
