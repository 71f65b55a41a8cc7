"""Launch heuristics of the experts' kernels, from sweeps on an H100."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ops.experts.spec import is_sparse
from fusewright.ops.launch import power_of_two
from fusewright.target import Target


class Tile(NamedTuple):
    columns: int
    depth: int
    stages: int
    warps: int


class Tiling(NamedTuple):
    tokens: int  # pairs in a block; 1 is the vector kernel
    gate_up: Tile
    down: Tile


class Problem(NamedTuple):
    tokens: int  # rounded up to a power of two
    k: int
    experts: int
    hidden: int
    inner: int
    format: str
    weight_bits: int
    input_bits: int
    # For each projection, the step along the depth that one scale covers, or 0.
    gate_up_group: int
    down_group: int

    @property
    def sparse(self) -> bool:
        return is_sparse(self.tokens, self.k, self.experts)

    @property
    def suits_vectors(self) -> bool:
        has_groups = self.gate_up_group or self.down_group
        return self.sparse and self.format in ("float", "w8a8", "mxfp4") and not has_groups


@functools.cache
def choose_tiling(problem: Problem, target: Target) -> Tiling:
    per_expert = problem.tokens * problem.k / problem.experts
    if problem.suits_vectors:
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
    """Whether `jit/moe_wide.py` is faster, where the weights' layout allows it."""
    is_busy = problem.tokens * problem.k >= 64 * problem.experts
    is_large = min(problem.hidden, problem.inner) >= 2048
    is_plain = problem.format == "float" and problem.weight_bits == 16
    return is_busy and is_large and is_plain and target.arch == "sm_90"


def with_tokens(tokens: int, problem: Problem, target: Target) -> Tiling:
    if not target.is_gpu:  # the interpreter's cost is per step
        tiles = [Tile(128, 256, 1, 4)] * 2
    elif tokens == 1:
        tiles = [_vector_tile(gated, problem, target) for gated in (True, False)]
    else:
        tiles = [_matrix_tile(tokens, gated, problem, target) for gated in (True, False)]
    return fitted(Tiling(tokens, *tiles), problem, target)


def _vector_tile(gated: bool, problem: Problem, target: Target) -> Tile:
    lanes, depth = (2, problem.hidden) if gated else (power_of_two(problem.k), problem.inner)
    if problem.format == "mxfp4":  # eight columns are 4% faster with Triton 3.6, and spill with 3.9
        return Tile(4, 1024, 1, min(lanes, 8))
    if gated and problem.format == "w8a8":
        return Tile(2, 2048, 1, 4)
    if problem.format == "w8a8":
        return Tile(8, max(2048 // lanes, 32), 1, 8 if lanes >= 8 else 4)
    step = 512 if depth >= 2048 and lanes <= 4 else 256
    columns = 4 if lanes == 8 and target.arch == "sm_90" else max(4096 // (lanes * step), 1)
    return Tile(columns, step, 3 if step == 512 and lanes <= 2 else 4, 4)


def _unpacks_in_registers(problem: Problem, target: Target) -> bool:
    """With two warps, Triton multiplies MXFP4 where it unpacks it, and not by way of shared memory."""
    return problem.format == "mxfp4" and target.vendor == "nvidia" and target.is_gpu


def _matrix_tile(tokens: int, gated: bool, problem: Problem, target: Target) -> Tile:
    if _unpacks_in_registers(problem, target) and tokens <= 32:
        if tokens == 32:
            return Tile(32 if gated else 64, 128, 3, 2)
        return Tile(32, 128, 4, 2) if gated else Tile(32, 256, 3, 2)
    threads = 128
    if problem.format == "mxfp4":  # larger tiles unpack far more slowly
        columns, step, stages = (64, 64, 3) if gated else (32, 128, 4)  # `step` is in bytes of a row
        step *= 1 + problem.sparse
    elif tokens < 64:
        columns, step, stages = 64, 256, 3 if gated else 4
    else:
        widest = 64 if target.multiplies_in_registers else 128
        columns, step, stages = min(tokens, widest) * (1 if gated else 2), 128, 4
        threads = 256 if tokens > 64 else 128
        if problem.format == "w8a8":  # each step has an accumulator of its own
            columns, threads = 64 if gated else 128, 256
            stages = 3 if gated and target.arch == "sm_100" else stages  # a fourth spills there
    depth = step * 8 // max(problem.weight_bits, problem.input_bits // 2)
    return Tile(columns, depth, stages, max(threads // target.wave_size, 4))


def fitted(tiling: Tiling, problem: Problem, target: Target) -> Tiling:
    """The nearest tiling that the scales allow and that fits shared memory."""

    def fit(tile: Tile, weights: int, depth: int, group: int) -> Tile:
        step = min(tile.depth, max(power_of_two(depth), 64), group or tile.depth)
        step = group if group and problem.format == "w8a8" else step
        step = max(step, 64) if problem.format == "mxfp4" else step
        if tiling.tokens > 1 and target.is_gpu:
            bits = weights * tile.columns * problem.weight_bits + tiling.tokens * problem.input_bits
            room = target.shared_memory * 7 // 8
            while step > 32 and not group and bits * step // 8 > room // 2:
                step //= 2
            if problem.format == "mxfp4" and target.vendor == "amd":  # Triton 3.6 fails on a smaller step
                step = max(step, 64, 8 * tile.warps * target.wave_size // tiling.tokens)
            stages = min(tile.stages, room // (bits * step // 8), target.max_stages)
            tile = tile._replace(stages=max(stages, 1))
        return tile._replace(depth=step, warps=min(tile.warps, target.max_warps))

    return Tiling(
        tiling.tokens,
        fit(tiling.gate_up, 2, problem.hidden, problem.gate_up_group),
        fit(tiling.down, 1, problem.inner, problem.down_group),
    )


def neighbours(tile: Tile, tokens: int) -> Iterator[Tile]:
    """The tiles that tuning tries next."""
    columns, depth, stages, warps = tile
    narrowest, accumulators = (1, 2**13) if tokens == 1 else (16, 2**15)
    for other in (
        Tile(columns * 2, depth, stages, warps),
        Tile(columns // 2, depth, stages, warps),
        Tile(columns, depth * 2, stages, warps),
        Tile(columns, depth // 2, stages, warps),
        Tile(columns, depth // 2, stages * 2, warps),
        Tile(columns, depth, stages + 1 + (stages > 3), warps),
        Tile(columns, depth, stages - 1 - (stages == 3 and tokens == 1), warps),
        Tile(columns, depth, stages, 4 if warps >= 8 else 2 * warps),
        Tile(columns * 2, depth, stages, 8),
    ):
        fits = other.columns * (other.depth if tokens == 1 else tokens) <= accumulators
        if fits and other.columns >= narrowest and other.depth >= 32 and other.stages >= 1:
            yield other
