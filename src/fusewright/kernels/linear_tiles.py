"""Launch heuristics of the matmul for few tokens."""

import functools
from typing import NamedTuple

from triton import next_power_of_2

from fusewright.definitions.linear import BLOCK
from fusewright.target import Target


class LinearTile(NamedTuple):
    tokens: int
    columns: int
    depth: int
    stages: int
    warps: int
    prefetch: int  # elements of each weight row to fetch into L2 before the input is ready
    imprecise_depth: int | None  # how many FP8 products the matrix units may sum on their own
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
    return min(max(next_power_of_2(tokens), 16), 128)


@functools.cache
def choose_tile(problem: Problem, target: Target) -> LinearTile:
    columns = 64 if problem.width >= 32 * target.cores else 16
    depth = BLOCK if problem.blocks else 256 // problem.itemsize
    stage = (columns * (1 + problem.gated) + problem.tokens) * depth * problem.itemsize
    stages = max(1, min(6, target.shared_memory // 2 // stage))
    imprecise = depth if problem.itemsize == 1 else None
    return LinearTile(problem.tokens, columns, depth, stages, 4, 0, imprecise, target.overlaps_launches)
