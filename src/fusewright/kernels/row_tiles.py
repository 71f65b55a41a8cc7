"""Launch heuristics of the row kernel."""

import functools
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from fusewright.target import Target

_PER_LOAD = 8  # 16 bytes of bf16
_WIDEST_RESIDENT = 32768


class RowTile(NamedTuple):
    rows: int
    chunk: int
    chunks: int
    splits: int  # programs that share a row; only where nothing is reduced along it
    resident: bool
    warps: int
    overlap: bool


@functools.cache
def choose_tile(span: int, reduces: bool, group_size: int, target: Target) -> RowTile:
    """The tile for rows of `span` columns.

    The token count plays no part: it would change the order of summation, and with it a row's bits.
    """
    per_warp = target.wave_size * _PER_LOAD
    overlap = target.overlaps_launches
    if span <= 1024:
        chunk = max(next_power_of_2(span), group_size)
        rows = 1024 // chunk
        return RowTile(rows, chunk, 1, 1, True, 1024 // per_warp, overlap)
    if not reduces:
        return RowTile(1, 1024, 1, cdiv(span, 1024), True, 1024 // per_warp, overlap)
    if span > _WIDEST_RESIDENT:
        return RowTile(1, target.max_warps * per_warp, 1, 1, False, target.max_warps, overlap)
    warps = min(next_power_of_2(cdiv(span, 2 * per_warp)), target.max_warps)
    chunk = warps * per_warp
    return RowTile(1, chunk, cdiv(span, chunk), 1, True, warps, overlap)
