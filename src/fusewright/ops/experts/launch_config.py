"""Launch heuristics of the experts' kernels, from sweeps on an H100."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ops.experts.spec import is_sparse
from fusewright.ops.launch import power_of_two
from fusewright.target import Target


class ProjectionConfig(NamedTuple):
    block_n: int
    block_k: int
    stages: int
    warps: int


class MoeConfig(NamedTuple):
    tokens: int  # pairs in a block; 1 is the GEMV kernel
    gate_up: ProjectionConfig
    down: ProjectionConfig


class Problem(NamedTuple):
    tokens: int  # rounded up to a power of two
    k: int
    experts: int
    hidden: int
    inner: int
    format: str
    weight_bits: int
    input_bits: int
    # For each projection, the step along K that one scale covers, or 0.
    gate_up_group: int
    down_group: int

    @property
    def sparse(self) -> bool:
        return is_sparse(self.tokens, self.k, self.experts)

    @property
    def suits_gemv(self) -> bool:
        has_groups = self.gate_up_group or self.down_group
        return self.sparse and self.format in ("float", "w8a8", "mxfp4") and not has_groups


@functools.cache
def choose_config(problem: Problem, target: Target) -> MoeConfig:
    per_expert = problem.tokens * problem.k / problem.experts
    if problem.suits_gemv:
        tokens = 1
    elif goes_wide(problem, target):
        tokens = 128
    elif _unpacks_in_registers(problem, target):
        tokens = 8 if per_expert <= 4 else 16 if per_expert <= 8 else 32
    else:
        tokens = 16 if problem.sparse or per_expert <= 8 else 32 if per_expert <= 16 else 64
        tokens = 128 if per_expert > 64 + 64 * (problem.format == "w8a8") or not target.is_gpu else tokens
    return with_tokens(tokens, problem, target)


def goes_wide(problem: Problem, target: Target) -> bool:
    """Whether `wide_kernel` is faster, where the weights' layout allows it."""
    is_busy = problem.tokens * problem.k >= 64 * problem.experts
    is_large = min(problem.hidden, problem.inner) >= 2048
    is_plain = problem.format == "float" and problem.weight_bits == 16
    return is_busy and is_large and is_plain and target.arch == "sm_90"


def with_tokens(tokens: int, problem: Problem, target: Target) -> MoeConfig:
    if not target.is_gpu:  # the interpreter's cost is per step
        tiles = [ProjectionConfig(128, 256, 1, 4)] * 2
    elif tokens == 1:
        tiles = [_gemv_config(gated, problem, target) for gated in (True, False)]
    else:
        tiles = [_gemm_config(tokens, gated, problem, target) for gated in (True, False)]
    return fitted(MoeConfig(tokens, *tiles), problem, target)


