"""Finds faster launch settings for the experts on the GPU that is present."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.errors import TritonError

from fusewright import timing
from fusewright.dtypes import relative_error
from fusewright.ops.experts.launch import default_config, problem_of, run_moe
from fusewright.ops.experts.launch_config import (
    MoeConfig,
    Problem,
    fitted,
    neighbors,
    with_tokens,
)
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.experts.tuning import store_config
from fusewright.target import Target

_ROUNDS = 2
_NOISE = 0.985  # a candidate must take less than this share of the best time
_AGREEMENT = 0.02  # tiles sum in different orders, which can also flip a quantized input's code


@dataclass(frozen=True)
class Tuned:
    moe_config: MoeConfig
    seconds: float
    default_seconds: float


def random_calls(given: MoeOperands, tokens: int, *, skewed: bool = False) -> list[MoeOperands]:
    """Calls on the same weights, whose different routes keep L2 from holding them.

    With `skewed`, an expert's popularity falls as one over its rank.
    """
    experts, k, device = given.id_count, given.ids.shape[1], given.x.device
    generator = torch.Generator(device).manual_seed(tokens)
    ranks = torch.arange(1, experts + 1, device=device)

    def call() -> MoeOperands:
        popularity = (1 / ranks if skewed else torch.ones(experts, device=device))[
            torch.randperm(experts, device=device, generator=generator)
        ]
        ids = torch.multinomial(popularity.expand(tokens, -1), k, generator=generator)
        x, shares = (
            torch.randn(tokens, n, device=device, generator=generator) for n in (given.x.shape[1], k)
        )
        return given._replace(
            x=x.to(given.x.dtype), router_weights=shares.softmax(1).to(given.x.dtype), ids=ids
        )

    return [call() for _ in range(max(16 // tokens, 1 + (tokens < 256)))]


def time_on_gpu(work: Callable[[], object]) -> float:
    return timing.seconds(timing.captured(work))


def tune(
    spec: MoeSpec,
    target: Target,
    calls: Sequence[MoeOperands],
    clock: Callable[[Callable[[], object]], float] = time_on_gpu,
) -> Tuned:
    """Climbs from the default through launch configs that give its results, and stores the fastest."""
    problem = problem_of(spec, calls[0])

    def run(moe_config: MoeConfig, own: Sequence[MoeOperands]) -> list[Tensor]:
        return [run_moe(spec, target, *call.flat(), moe_config=moe_config)[0] for call in own]

    best = default = default_config(spec, target, calls[0])
    (expected,) = run(default, calls[:1])

    @functools.cache
    def seconds(moe_config: MoeConfig) -> float:
        try:
            agrees = relative_error(run(moe_config, calls[:1])[0], expected) <= _AGREEMENT
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except (TritonError, RuntimeError):  # it does not compile, or does not fit the GPU
            agrees = False
        return clock(lambda: run(moe_config, calls)) / len(calls) if agrees else float("inf")

    for field in ("tokens", *["gate_up", "down"] * _ROUNDS):
        for candidate in _candidates(best, field, problem, target):
            best = candidate if seconds(candidate) < _NOISE * seconds(best) else best
    store_config(problem, target, best)
    return Tuned(best, seconds(best), seconds(default))


def _candidates(moe_config: MoeConfig, field: str, problem: Problem, target: Target) -> Iterator[MoeConfig]:
    if field != "tokens":
        for config in neighbors(getattr(moe_config, field), moe_config.tokens):
            changed = (
                moe_config._replace(down=config) if field == "down" else moe_config._replace(gate_up=config)
            )
            yield fitted(changed, problem, target)
    elif problem.sparse:
        yield with_tokens(16, problem, target)
    else:
        sizes = (moe_config.tokens // 2, moe_config.tokens * 2)
        yield from (with_tokens(size, problem, target) for size in sizes if 16 <= size <= 128)
