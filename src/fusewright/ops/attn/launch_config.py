"""Launch heuristics of the attention kernel, from sweeps of whole layers on an H100 and an H200."""

import functools
from typing import NamedTuple

from fusewright.ops.attn.spec import LONG_CACHE
from fusewright.ops.launch import power_of_two
from fusewright.target import Target

_MOST_SPLITS = 32
_SHORTEST_SPLIT = 64


class AttentionConfig(NamedTuple):
    rows: int
    keys: int
    scan: int  # how many entries of a mask's row are searched at once
    stages: int
    warps: int
    overlap: bool
    in_one_page: bool = False  # a step's keys are, so one lookup finds them all
    skips_mask: bool = True  # a loop of its own takes the keys that all rows see


@functools.cache
def choose_config(
    queries: int, decodes: bool, masked: bool, key_bytes: int, v_span: int, crowded: bool, target: Target
) -> AttentionConfig:
    """`queries` share a KV head if it `decodes`. `key_bytes` is one key and its value.

    With `crowded`, there are more programs than cores.
    """
    keys, room = 64, target.shared_memory // 2
    if decodes:
        warps = 8 if crowded and target.arch != "sm_100" else 4  # there eight spill, with Triton 3.6
        rows, scan, stages = min(max(power_of_two(queries), 16), 64), 1024, 2
    elif target.multiplies_in_registers:  # a larger tile would spill
        rows, keys, scan, stages, warps = 64, 32, 1024, 3, 4
    else:
        wide = masked and key_bytes <= 512 and target.shared_memory > 2**17
        rows, scan, stages, warps = 128 if wide else 64, 1024, 3, 8 if wide else 4
    if v_span > 256 and key_bytes <= 2048 and target.arch == "sm_90" and not decodes:
        return AttentionConfig(64, 32, scan, 2, 8, target.overlaps_launches)  # three times as fast as 32 rows
    if v_span > 128:
        rows, warps = _for_wide_heads(rows, warps, decodes, v_span, target)
    while keys > 16 and 2 * keys * key_bytes > room:
        keys //= 2
    stages = max(1, min(stages, room // (keys * key_bytes)))
    if target.multiplies_in_registers and keys * key_bytes <= room:  # two stages take one buffer
        stages = max(stages, 2)
    return AttentionConfig(rows, keys, scan, stages, warps, target.overlaps_launches)


def _for_wide_heads(rows: int, warps: int, decodes: bool, v_span: int, target: Target) -> tuple[int, int]:
    """Rows and warps whose results fit in registers."""
    if target.arch == "sm_90" and not decodes:
        return (128 if v_span <= 256 else 32), 8
    rows = min(rows, max((2**14 if target.arch == "sm_90" else 2**13) // v_span, 16))
    return rows, min(8, target.max_warps) if rows * v_span > 2**12 else warps


def for_decode(
    config: AttentionConfig, crowded: bool, length: int, key_bytes: int, is_fp8: bool, target: Target
) -> AttentionConfig:
    """On a contiguous cache. A second loop takes registers, and pays only if instructions are the bound."""
    is_long = length >= LONG_CACHE
    config = config._replace(skips_mask=is_fp8 or (is_long and config.rows > 16))
    is_lean = config.rows == 8 or (config.rows == 16 and (is_long or is_fp8))
    if crowded and is_lean and key_bytes <= 512 and target.arch == "sm_90":
        return config._replace(warps=4, stages=3)
    return config


def rotating_rows(group: int, span: int, itemsizes: tuple[int, int], target: Target) -> int | None:
    """The least tile for narrow 16-bit heads, each of whose rows a program rotates. AMD's MFMA has 16."""
    if group > 8 or span > 128 or itemsizes != (2, 2):
        return None
    return 16 if target.vendor == "amd" else 8


def short_config(programs: int, length: int, rows: int, target: Target) -> AttentionConfig | None:
    """If the cache is short, and each of its blocks gets a core."""
    config = AttentionConfig(rows, 128, 0, 1, 256 // target.wave_size, target.overlaps_launches)
    fits = length < LONG_CACHE and programs * (-(-length // config.keys) + 1) <= target.cores
    return config if fits else None


def split_count(programs: int, length: int, target: Target) -> int:
    """One core reads too slowly, so the keys are split while cores are idle."""
    return max(1, min(target.cores // programs, length // _SHORTEST_SPLIT, _MOST_SPLITS))


def decode_split_count(programs: int, length: int, config: AttentionConfig, target: Target) -> int:
    """Three small programs fit on a core, and hide each other's waits."""
    crowding = min(3 * target.cores // programs, length // (3 * _SHORTEST_SPLIT), 2 * _MOST_SPLITS)
    return max(split_count(programs, length, target), crowding if config.rows <= 16 else 1)


def join_warps(values: int) -> int:
    """As few as can hold a row's partial results, since one warp sums them without shared memory."""
    return min(max(values // 2048, 1), 4)
