"""Launch heuristics of the row kernel, from sweeps on an H100."""

import functools
from typing import NamedTuple

from triton import cdiv

from fusewright.ops.launch import power_of_two
from fusewright.target import Target

_CHUNK = 1024
_WIDEST_FOR_FEW_THREADS = 8192
_WIDEST_RESIDENT = 32768


class RowConfig(NamedTuple):
    rows: int
    chunk: int
    chunks: int
    splits: int  # programs that share a row; only where nothing is reduced along it
    resident: bool
    warps: int
    overlap: bool


@functools.cache
def choose_config(span: int, reduces: bool, group_size: int, target: Target) -> RowConfig:
    """The tile for rows of `span` columns.

    The token count plays no part: it would change the order of summation, and with it a row's bits.
    Few threads with many loads each beat the reverse, since their reductions cross fewer warps.
    """
    rows, chunk, splits, threads = 1, _CHUNK, 1, 128
    if span <= _CHUNK:
        chunk = max(power_of_two(span), group_size)
        rows = _CHUNK // chunk
    elif not reduces:
        splits = cdiv(span, chunk)
    elif span > _WIDEST_RESIDENT:
        chunk, threads = 8 * _CHUNK, 1024
    elif span > _WIDEST_FOR_FEW_THREADS:
        chunk, threads = 2 * _CHUNK, 512
    elif span > 4 * _CHUNK:
        chunk, threads = 2 * _CHUNK, 256
    if not target.is_gpu:  # the interpreter's cost is per program
        rows *= 16
    resident = not reduces or span <= _WIDEST_RESIDENT
    chunks = cdiv(span, chunk * splits) if resident else 1
    return RowConfig(
        rows, chunk, chunks, splits, resident, threads // target.wave_size, target.overlaps_launches
    )
