"""The text that a model is verified on: the built-in sample, or a user's text or JSONL file."""

import contextlib
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import ConfigError
from fusewright.files import PathLike, read_text

_WINDOW = 128
_FEWEST_TOKENS = 32
_CHARACTERS_PER_TOKEN = 64  # more than any text averages, so that a long file is not tokenized whole


def read_passages(path: PathLike | None = None) -> str:
    """Blank lines and spaces at the ends of lines are dropped, and accents are composed."""
    file = Path(__file__).with_name("sample.txt") if path is None else Path(path)
    text = read_text(file, "text")
    if "\0" in text:
        raise ConfigError(f"{file} is no text, since it holds a zero byte")
    if file.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        text = _records_text(file, text)
    if not text.strip():
        raise ConfigError(f"{file} holds no text")
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in text.split("\n") if line.strip()))


def _records_text(file: Path, text: str) -> str:
    """One record to a line, or all in one array."""
    with contextlib.suppress(ValueError, RecursionError):
        if strings := list(_strings(json.loads(text))):
            return "\n".join(strings)
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(_record_text(f"{file}, line {number},", line) for number, line in lines if line.strip())


def _record_text(where: str, line: str) -> str:
    try:
        record = json.loads(line.lstrip("\ufeff"))  # joined files keep their byte-order marks
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} is not one JSON record: {getattr(error, 'msg', error)}") from None
    if not (strings := list(_strings(record))):
        raise ConfigError(f'{where} holds no string; give it a "text" field')
    return "\n".join(strings)


def _strings(item: Any) -> Iterator[str]:
    """An object gives its `text`, `messages` or `content`, or failing those all of its strings."""
    if isinstance(item, dict):
        item = next(
            (item[name] for name in ("text", "messages", "content") if name in item), [*item.values()]
        )
    if isinstance(item, str):
        yield item.encode(errors="replace").decode()  # JSON can spell half a character
    elif isinstance(item, list):
        for inner in item:
            yield from _strings(inner)


def token_windows(tokenizer: Any, text: str, tokens: int = 512) -> Tensor:
    """The first `tokens` of `text` in rows of equal length, each begun as the tokenizer begins a text."""
    ids = tokenizer(text[: tokens * _CHARACTERS_PER_TOKEN], add_special_tokens=False, verbose=False).input_ids
    ids, start = ids[:tokens], [token for token in tokenizer("").input_ids if token == tokenizer.bos_token_id]
    if len(ids) < _FEWEST_TOKENS:
        raise ConfigError(f"the text has {len(ids)} tokens, and at least {_FEWEST_TOKENS} are needed")
    count = -(-len(ids) // _WINDOW)
    length = len(ids) // count
    return torch.tensor([start + ids[row * length : (row + 1) * length] for row in range(count)])
