"""GSM8K's problems (OpenAI, MIT license), from a copy of its `test.jsonl`."""

import json
from pathlib import Path


def questions(file: str, count: int) -> list[str]:
    return [json.loads(line)["question"] for line in Path(file).read_text("utf-8").splitlines()[:count]]
