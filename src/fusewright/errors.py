"""The exceptions and warnings that Fusewright raises on purpose."""

import difflib
from collections.abc import Iterable


class FusionError(RuntimeError):
    """A part named in `Config.require` was not fused, or a collective's replacement failed its check."""


class LostFusions(AssertionError):
    """Sites of a baseline have lost a part or their provider."""


class CollectiveError(RuntimeError):
    """A rank did not arrive in time, or the ranks of a group disagree."""


class ConfigError(ValueError):
    """A configuration that cannot be used."""


class ModelError(RuntimeError):
    """A model that cannot be found, read or fitted into memory."""


class MovedName(ModelError):
    """A feature needs a private name that the installed Transformers does not have."""


class BenchmarkError(RuntimeError):
    """A benchmark that cannot run here, or whose contenders disagree."""


class FusionWarning(UserWarning):
    """A replacement failed its check, a setting has no effect, or a slower path was taken."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    choices = sorted(known)
    closest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {closest[0]!r}?" if closest else f"choose from {', '.join(choices)}"
    return ConfigError(f"unknown {kind} {name!r}; {hint}")


def cause_of(error: BaseException) -> BaseException:
    """The exception inside torch.compile's wrappers."""
    while (inner := getattr(error, "inner_exception", None)) is not None:
        error = inner
    return error


def first_line(error: BaseException) -> str:
    """With the next, if it only announces that one."""
    lines = str(error).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):
        return f"{lines[0]} {lines[1].strip()}"
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain `RuntimeError` when the host's memory runs out."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "allocate memory")
    )
