"""What `bench model` times: a decode step, a prefill, or a whole `generate()`."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import CompileConfig, StaticCache

from fusewright import timing
from fusewright.compat.transformers import CACHE_ARGUMENT, use_experts

_STEPS_AT_ONCE = 8
_MOST_EAGER_TOKENS = 16  # an eager step can take a fifth of a second


@dataclass(frozen=True)
class Runner:
    """How a contender runs its model."""

    graphs: bool = True
    options: dict[str, Any] | None = None  # Inductor's, for stock `torch.compile`
    experts: str | None = None  # Transformers' implementation, likewise

    def callable(self, model: Any) -> Any:
        use_experts(model, self.experts)
        if self.options is None:
            return model
        return torch.compile(model.forward, dynamic=False, options=self.options)


@dataclass(frozen=True)
class Started:
    logits: Tensor
    time: Callable[[], float]  # seconds for one step
    step: Callable[[], object] | None  # for counting kernels


@dataclass(frozen=True)
class Workload(ABC):
    batch: int
    context: int
    new_tokens: int

    @property
    def tokens_per_step(self) -> int:
        return self.batch

    @property
    def tokens_per_call(self) -> int:
        return self.batch * self.context

    @property
    def cached_tokens(self) -> int:
        return self.batch * self.context

    @abstractmethod
    def start(self, model: Any, runner: Runner) -> Started:
        """Compile, and run once."""

    def logits(self, model: Any, runner: Runner) -> Tensor:
        """Those of `start`, with no CUDA graph."""
        return self.start(model, replace(runner, graphs=False)).logits

    def prompt(self, model: Any, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        vocabulary = model.get_input_embeddings().num_embeddings
        return torch.randint(vocabulary, (self.batch, length), generator=generator).to(model.device)


def _timed(step: Callable[[], Tensor], runner: Runner, repeats: int, rewind: Callable[[], object]) -> Started:
    logits = step()[:, -1].clone()
    rewind()
    step()
    work = timing.captured(step) if runner.graphs else step
    return Started(logits, lambda: timing.seconds(work, repeats, rewind), work)


class Decode(Workload):
    """One step, with `context` tokens in a static cache of twice that."""

    @property
    def tokens_per_call(self) -> int:
        return self.batch

    def start(self, model: Any, runner: Runner) -> Started:
        cache = StaticCache(model.config, max_cache_len=2 * self.context + (self.context < 16) * 16)
        inputs = {CACHE_ARGUMENT: cache, "use_cache": True}
        use_experts(model, "grouped_mm" if runner.experts else None)  # `batched_mm` cannot fit a prompt
        getattr(model.forward, "__uncompiled__", model)(
            self.prompt(model, self.context), logits_to_keep=1, **inputs
        )
        forward, token = runner.callable(model), self.prompt(model, 1)

        def rewind() -> None:
            for layer in cache.layers:
                layer.cumulative_length.fill_(self.context)
                if hasattr(layer, "cumulative_length_int"):
                    layer.cumulative_length_int = self.context

        return _timed(lambda: forward(input_ids=token, **inputs).logits, runner, _STEPS_AT_ONCE, rewind)


class Prefill(Workload):
    """`context` tokens, with no cache."""

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.context

    @property
    def cached_tokens(self) -> int:
        return 0

    def start(self, model: Any, runner: Runner) -> Started:
        forward, prompt = runner.callable(model), self.prompt(model, self.context)
        inputs = {"input_ids": prompt, "use_cache": False, "logits_to_keep": 1}
        return _timed(lambda: forward(**inputs).logits, runner, 2, lambda: None)


class Generate(Workload):
    """Wall-clock `generate()` of `new_tokens` after a prompt of `context`, prefill included."""

    def logits(self, model: Any, runner: Runner) -> Tensor:
        """They are prefill's, so no decode step is compiled for them."""
        return replace(self, new_tokens=1).start(model, Runner(graphs=False)).logits

    def start(self, model: Any, runner: Runner) -> Started:
        prompt = self.prompt(model, self.context)
        settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
        count = self.new_tokens if runner.graphs else min(self.new_tokens, _MOST_EAGER_TOKENS)
        settings |= {"min_new_tokens": count, "max_new_tokens": count}
        if runner.options is not None:
            options = runner.options | {"triton.cudagraphs": True}
            settings |= {
                "cache_implementation": "static",
                "compile_config": CompileConfig(mode=None, options=options),
            }
        output = model.generate(prompt, **settings, return_dict_in_generate=True, output_logits=True)
        logits = output.logits[0]

        def once() -> float:
            torch.cuda.synchronize()
            return timing.wall_seconds(lambda: model.generate(prompt, **settings).cpu()) / count

        return Started(
            logits, lambda: statistics.median(once() for _ in range(3 if runner.graphs else 1)), None
        )


WORKLOADS: dict[str, type[Workload]] = {"decode": Decode, "prefill": Prefill, "generate": Generate}
