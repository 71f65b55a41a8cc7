"""Launch heuristics of the matmul for few tokens, from sweeps of whole layers on an H100."""

import functools
from typing import NamedTuple

from fusewright.definitions.linear import BLOCK
from fusewright.kernels.launch import power_of_two
from fusewright.target import Target


class LinearTile(NamedTuple):
    tokens: int  # 1 multiplies without the matrix units
    columns: int
    depth: int
    stages: int
    warps: int
    prefetch: int  # elements of each weight row to fetch into L2 before the input is ready
    overlap: bool


class Problem(NamedTuple):
    tokens: int  # rounded up by `token_tile`
    width: int
    depth: int
    itemsize: int
    blocks: bool
    gated: bool
    aligned: bool  # every weight row starts at a multiple of 16 bytes


def token_tile(tokens: int) -> int:
    return 1 if tokens == 1 else min(max(power_of_two(tokens), 16), 128)


@functools.cache
def choose_tile(problem: Problem, target: Target) -> LinearTile:
    tokens, size = max(problem.tokens, 16), problem.itemsize
    if not target.is_gpu:  # the interpreter's cost is per step
        return LinearTile(
            tokens, BLOCK if problem.blocks else 512, BLOCK if problem.blocks else 512, 1, 4, 0, False
        )
    columns = 64 if problem.width >= 16 * target.cores else 16
    depth = BLOCK if problem.blocks else (256 if columns == 64 else 512) // size
    crowded = problem.width > columns * target.cores
    stage = (columns * (1 + problem.gated) + tokens) * depth * size
    stages = max(1, min(3 if crowded else 6, target.shared_memory * 7 // 8 // stage))
    return LinearTile(
        tokens, columns, depth, stages, 4, _prefetch(problem, crowded, target), target.overlaps_launches
    )


def _prefetch(problem: Problem, crowded: bool, target: Target) -> int:
    wanted = (512 if crowded else 1024) // problem.itemsize
    return wanted if target.overlaps_launches and problem.aligned and wanted <= problem.depth else 0
