"""From a model in memory to its first tokens, in a new process: with empty compile caches, then full."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from fusewright.config import Config
from fusewright.errors import BenchmarkError, first_line
from fusewright.hf.optimize import optimize
from fusewright.tools.bench.peers import quantize_with_torchao

_PROMPT, _NEW_TOKENS = 512, 4  # both sides have captured their CUDA graph by the fourth
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSEWRIGHT_CACHE_DIR")


def run(build: Callable[[], Any], config: Config, quantize: str | None) -> Iterator[dict[str, Any]]:
    """`build` is pickled. The peer is `generate()` with a static cache, which compiles its decode step."""
    for name, settings in (("torch.compile", None), ("fusewright", config)):
        with tempfile.TemporaryDirectory() as caches:
            cold, warm = (_seconds(name, caches, build, settings, quantize) for _ in range(2))
        firsts = {"cold_first_token_seconds": cold[0], "warm_first_token_seconds": warm[0]}
        yield {"name": name, "cold_seconds": cold[1], "warm_seconds": warm[1]} | firsts


def _seconds(name: str, *arguments: Any) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_start, *arguments).result()
        except Exception as error:
            raise BenchmarkError(f"the process that started {name} failed: {first_line(error)}") from error


def _start(caches: str, build: Callable[[], Any], config: Config | None, quantize: str | None) -> list[float]:
    """The seconds until a call for one token has ended, and then a call that decodes."""
    os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    model = build()
    prompt = torch.ones(1, _PROMPT, dtype=torch.int64, device=model.device)
    settings: dict[str, Any] = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    began = time.monotonic()
    if config:
        optimize(model, config, quantize)
    else:
        settings["cache_implementation"] = "static"
        if quantize:
            quantize_with_torchao(model)
    seconds = []
    for count in (1, _NEW_TOKENS):
        model.generate(prompt, attention_mask=prompt, max_new_tokens=count, **settings).cpu()
        seconds.append(time.monotonic() - began)
    return seconds
