"""From a model in memory to its first tokens, in a new process: with empty compile caches, then full."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from fusewright.config import Config
from fusewright.errors import BenchmarkError, first_line
from fusewright.hf.optimize import optimize
from fusewright.tools.bench.peers import quantize_with_torchao

PROMPT_TOKENS = 512
_NEW_TOKENS = 4  # every engine has captured its CUDA graph by the fourth
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEWRIGHT_CACHE_DIR")

# Given the folder of the caches, it loads a model. It returns `time.monotonic()` at the end of loading, and
# a function that answers the prompt with so many tokens. It is pickled.
Start = Callable[[str], tuple[float, Callable[[int], object]]]


def run(build: Callable[[], Any], config: Config, quantize: str | None) -> Iterator[dict[str, Any]]:
    for name, settings in (("torch.compile", None), ("fusewright", config)):
        yield cold_and_warm(name, partial(start_in_transformers, build, settings, quantize))


def cold_and_warm(name: str, start: Start) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as caches:
        cold, warm = (_in_a_new_process(name, start, caches) for _ in range(2))
    firsts = {"cold_first_token_seconds": cold[0], "warm_first_token_seconds": warm[0]}
    return {"name": name, "cold_seconds": cold[1], "warm_seconds": warm[1]} | firsts


def _in_a_new_process(name: str, start: Start, caches: str) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_seconds, start, caches).result()
        except Exception as error:
            raise BenchmarkError(f"the process that started {name} failed: {first_line(error)}") from error


def _seconds(start: Start, caches: str) -> list[float]:
    """Until a call for one token has ended, and then a call that decodes."""
    os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    (loaded, generate), seconds = start(caches), []
    for count in (1, _NEW_TOKENS):
        generate(count)
        seconds.append(time.monotonic() - loaded)
    return seconds


def start_in_transformers(
    build: Callable[[], Any], config: Config | None, quantize: str | None, _caches: str
) -> tuple[float, Callable[[int], object]]:
    """Without `config` it is the peer: `generate()` with a static cache, which compiles its decode step."""
    model = build()
    prompt = torch.ones(1, PROMPT_TOKENS, dtype=torch.int64, device=model.device)
    settings: dict[str, Any] = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    loaded = time.monotonic()
    if config:
        optimize(model, config, quantize)
    else:
        settings["cache_implementation"] = "static"
        if quantize:
            quantize_with_torchao(model)
    return loaded, lambda count: model.generate(
        prompt, attention_mask=prompt, max_new_tokens=count, **settings
    ).cpu()
