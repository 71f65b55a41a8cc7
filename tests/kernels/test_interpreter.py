"""bf16 and FP8 in Triton are what they are in torch: in the corrected interpreter, and on a GPU."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support.numerics import FP8_TYPES, randn


@triton.jit
def convert(source, result, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    tl.store(result + offsets, tl.load(source + offsets).to(result.dtype.element_ty))


@triton.jit
def square(source, result, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    matrix = tl.load(source + offsets)
    tl.store(result + offsets, tl.dot(matrix + matrix, matrix))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8_TYPES])
def test_casts_round_as_torch_does(dtype):
    noise = randn(4096, dtype=torch.float32) * randn(4096, dtype=torch.float32).exp() ** 3
    values = torch.cat([noise, noise.bfloat16().float()]).clamp(-240, 240)  # the second half holds FP8's ties
    narrow, wide = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    convert[(1,)](values, narrow, len(values))
    convert[(1,)](narrow, wide, len(values))
    assert torch.equal(wide, values.to(dtype).float())


def test_bf16_arithmetic():
    matrix, result = randn(16, 16), randn(16, 16, dtype=torch.float32)
    square[(1,)](matrix, result, 16)
    torch.testing.assert_close(result.double(), 2 * matrix.double() @ matrix.double(), atol=1e-4, rtol=1e-4)
