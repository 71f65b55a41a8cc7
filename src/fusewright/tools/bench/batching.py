"""Transformers' continuous batching, at its stock settings and with the model optimized."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

from fusewright import timing
from fusewright.compat.batching import IS_KNOWN_ENGINE
from fusewright.compat.dynamo import without_giving_up
from fusewright.compat.transformers import attention_implementation
from fusewright.config import Config
from fusewright.errors import BenchmarkError, first_line
from fusewright.hf.optimize import optimize, report
from fusewright.tools.bench.model import release
from fusewright.tools.bench.peers import quantize_with_torchao

# Where flash attention is installed, the engine itself moves to it, and turns these on.
_GRAPHS: dict[str, Any] = {"use_cuda_graph": True, "use_async_batching": True}
# Its levels then leave prefill uncompiled. The option keeps decode from sharing kernels sized for prefill.
_PREFILL = CompileConfig(dynamic=True, mode=None, options={"triton.cudagraphs": False})
STOCK: dict[str, dict[str, Any]] = {
    "default": {},
    "graphs": _GRAPHS,
    "compiled": _GRAPHS | {"default_compile_level": 1, "varlen_compile_config": _PREFILL},
    "tuned": _GRAPHS | {"default_compile_level": 2, "varlen_compile_config": _PREFILL},
}
_SPREAD = 0.1  # equal lengths would keep all requests in step, and never mix prefill with decode
_PAGE = 256


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    context: int
    new_tokens: int
    passes: int = 1  # the fastest counts; an untimed one before them compiles and captures

    def drawn(self, vocabulary: int) -> list[tuple[list[int], int]]:
        """Each request's prompt and the length of its answer. The same at every call."""
        chance = random.Random(0)

        def about(length: int) -> int:
            return round(length * chance.uniform(1 - _SPREAD, 1 + _SPREAD))

        return [
            (chance.choices(range(vocabulary), k=about(self.context)), about(self.new_tokens))
            for _ in range(self.requests)
        ]

    def engine_settings(self) -> dict[str, Any]:
        """Room for all running requests and for the scheduler's margin, and no sharing between passes."""
        pages = int((self.context + self.new_tokens) * (1 + _SPREAD)) // _PAGE + 1
        return {
            "num_blocks": max(self.concurrency * pages * 5 // 4, 2 * pages + 2),
            "max_blocks_per_request": (pages + 2) // 2 * 2,  # even, with one to spare
            "max_requests_per_batch": self.concurrency,
            "allow_block_sharing": False,
        }


def run(
    build: Callable[[], Any], load: Load, config: Config, quantize: str | None, stock: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """One row for each contender. A stock setting that fails has `error` instead of a speed."""
    model = build()
    if quantize:
        quantize_with_torchao(model)
    for name in stock:
        release()
        try:
            row = _measure(model, load, STOCK[name], is_stock=True)
        except Exception as error:  # the engine does not support every setting for every model
            row = {"error": first_line(error)}
        yield {"name": f"stock, {name}"} | row
    del model
    release()
    model = optimize(build(), config, quantize)
    release()
    ours = _measure(model, load, {}, is_stock=False)
    yield {"name": "fusewright"} | ours | {"report": report(model).to_dict()}


@torch.no_grad()
def _measure(model: Any, load: Load, settings: dict[str, Any], *, is_stock: bool) -> dict[str, Any]:
    requests = load.drawn(model.config.get_text_config().vocab_size)
    began = time.monotonic()
    manager = model.init_continuous_batching(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(**load.engine_settings() | settings),
    )
    try:
        if is_stock:
            warm_up_stock(manager)
        else:
            manager.warmup()
        manager.start()
        warm_up, attention = time.monotonic() - began, attention_implementation(model)
        one_pass = partial(_serve, manager, requests, load.concurrency)
        _, *passes = (timing.wall_seconds(one_pass) for _ in range(1 + load.passes))  # the first compiles
    finally:
        manager.stop()
        manager.destroy()
    return {
        "tokens_per_second": sum(length for _, length in requests) / min(passes),
        "pass_seconds": passes,
        "warm_up_seconds": warm_up,
        "attention": attention,
    }


def _serve(manager: Any, requests: list[tuple[list[int], int]], concurrency: int) -> None:
    """Each request is sent when an earlier one ends."""
    waiting, running = requests[::-1], dict[str, int]()
    while waiting or running:
        while waiting and len(running) < concurrency:
            prompt, length = waiting.pop()
            running[manager.add_request(prompt, max_new_tokens=length)] = length
        result = manager.get_result(timeout=1)
        if result is None and not manager.is_running():
            raise BenchmarkError("the engine stopped")
        if result and (result.error or len(result.generated_tokens) != running.pop(result.request_id)):
            raise BenchmarkError(f"a request failed: {result.error or 'its answer has another length'}")


def warm_up_stock(manager: Any) -> None:
    """Has a stock engine compile as well as it can, now and in its own thread, which has its own settings."""
    manager._run_generation_loop = without_giving_up()(manager._run_generation_loop)
    with without_giving_up():
        if IS_KNOWN_ENGINE:  # Inductor tunes for the first size that it sees, which would be one request
            manager.batch_processor = manager._get_batch_processor()
            most = manager.continuous_batching_config.max_requests_per_batch
            manager.batch_processor.model_runner.run_one_warmup(manager.model, most, None)
        manager.warmup()
