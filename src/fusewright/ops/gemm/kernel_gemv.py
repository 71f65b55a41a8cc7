"""The GEMV. `spec.py` says what it computes.

A program holds all its rows in registers, and fetches them while the kernels before it still run. It lets
its successor do the same at once, so that weights arrive as far ahead as the registers allow.

With `NORM`, every program also normalizes the token. The inverse RMS is a factor of the whole sum, so it is
applied last.
"""

import triton
import triton.language as tl

from fusewright.ops.kernel import gated, prefetch_lines, rounded, run_sums
from fusewright.ops.kernel_rows import halves, pointer_of, program_rows


@triton.jit
def _steps(rows, SIZE_K: tl.constexpr, BLOCK_K: tl.constexpr):
    tiles = ()
    for start in tl.static_range(0, SIZE_K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        if start + BLOCK_K <= SIZE_K:
            tiles = tiles + (tl.load(rows + offs_k),)
        else:
            tiles = tiles + (tl.load(rows + offs_k, offs_k < SIZE_K, other=0.0),)
    return tiles


@triton.jit(do_not_specialize=["is_settled"])
def dense_gemv_kernel(
    x, x_scale, weights, scales, biases, out, is_settled,
    SIZES_N: tl.constexpr, OP: tl.constexpr, ACT: tl.constexpr, CONFIG: tl.constexpr,
    residual=None, norm_weight=None, residual_out=None, NORM: tl.constexpr = None,
):  # fmt: skip
    """With `is_settled`, no kernel that may still run writes to `weights` or `norm_weight`."""
    SIZE_K: tl.constexpr = OP.size_k
    BLOCK_K: tl.constexpr = CONFIG.block_k
    RUN: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    DTYPE: tl.constexpr = out.dtype.element_ty
    which, channels, columns, exists = program_rows(SIZES_N, ACT, CONFIG.block_n)
    if CONFIG.overlap:
        tl.extra.cuda.gdc_launch_dependents()
        if is_settled == 0:
            tl.extra.cuda.gdc_wait()
    tiles = _steps(pointer_of(weights, which, OP, OP.aligned) + channels * OP.weight_stride, SIZE_K, BLOCK_K)
    if norm_weight is not None:
        gains = _steps(norm_weight, SIZE_K, BLOCK_K)
    scale = None if scales is None else pointer_of(scales, which, OP) + channels * OP.scale_step
    bias = None if biases is None else pointer_of(biases, which, OP) + channels
    if CONFIG.overlap:
        prefetch_lines(scale)
        prefetch_lines(bias)
        tl.extra.cuda.gdc_wait()

    gain, shift = 1.0 if scale is None else tl.load(scale), 0.0 if bias is None else tl.load(bias)
    inputs, factor = _steps(x, SIZE_K, BLOCK_K), 1.0 if x_scale is None else tl.load(x_scale)
    if residual is not None:
        others = _steps(residual, SIZE_K, BLOCK_K)
    total = tl.zeros((channels.shape[0], BLOCK_K // RUN), tl.float32)
    squares = tl.zeros((1, BLOCK_K // RUN), tl.float32)
    for step in tl.static_range(len(tiles)):
        values = inputs[step].to(tl.float32) * factor  # here, or its load would be moved to the end
        if residual is not None:
            values = rounded(values + others[step], NORM.sum_rounding)
        if residual_out is not None:
            offs_k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            is_own = (offs_k < SIZE_K) & (tl.program_id(0) == 0)
            tl.store(residual_out + offs_k, values.to(residual_out.dtype.element_ty), is_own)
        if NORM is not None:
            squares += run_sums(values * values, RUN)
        if norm_weight is not None:
            values *= gains[step].to(tl.float32) + NORM.weight_offset
        total += run_sums(tiles[step].to(tl.float32) * values, RUN)
    if NORM is not None:
        gain = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / SIZE_K + NORM.eps)
    result = tl.sum(total, 1, keep_dims=True) * gain + shift
    if ACT is not None:
        gate, up = halves(rounded(result, DTYPE))
        result = gated(gate, up, ACT)
    tl.store(out + columns, result.to(DTYPE), exists)
