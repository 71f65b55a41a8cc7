"""The rows that a program owns, of weights that stand side by side or are the halves of a gate."""

import triton
import triton.language as tl


@triton.jit
def pointer_of(tensors, which, OP: tl.constexpr, ALIGNED: tl.constexpr = False):
    """With `ALIGNED`, each tensor starts at a multiple of 16 bytes.

    For AMD, a choice of pointers by row fails before Triton 3.8, and from then on is read element by element.
    """
    pointer = tensors[0]
    if OP.amd and len(which.shape) > 0:
        address = pointer.to(tl.int64)
        for i in tl.static_range(1, len(tensors)):
            address = tl.where(which == i, tensors[i].to(tl.int64), address)
        pointer = address.to(tensors[0].dtype)
        if ALIGNED:
            pointer = tl.multiple_of(pointer, (16, 16))
    else:
        for i in tl.static_range(1, len(tensors)):
            pointer = tl.where(which == i, tensors[i], pointer)
    return pointer


@triton.jit
def program_rows(SIZES_N: tl.constexpr, ACT: tl.constexpr, BLOCK_N: tl.constexpr, rows=None):
    """Each row's weight and channel. Then the program's columns of the output, and which of them exist."""
    first, size_n, offset = (
        tl.program_id(0) * BLOCK_N,
        tl.full((), SIZES_N[0], tl.int32),
        tl.zeros((), tl.int32),
    )
    if rows is None:
        rows = tl.arange(0, BLOCK_N if ACT is None else 2 * BLOCK_N)[:, None]
    if ACT is None:
        which, channels = tl.zeros((), tl.int32), rows
        for i in tl.static_range(1, len(SIZES_N)):
            if first >= size_n:
                first -= tl.cdiv(size_n, BLOCK_N) * BLOCK_N
                which, offset, size_n = which + 1, offset + size_n, tl.full((), SIZES_N[i], tl.int32)
    else:
        which, channels = stacked_rows(rows, BLOCK_N)
    wanted = first + tl.arange(0, BLOCK_N)[:, None]
    return which, tl.minimum(first + channels, size_n - 1).to(tl.int64), offset + wanted, wanted < size_n


@triton.jit
def stacked_rows(rows, BLOCK_N: tl.constexpr):
    """Each row's half and channel, in a tile where one thread gets a channel's gate and its up."""
    RUN: tl.constexpr = min(BLOCK_N, 8)
    return rows // RUN % 2, rows // (2 * RUN) * RUN + rows % RUN


@triton.jit
def halves(total):
    """The gate and up of `stacked_rows`."""
    BLOCK_N: tl.constexpr = total.shape[0] // 2
    RUN: tl.constexpr = min(BLOCK_N, 8)
    runs = tl.permute(tl.reshape(total, (BLOCK_N // RUN, 2, RUN, total.shape[1])), (0, 2, 3, 1))
    return tl.split(tl.reshape(runs, (BLOCK_N, total.shape[1], 2)))
