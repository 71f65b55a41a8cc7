"""Transformers' continuous batching, at its stock settings and with the model optimised."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from fusewright.bench.model import quantise_with_torchao, release
from fusewright.compat.transformers import attention_implementation
from fusewright.config import Config
from fusewright.errors import BenchmarkError, first_line
from fusewright.kernels import timing
from fusewright.models.optimize import optimize, report

# The engine itself moves to flash attention where that is installed.
STOCK: dict[str, dict[str, Any]] = {
    "default": {},
    "graphs": {"use_cuda_graph": True, "use_async_batching": True},
    "compiled": {"default_compile_level": 1},
    "both": {"default_compile_level": 1, "use_cuda_graph": True, "use_async_batching": True},
}
_SPREAD = 0.1  # equal lengths would keep all requests in step, and never mix prefill with decode
_PAGE = 256


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    context: int
    new_tokens: int
    passes: int = 2  # the fastest counts, since the first may compile and capture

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
        pages = int((self.context + self.new_tokens) * (1 + _SPREAD)) // _PAGE + 2
        return {
            "num_blocks": self.concurrency * pages * 5 // 4,
            "max_blocks_per_request": pages + pages % 2,
            "max_requests_per_batch": self.concurrency,
            "allow_block_sharing": False,
        }


def run(
    build: Callable[[], Any], load: Load, config: Config, quantize: str | None, stock: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """One row for each contender. A stock setting that fails has `error` instead of a speed."""
    model = build()
    if quantize:
        quantise_with_torchao(model)
    for name in stock:
        release()
        try:
            row = _measure(model, load, STOCK[name])
        except Exception as error:  # the engine does not support every setting for every model
            row = {"error": first_line(error)}
        yield {"name": f"stock, {name}"} | row
    del model
    release()
    model = optimize(build(), config, quantize)
    release()
    yield {"name": "fusewright"} | _measure(model, load, {}) | {"report": report(model).to_dict()}


def _measure(model: Any, load: Load, settings: dict[str, Any]) -> dict[str, Any]:
    requests = load.drawn(model.config.get_text_config().vocab_size)
    began = time.perf_counter()
    with model.continuous_batching_context_manager(
        GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(**load.engine_settings() | settings),
    ) as manager:
        warm_up, attention = time.perf_counter() - began, attention_implementation(model)
        passes = [
            timing.wall_seconds(lambda: _serve(manager, requests, load.concurrency))
            for _ in range(load.passes)
        ]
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
