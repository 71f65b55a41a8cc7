"""Launch heuristics of the GEMM on packed weights, from sweeps on an H100."""

import functools
from typing import NamedTuple

from fusewright.target import Target

PERMUTES_FROM = 16  # tokens in a tile, from which a copy of `x` costs less than permuting it in each program


class PackedConfig(NamedTuple):
    tokens: int  # 1 is the GEMV
    block_n: int
    block_k: int
    stages: int  # for the GEMV and `mma_product`, the steps that are fetched before the input is ready
    warps: int
    overlap: bool
    splits: int = 1


def widest_tile(target: Target) -> int:
    """In tokens. Only Hopper's registers hold more accumulators beside the unpacked weights."""
    return 256 if target.arch == "sm_90" else 64


def unpacks_first(tokens: int, target: Target) -> bool:
    """Whether it is faster to dequantize the weights into scratch memory, and call the vendor's GEMM."""
    return tokens > (640 if target.arch == "sm_90" else 256)


def gemm_tile(tokens: int, bits: int, itemsize: int, target: Target) -> tuple[int, int, int, int]:
    """Rows, `block_k`, stages and warps for a tile of so many tokens, of dense layers and experts alike."""
    if not target.is_gpu:  # the interpreter's cost is per step
        return 256, 256, 1, 4
    rows, warps, block_k, stages = 64, 4, 256 if tokens <= 32 else 64, 4 if 32 < tokens < 256 else 3
    if target.arch != "sm_90" or bits == 8 or itemsize == 4:
        block_k = 64 if tokens > 32 or itemsize == 4 else 128
    room = target.shared_memory * 3 // 4 // (block_k * (rows * bits // 8 + tokens * itemsize))
    return rows, block_k, max(1, min(stages, room, target.max_stages)), warps


@functools.cache
def gemm_config(
    tokens: int, size_n: int, size_k: int, bits: int, itemsize: int, gated: bool, target: Target
) -> PackedConfig:
    """`tokens` is a power of two. K is split while cores are idle, but not under a gate."""
    tile = min(max(tokens, 8 if target.arch == "sm_90" else 16), widest_tile(target))
    rows, block_k, stages, warps = gemm_tile(tile, bits, itemsize, target)
    programs = -(-size_n // rows) * -(-tokens // tile)
    wanted = target.cores * (2 if tile == 256 else 3) // programs if target.is_gpu else 2
    splits = 1 if gated else max(min(wanted, size_k // (2 * block_k), 8), 1)
    return PackedConfig(tile, rows // (1 + gated), block_k, stages, warps, target.overlaps_launches, splits)


@functools.cache
def gemv_config(size_n: int, size_k: int, gated: bool, target: Target) -> PackedConfig:
    """A thread takes 32 weights of each row in each step, so warps divide K."""
    if not target.is_gpu:
        return PackedConfig(1, 256, 512, 1, 4, False)
    step = 32 * target.wave_size
    if size_k > 6 * step:
        rows, early, warps = 4, 1, 4 if target.arch == "sm_100" else 2  # there more steps would spill
    elif target.vendor != "nvidia":  # more would spill
        rows, early, warps = 4, 1, 1
    else:
        rows, early, warps = (8, 3, 2) if size_n <= 6144 and size_k > 4 * step else (4, 3, 1)
    return PackedConfig(1, rows // (1 + gated), step * warps, early, warps, target.overlaps_launches)


@functools.cache
def mma_config(
    tokens: int, size_n: int, size_k: int, format: str, gated: bool, target: Target
) -> PackedConfig | None:
    """`None` where another kernel is faster. A fourth stage pays unless it causes a second wave."""
    if tokens > 8 or (tokens == 1 and format == "int4"):
        return None
    stages = 3 if tokens <= 4 and (size_k > 8192 or 48 * target.cores < size_n <= 64 * target.cores) else 4
    return PackedConfig(4 if tokens <= 4 else 8, 16 // (1 + gated), 512, stages, 4, target.overlaps_launches)