def _gemv_config(gated: bool, problem: Problem, target: Target) -> ProjectionConfig:
    lanes, size_k = (2, problem.hidden) if gated else (power_of_two(problem.k), problem.inner)
    if problem.format == "mxfp4":  # eight columns are 4% faster with Triton 3.6, and spill with 3.9
        return ProjectionConfig(4, 1024, 1, min(lanes, 8))
    if gated and problem.format == "w8a8":
        return ProjectionConfig(2, 2048, 1, 4)
    if problem.format == "w8a8":
        return ProjectionConfig(8, max(2048 // lanes, 32), 1, 8 if lanes >= 8 else 4)
    step = 512 if size_k >= 2048 and lanes <= 4 else 256
    block_n = 4 if lanes == 8 and target.arch == "sm_90" else max(4096 // (lanes * step), 1)
    return ProjectionConfig(block_n, step, 3 if step == 512 and lanes <= 2 else 4, 4)


def _unpacks_in_registers(problem: Problem, target: Target) -> bool:
    """With two warps, Triton multiplies MXFP4 where it unpacks it, and not by way of shared memory."""
    return problem.format == "mxfp4" and target.vendor == "nvidia" and target.is_gpu


def _gemm_config(tokens: int, gated: bool, problem: Problem, target: Target) -> ProjectionConfig:
    if _unpacks_in_registers(problem, target) and tokens <= 32:
        if tokens == 32:
            return ProjectionConfig(32 if gated else 64, 128, 3, 2)
        return ProjectionConfig(32, 128, 4, 2) if gated else ProjectionConfig(32, 256, 3, 2)
    threads = 128
    if problem.format == "mxfp4":  # larger tiles unpack far more slowly
        block_n, step, stages = (64, 64, 3) if gated else (32, 128, 4)  # `step` is in bytes of a row
        step *= 1 + problem.sparse
    elif tokens < 64:
        block_n, step, stages = 64, 256, 3 if gated else 4
    else:
        widest = 64 if target.multiplies_in_registers else 128
        block_n, step, stages = min(tokens, widest) * (1 if gated else 2), 128, 4
        threads = 256 if tokens > 64 else 128
        if problem.format == "w8a8":  # each step has an accumulator of its own
            block_n, threads = 64 if gated else 128, 256
            stages = 3 if gated and target.arch == "sm_100" else stages  # a fourth spills there
    block_k = step * 8 // max(problem.weight_bits, problem.input_bits // 2)
    return ProjectionConfig(block_n, block_k, stages, max(threads // target.wave_size, 4))


def fitted(moe_config: MoeConfig, problem: Problem, target: Target) -> MoeConfig:
    """The nearest launch config that the scales allow and that fits shared memory."""

    def fit(config: ProjectionConfig, weights: int, size_k: int, group: int) -> ProjectionConfig:
        step = min(config.block_k, max(power_of_two(size_k), 64), group or config.block_k)
        step = group if group and problem.format == "w8a8" else step
        step = max(step, 64) if problem.format == "mxfp4" else step
        if moe_config.tokens > 1 and target.is_gpu:
            bits = weights * config.block_n * problem.weight_bits + moe_config.tokens * problem.input_bits
            room = target.shared_memory * 7 // 8
            while step > 32 and not group and bits * step // 8 > room // 2:
                step //= 2
            if problem.format == "mxfp4" and target.vendor == "amd":  # Triton 3.6 fails on a smaller step
                step = max(step, 64, 8 * config.warps * target.wave_size // moe_config.tokens)
            stages = min(config.stages, room // (bits * step // 8), target.max_stages)
            config = config._replace(stages=max(stages, 1))
        return config._replace(block_k=step, warps=min(config.warps, target.max_warps))

    return MoeConfig(
        moe_config.tokens,
        fit(moe_config.gate_up, 2, problem.hidden, problem.gate_up_group),
        fit(moe_config.down, 1, problem.inner, problem.down_group),
    )


def neighbors(config: ProjectionConfig, tokens: int) -> Iterator[ProjectionConfig]:
    """The tiles that tuning tries next."""
    block_n, block_k, stages, warps = config
    narrowest, accumulators = (1, 2**13) if tokens == 1 else (16, 2**15)
    for other in (
        ProjectionConfig(block_n * 2, block_k, stages, warps),
        ProjectionConfig(block_n // 2, block_k, stages, warps),
        ProjectionConfig(block_n, block_k * 2, stages, warps),
        ProjectionConfig(block_n, block_k // 2, stages, warps),
        ProjectionConfig(block_n, block_k // 2, stages * 2, warps),
        ProjectionConfig(block_n, block_k, stages + 1 + (stages > 3), warps),
        ProjectionConfig(block_n, block_k, stages - 1 - (stages == 3 and tokens == 1), warps),
        ProjectionConfig(block_n, block_k, stages, 4 if warps >= 8 else 2 * warps),
        ProjectionConfig(block_n * 2, block_k, stages, 8),
    ):
        fits = other.block_n * (other.block_k if tokens == 1 else tokens) <= accumulators
        if fits and other.block_n >= narrowest and other.block_k >= 32 and other.stages >= 1:
            yield other
