"""The order in which AITER's GEMM kernels read a weight. The shape stays as it was.

In each band of 16 rows, the first few columns of every row come first, then the next few of every row.
"""

from torch import Tensor

BAND = 16


def shuffle_step(weight: Tensor) -> int:
    """The columns that AITER keeps together: 16 bytes."""
    return 16 // weight.itemsize


def shuffled(weight: Tensor, step: int) -> Tensor:
    return _swapped(weight, BAND, weight.shape[-1] // step, step)


def unshuffled(weight: Tensor, step: int) -> Tensor:
    return _swapped(weight, weight.shape[-1] // step, BAND, step)


def _swapped(weight: Tensor, outer: int, inner: int, step: int) -> Tensor:
    return weight.reshape(-1, outer, inner, step).transpose(1, 2).reshape(weight.shape)
