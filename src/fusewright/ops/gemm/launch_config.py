"""Launch heuristics of the GEMM for few tokens, from sweeps of whole layers on an H100 and an H200.

K is never split among programs, which gains nothing from 1 to 64 tokens.
"""

import functools
from typing import NamedTuple

from fusewright.ops.launch import power_of_two
from fusewright.ops.weight import BLOCK
from fusewright.target import Target


class GemmConfig(NamedTuple):
    tokens: int  # 1 multiplies without the tensor cores
    block_n: int
    block_k: int
    stages: int
    warps: int
    prefetch: int  # elements of each weight row to fetch into L2 before the input is ready
    overlap: bool


class Problem(NamedTuple):
    tokens: int  # rounded up by `choose_block_m`
    size_n: int
    size_k: int
    itemsize: int
    fp8: bool
    blocks: bool
    gated: bool
    aligned: bool  # every weight row starts at a multiple of 16 bytes


def choose_block_m(tokens: int) -> int:
    return 1 if tokens == 1 else min(max(power_of_two(tokens), 16), 128)


@functools.cache
def choose_config(problem: Problem, target: Target) -> GemmConfig:
    large_fp8 = problem.fp8 and problem.size_n * problem.size_k > 2**23  # converting it takes too long
    by_gemv = problem.tokens == 1 and not (problem.blocks or large_fp8)
    tokens = 1 if by_gemv else max(problem.tokens, 16)
    warps = 4
    if not target.is_gpu:  # the interpreter's cost is per step
        block_n = block_k = BLOCK if problem.blocks else 512
        stages = 1
    elif by_gemv:
        block_n, block_k, stages, warps = _gemv_config(problem, target)
    else:
        block_n, block_k, stages = _gemm_config(problem, tokens, target)
    prefetch = _prefetch(problem, target)
    return GemmConfig(tokens, block_n, block_k, stages, warps, prefetch, target.overlaps_launches)


def _prefetch(problem: Problem, target: Target) -> int:
    """A narrow weight fits into L2 whole. Of a wide one, all but each row's start is evicted unused."""
    if not (target.overlaps_launches and problem.aligned):
        return 0
    most = 4096 if problem.size_n <= 16 * target.cores else 1024 if _is_shallow_gate(problem) else 512
    return min(problem.size_k * problem.itemsize // 512 * 512, most) // problem.itemsize


def _is_shallow_gate(problem: Problem) -> bool:
    return problem.gated and problem.size_k <= 1024


def _gemv_config(problem: Problem, target: Target) -> tuple[int, int, int, int]:
    """A narrow weight needs more programs to reach every core. A small one is bound by latency, and is
    read without a pipeline, all at once.
    """
    is_narrow = problem.size_n <= 16 * target.cores
    if _is_shallow_gate(problem):
        return 8, 512, 1, 4
    if is_narrow and problem.size_k <= 4096:
        whole = max(power_of_two(problem.size_k), 256)
        is_router = problem.size_n <= target.cores and whole >= 2048
        return (1, whole, 1, 8) if is_router else (2, min(whole, 2048), 1, 4)
    if is_narrow or problem.size_k > 8192:
        return 4, 1024, 3, 4
    return (16, 256, 4, 4) if problem.size_k <= 1024 else (8, 512, 3, 4)


def _gemm_config(problem: Problem, tokens: int, target: Target) -> tuple[int, int, int]:
    """A program that has a core to itself needs twice the bytes in flight of those that share one."""
    block_n, step = 64, BLOCK if problem.blocks else 256  # bytes of each row
    shares_cores = problem.size_n > block_n * target.cores and tokens < 64
    in_flight = (1024 if problem.gated else 768) if shares_cores else 1536
    plain_fp8 = problem.fp8 and not (problem.blocks or problem.gated)
    if plain_fp8 and tokens == 64 and problem.size_n > 192 * target.cores:
        block_n, step, in_flight = 128, 128, 384  # half as many programs read the tokens, three to a core
    room = target.shared_memory * 7 // 8 // ((block_n * (1 + problem.gated) + tokens) * step)
    return block_n, step // problem.itemsize, max(1, min(in_flight // step, room, target.max_stages))
