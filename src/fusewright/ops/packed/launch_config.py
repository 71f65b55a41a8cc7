"""Launch heuristics of the GEMM on packed weights, from sweeps on an H100."""

import functools
from typing import NamedTuple

from fusewright.ops.launch import power_of_two
from fusewright.target import Target

PERMUTES_FROM = 64  # tokens in a tile, from which a copy of `x` costs less than permuting it in each program
_GEMV_STEPS = 6  # that a thread's registers hold


class PackedConfig(NamedTuple):
    tokens: int  # 1 is the GEMV
    block_n: int
    block_k: int
    stages: int  # for the GEMV, the steps that are fetched before its input is ready
    warps: int
    overlap: bool
    splits: int = 1


def widest_tile(target: Target) -> int:
    """In tokens. Only Hopper's registers hold more accumulators beside the unpacked weights."""
    return 256 if target.arch == "sm_90" else 64


def unpacks_first(tokens: int, target: Target) -> bool:
    """Whether it is faster to dequantize the weights into scratch memory, and call the vendor's GEMM."""
    return tokens > (2048 if target.arch == "sm_90" else 256)


def gemm_tile(tokens: int, bits: int, itemsize: int, target: Target) -> tuple[int, int, int, int]:
    """Rows, `block_k`, stages and warps for a tile of so many tokens, of dense layers and experts alike."""
    if not target.is_gpu:  # the interpreter's cost is per step
        return 256, 256, 1, 4
    rows, block_k, stages, warps = (
        (64, 256, 3, 4) if tokens <= 32 else (128, 64 if tokens == 256 else 128, 4, 8)
    )
    if target.arch != "sm_90" or bits == 8 or itemsize == 4:
        block_k = 64 if tokens > 32 or itemsize == 4 else 128
    room = target.shared_memory * 3 // 4 // (block_k * (rows * bits // 8 + tokens * itemsize))
    return rows, block_k, max(1, min(stages, room, target.max_stages)), warps * 32 // target.wave_size


@functools.cache
def gemm_config(
    tokens: int, size_n: int, size_k: int, bits: int, itemsize: int, gated: bool, target: Target
) -> PackedConfig:
    """`tokens` is a power of two. K is split while cores are idle, but not under a gate."""
    tile = min(max(tokens, 16), widest_tile(target))
    rows, block_k, stages, warps = gemm_tile(tile, bits, itemsize, target)
    programs = -(-size_n // rows) * -(-tokens // tile)
    wanted = target.cores * (3 if rows == 64 else 1) // programs if target.is_gpu else 2
    splits = 1 if gated else max(min(wanted, size_k // (2 * block_k), 8), 1)
    return PackedConfig(tile, rows // (1 + gated), block_k, stages, warps, target.overlaps_launches, splits)


@functools.cache
def gemv_config(size_k: int, gated: bool, target: Target) -> PackedConfig:
    """A thread takes 32 weights of each row in each step, so warps divide K."""
    if not target.is_gpu:
        return PackedConfig(1, 256, 512, 1, 4, False)
    step = 32 * target.wave_size
    warps = min(power_of_two(-(-size_k // (step * _GEMV_STEPS))), 8)
    if target.vendor != "nvidia":  # more would spill
        return PackedConfig(1, 4 // (1 + gated), step * warps, 1, warps, False)
    rows = 4 if warps == 1 else 8
    return PackedConfig(1, rows // (1 + gated), step * warps, 20 // rows, warps, target.overlaps_launches)
