"""Launch heuristics of the attention kernel."""

import functools
from typing import NamedTuple

from fusewright.kernels.launch import power_of_two
from fusewright.target import Target

MOST_SPLITS = 32
_LONGEST_UNSPLIT = 1024  # up to here, joining the parts costs as much as splitting saves


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    scan: int  # how many entries of a mask's row are searched at once
    stages: int
    warps: int
    overlap: bool


@functools.cache
def choose_tile(group: int, one_token: bool, key_bytes: int, crowded: bool, target: Target) -> AttentionTile:
    """`key_bytes` is one key and its value. With `crowded`, several programs should share a core."""
    rows = min(max(power_of_two(group), 16), 64) if one_token else 64
    keys = 128 if one_token and not crowded else 64
    room = target.shared_memory // 2 if crowded or not one_token else target.shared_memory * 7 // 8
    while keys > 16 and 2 * keys * key_bytes > room:
        keys //= 2
    stages = max(1, min(4, room // (keys * key_bytes)))
    return AttentionTile(rows, keys, 1024 if one_token else 64, stages, 4, target.overlaps_launches)


def split_count(programs: int, length: int, target: Target) -> int:
    if length <= _LONGEST_UNSPLIT:
        return 1
    return max(1, min(target.cores // programs, length // 128, MOST_SPLITS))
