"""Reads the files that users write, up to a size limit, and writes ours whole or not at all."""

import contextlib
import itertools
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from fusewright.errors import ConfigError

MIB = 2**20
SIZE_LIMITS = {"configuration": 4 * MIB, "baseline": 64 * MIB, "text": 16 * MIB}

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, kind: str) -> str:
    """UTF-8, or what a byte-order mark says. Every line ends in a plain newline."""
    limit = SIZE_LIMITS[kind]
    with Path(path).expanduser().open("rb") as file:
        data = file.read(limit + 1)  # a pipe or a device does not tell its size
    if len(data) > limit:
        raise ConfigError(f"{path} is larger than {limit // MIB} MiB, the limit for a {kind}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}, is not valid {error.encoding}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_object(text: str, origin: str) -> dict[str, Any]:
    try:
        data = json.loads(text, object_pairs_hook=_without_conflicts)
    except ConfigError as error:
        raise ConfigError(f"in {origin}, {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{origin} must hold a JSON object, not {type(data).__name__}")
    return data


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        set_once(data, key, value)
    return data


def set_once(settings: dict[str, Any], name: str, value: Any) -> None:
    if name in settings and settings[name] != value:
        raise ConfigError(f"{name} is set twice, to {settings[name]!r} and to {value!r}")
    settings[name] = value


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FUSEWRIGHT_CACHE_DIR") or f"{cache}/fusewright")


def write_atomically(path: PathLike, content: str | bytes, *, private: bool = False) -> None:
    """A reader finds the old file or the new one. Unless `private`, it follows a link and keeps the mode."""
    data, given = content.encode() if isinstance(content, str) else content, Path(path).expanduser()
    if not private and given.exists() and not given.is_file():  # a pipe or a device must not be replaced
        given.write_bytes(data)
        return
    final = given if private else given.resolve()
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if final.exists() and not private:
            shutil.copymode(final, draft)
        draft.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def fresh_path(folder: PathLike, stem: str, suffix: str) -> Path:
    """Claims a numbered name that no earlier call, run or rank has taken."""
    home = Path(folder).expanduser()
    home.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := home / f"{stem}_{number}{suffix}").touch(exist_ok=False)
            break
    return path
