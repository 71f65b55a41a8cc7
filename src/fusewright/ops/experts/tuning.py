"""Measured launch settings in the user's cache folder. An entry is chosen by GPU and shapes alone."""

import functools
import json
import warnings
from pathlib import Path
from typing import Any

import triton
from filelock import FileLock

from fusewright.errors import FusionWarning, first_line
from fusewright.files import cache_folder, write_atomically
from fusewright.ops.experts.launch_config import MoeConfig, Problem, ProjectionConfig, fitted
from fusewright.ops.launch import power_of_two
from fusewright.target import Target

FORMAT = 1
_STORED_FIELDS = ("columns", "depth", "stages", "warps")  # format 1's names for those of `ProjectionConfig`


class _OtherFormat(ValueError):
    pass


def tuning_file() -> Path:
    return cache_folder() / "tuning.json"


def stored_config(problem: Problem, target: Target) -> MoeConfig | None:
    path = tuning_file()
    try:
        status = path.stat()
    except OSError:
        return None
    moe_config = _entries(path, status.st_ino, status.st_mtime_ns).get(_key(problem, target))
    if moe_config is None or (moe_config.tokens == 1 and not problem.sparse):
        return None
    return fitted(moe_config, problem, target)


def store_config(problem: Problem, target: Target, moe_config: MoeConfig) -> None:
    """Keeps what others have stored meanwhile. A damaged file is set aside, and a later release's refused."""
    path = tuning_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        entries = {}
        try:
            entries = _read(path)
        except FileNotFoundError:
            pass
        except _OtherFormat as error:
            raise OSError(f"{path} is left as it is, since {error}") from None
        except ValueError:
            path.replace(path.with_suffix(".damaged"))
        entries[_key(problem, target)] = moe_config
        stored = {key: _as_dict(entry) for key, entry in entries.items()}
        write_atomically(path, json.dumps({"format": FORMAT, "moe": stored}, indent=1) + "\n")


@functools.cache
def _key(problem: Problem, target: Target) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in problem._asdict().items())
    return f"{target.name} {target.arch} triton={triton.__version__} {sizes}"


@functools.lru_cache(maxsize=4)
def _entries(path: Path, *_version: int) -> dict[str, MoeConfig]:
    try:
        return _read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the tuning file {path}: {first_line(error)}", FusionWarning, stacklevel=1)
        return {}


def _read(path: Path) -> dict[str, MoeConfig]:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise _OtherFormat(f"its format is {data['format']!r}, and this release reads {FORMAT}")
        return {key: _from_dict(entry) for key, entry in data["moe"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None


def _as_dict(moe_config: MoeConfig) -> dict[str, Any]:
    gate_up, down = (dict(zip(_STORED_FIELDS, config, strict=True)) for config in moe_config[1:])
    return {"tokens": moe_config.tokens, "gate_up": gate_up, "down": down}


def _from_dict(entry: dict[str, Any]) -> MoeConfig:
    configs = (
        ProjectionConfig(*(entry[name][key] for key in _STORED_FIELDS)) for name in ("gate_up", "down")
    )
    moe_config = MoeConfig(entry["tokens"], *configs)
    narrowest = 1 if moe_config.tokens == 1 else 16
    bounds = [(moe_config.tokens, min(narrowest, 8), 256)]
    for config in (moe_config.gate_up, moe_config.down):
        bounds += [(config.block_n, narrowest, 512), (config.block_k, 16, 8192), (config.warps, 1, 16)]
        if type(config.stages) is not int or config.stages < 1:
            raise ValueError(f"it is damaged ({config.stages!r} stages)")
    for size, least, most in bounds:
        if type(size) is not int or size != power_of_two(size) or not least <= size <= most:
            raise ValueError(f"it is damaged (a tile's size is {size!r})")
    return moe_config
