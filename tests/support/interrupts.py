"""Ctrl-C at a chosen line of Fusewright's own model code."""

import contextlib
import sys


@contextlib.contextmanager
def _tracing(on_line):
    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not any(
            f"fusewright/{package}/" in file for package in ("hf", "runtime", "quant", "models", "compat")
        ):
            return None
        if event == "line":
            on_line((file, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def count_lines(work):
    """Each line that `work` runs, once."""
    lines = {}
    with _tracing(lines.setdefault):
        work()
    return list(lines)


def interrupted_at(line):
    def interrupt(reached):
        if reached == line:
            raise KeyboardInterrupt

    return _tracing(interrupt)
