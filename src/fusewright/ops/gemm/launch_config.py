"""Launch heuristics of the GEMM for few tokens, from sweeps of whole layers on an H100 and an H200.

K is never split among programs, which gains nothing from 1 to 64 tokens.
"""

import functools
from typing import NamedTuple

from fusewright.ops.launch import power_of_two
from fusewright.ops.weight import BLOCK
from fusewright.target import Target

_LONGEST_ROW = 2**17  # bytes that the GEMV's registers hold


class GemmConfig(NamedTuple):
    tokens: int  # 1 is the GEMV, which uses no tensor cores
    block_n: int
    block_k: int
    stages: int
    warps: int
    prefetch: int  # elements of each weight row to fetch into L2 before the input is ready
    overlap: bool
    lanes: int = 1  # columns of the MMA for each token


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
    return 1 if tokens == 1 else min(max(power_of_two(tokens), 8), 128)


def suits_gemv(problem: Problem) -> bool:
    large_fp8 = problem.fp8 and problem.size_n * problem.size_k > 2**23  # converting it takes too long
    fits = problem.size_k * problem.itemsize <= _LONGEST_ROW
    return problem.tokens == 1 and fits and not (problem.blocks or large_fp8)


@functools.cache
def gemv_config(problem: Problem, target: Target) -> GemmConfig:
    """A thread reads 16 bytes at a time, two or more times from each row. Every core gets a program."""
    runs, halves = -(-problem.size_k * problem.itemsize // 16), 1 + problem.gated
    threads = min(max(_rounded_down(runs // 2), 64), 256)
    reads = 4 if not problem.aligned else 8 if threads == 256 else 16
    rows = min(reads // -(-runs // threads), power_of_two(problem.size_n * halves // target.cores), 8)
    block_n = _rounded_down(rows // halves) if target.is_gpu else 512  # the interpreter's cost is per program
    block_k = threads * 16 // problem.itemsize
    return GemmConfig(1, block_n, block_k, 1, threads // target.wave_size, 0, target.overlaps_launches)


def _rounded_down(size: int) -> int:
    return power_of_two(size // 2 + 1)


@functools.cache
def gemm_config(problem: Problem, target: Target) -> GemmConfig:
    tokens = max(problem.tokens, 16)
    if target.is_gpu:
        tile = _tile(problem, tokens, target)
    else:  # the interpreter's cost is per step
        tile = (BLOCK, 2 * BLOCK, 1) if problem.blocks else (512, 512, 1)
    lanes = 2 if problem.blocks and problem.tokens <= 8 and tile[1] > BLOCK else 1
    return GemmConfig(tokens // lanes, *tile, 4, _prefetch(problem, target), target.overlaps_launches, lanes)


def _prefetch(problem: Problem, target: Target) -> int:
    """A narrow weight fits into L2 whole. Of a wide one, all but each row's start is evicted unused."""
    if not (target.overlaps_launches and problem.aligned):
        return 0
    is_shallow_gate = problem.gated and problem.size_k <= 1024
    most = 4096 if problem.size_n <= 16 * target.cores else 1024 if is_shallow_gate else 512
    return min(problem.size_k * problem.itemsize // 512 * 512, most) // problem.itemsize


def _tile(problem: Problem, tokens: int, target: Target) -> tuple[int, int, int]:
    """A program that has a core to itself needs twice the bytes in flight of those that share one."""
    takes_two_blocks = target.arch == "sm_90" and tokens <= 32  # elsewhere they would spill, or cost stages
    block_n, step = 64, BLOCK if problem.blocks and not takes_two_blocks else 256  # bytes of each row
    shares_cores = problem.size_n > block_n * target.cores and tokens < 64
    in_flight = (1280 if problem.gated else 768) if shares_cores else 1536
    plain_fp8 = problem.fp8 and not (problem.blocks or problem.gated)
    if plain_fp8 and tokens == 64 and problem.size_n > 192 * target.cores:
        block_n, step, in_flight = 128, 128, 384  # half as many programs read the tokens, three to a core
    room = target.shared_memory * 15 // 16 // ((block_n * (1 + problem.gated) + tokens) * step)
    return block_n, step // problem.itemsize, max(1, min(in_flight // step, room, target.max_stages))
