"""Families of dtypes, and the error between two tensors."""

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PLAIN_DTYPES = (*FLOAT_DTYPES, torch.float64)  # whose values need no scale
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def is_fp8(dtype: torch.dtype) -> bool:
    """Any 8-bit float, whether or not a kernel takes it."""
    return dtype.is_floating_point and torch.finfo(dtype).bits == 8
