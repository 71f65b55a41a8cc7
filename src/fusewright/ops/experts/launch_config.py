"""Launch heuristics of the experts' kernels, from sweeps on an H100."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ops.experts.spec import is_sparse
from fusewright.ops.launch import power_of_two
from fusewright.ops.packed.launch_config import gemm_tile, widest_tile
from fusewright.ops.weight import WEIGHT_ONLY
from fusewright.target import Target

MMA_PAIRS = 8
_MOST_UNPACKED = 2**31  # bytes


class ProjectionConfig(NamedTuple):
    block_n: int
    block_k: int
    stages: int
    warps: int


class MoeConfig(NamedTuple):
    tokens: int  # pairs in a block; 1 is the GEMV kernel, and `MMA_PAIRS` is `mma_product`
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
    def is_packed(self) -> bool:
        return self.format in WEIGHT_ONLY


@functools.cache
def choose_config(problem: Problem, target: Target, suits_mma: bool = False) -> MoeConfig:
    per_expert = problem.tokens * problem.k / problem.experts
    if suits_mma and per_expert <= MMA_PAIRS // 2 and problem.tokens > 1:
        tokens = MMA_PAIRS
    elif problem.sparse and not (problem.is_packed and target.vendor == "amd"):
        tokens = 1
    elif goes_wide(problem, target):
        tokens = 128
    elif problem.is_packed:  # a second block of an expert would unpack it again
        tokens = min(
            max(power_of_two(int(2 * per_expert)), 16), 128 if per_expert > 128 else 64, widest_tile(target)
        )
    else:
        tokens = 16 if problem.sparse or per_expert <= 8 else 32 if per_expert <= 16 else 64
        tokens = 128 if per_expert > 64 + 64 * (problem.format == "w8a8") or not target.is_gpu else tokens
        tokens = min(tokens, 64) if has_blocks_on_hopper(problem, target) else tokens
    return with_tokens(tokens, problem, target)


def has_blocks_on_hopper(problem: Problem, target: Target) -> bool:
    """Each step waits for its product, so two small programs on a core beat one large one."""
    return problem.format == "w8a8" and problem.gate_up_group > 0 and target.arch == "sm_90"


def goes_wide(problem: Problem, target: Target) -> bool:
    """Whether `wide_kernel` is faster, where the weights' layout allows it."""
    is_busy = problem.tokens * problem.k >= 64 * problem.experts
    is_large = min(problem.hidden, problem.inner) >= 2048
    is_plain = problem.format == "float" and problem.weight_bits == 16
    return is_busy and is_large and is_plain and target.arch == "sm_90"


def unpacks_first(problem: Problem, target: Target) -> bool:
    """Whether it is faster to dequantize all experts into scratch memory, for `wide_kernel`."""
    fits = 6 * problem.experts * problem.hidden * problem.inner <= _MOST_UNPACKED
    is_busy = problem.tokens * problem.k >= 1024 * problem.experts
    plain = problem._replace(format="float", weight_bits=problem.input_bits)
    return problem.is_packed and fits and is_busy and goes_wide(plain, target)


def with_tokens(tokens: int, problem: Problem, target: Target) -> MoeConfig:
    if not target.is_gpu:  # the interpreter's cost is per step
        tiles = [ProjectionConfig(128, 256, 1, 4)] * 2
    elif problem.is_packed:
        tiles = [_packed_config(tokens, gated, problem, target) for gated in (True, False)]
    elif tokens == 1:
        tiles = [_gemv_config(gated, problem, target) for gated in (True, False)]
    else:
        tiles = [_gemm_config(tokens, gated, problem, target) for gated in (True, False)]
    return fitted(MoeConfig(tokens, *tiles), problem, target)


def _gemv_config(gated: bool, problem: Problem, target: Target) -> ProjectionConfig:
    lanes, size_k = (2, problem.hidden) if gated else (power_of_two(problem.k), problem.inner)
    if gated and problem.format == "w8a8":
        return ProjectionConfig(2, 2048, 1, 4)
    if problem.format == "w8a8":
        return ProjectionConfig(8, max(2048 // lanes, 32), 1, 8 if lanes >= 8 else 4)
    step = 512 if size_k >= 2048 and lanes <= 4 else 256
    block_n = 4 if lanes == 8 and target.arch == "sm_90" else max(4096 // (lanes * step), 1)
    return ProjectionConfig(block_n, step, 3 if step == 512 and lanes <= 2 else 4, 4)


def _packed_config(tokens: int, gated: bool, problem: Problem, target: Target) -> ProjectionConfig:
    if tokens == 1:
        lanes, block_k = 2 if gated else power_of_two(problem.k), 256 if problem.weight_bits == 4 else 64
        splits = 2 if (problem.hidden if gated else problem.inner) >= 8 * block_k else 1
        return ProjectionConfig(16, block_k, 3, min(lanes * splits, 8))
    if tokens == MMA_PAIRS:
        return ProjectionConfig(32 // (1 + gated), 256, 2, 2)
    rows, block_k, stages, warps = gemm_tile(tokens, problem.weight_bits, problem.input_bits // 8, target)
    if tokens >= 64 and target.arch == "sm_90":
        rows, warps = 128, tokens // 16
    return ProjectionConfig(rows // (1 + gated), block_k, stages, min(warps, 8))


def _gemm_config(tokens: int, gated: bool, problem: Problem, target: Target) -> ProjectionConfig:
    threads = 128  # `step` is in bytes of a row
    if tokens < 64:
        block_n, step, stages = 64, 256, 3 if gated else 4
    else:
        widest = 64 if target.multiplies_in_registers else 128
        block_n, step, stages = min(tokens, widest) * (1 if gated else 2), 128, 4
        threads = 256 if tokens > 64 else 128
        if problem.format == "w8a8":  # each step has an accumulator of its own
            block_n, threads = 64 if gated else 128, 256
            threads = 128 if tokens == 64 and has_blocks_on_hopper(problem, target) else threads
            stages = 3 if gated and target.arch == "sm_100" else stages  # a fourth spills there
    block_k = step * 8 // max(problem.weight_bits, problem.input_bits // 2)
    return ProjectionConfig(block_n, block_k, stages, max(threads // target.wave_size, 4))


def fitted(moe_config: MoeConfig, problem: Problem, target: Target) -> MoeConfig:
    """The nearest launch config that the scales allow and that fits shared memory."""
    if moe_config.tokens == MMA_PAIRS:
        return moe_config

    def fit(config: ProjectionConfig, weights: int, size_k: int, group: int) -> ProjectionConfig:
        step, least = min(config.block_k, max(power_of_two(size_k), 64)), 32
        if problem.is_packed:  # its tiles suit the tensor cores, even for one token
            step, least, group = min(max(step, 64), 512), 64, 0
            config = config._replace(block_n=max(config.block_n, 16))
        step = max(step, group) if moe_config.tokens == 1 else group or step
        if moe_config.tokens > 1 and target.is_gpu:
            bits = weights * config.block_n * problem.weight_bits + moe_config.tokens * problem.input_bits
            room = target.shared_memory * 7 // 8
            while step > least and not group and bits * step // 8 > room // 2:
                step //= 2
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
