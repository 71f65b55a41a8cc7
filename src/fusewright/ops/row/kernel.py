"""The row kernel. `spec.py` says what it computes.

A program holds `CONFIG.rows` rows as `CONFIG.chunks` chunks of `CONFIG.chunk` columns, so that a width
such as 5120 wastes no lanes. A row too wide for registers is read again for each reduction instead.
"""

import triton
import triton.language as tl

from fusewright.graph.alignment import ALIGNMENT
from fusewright.ops.kernel import (
    await_inputs,
    dynamic_scale,
    gated,
    prefetch_vector,
    rounded,
    to_codes,
    weighted,
)

_ALIGNMENT = tl.constexpr(ALIGNMENT)


@triton.jit
def _row_starts(pointer, rows, inner_sizes, strides):
    """`strides` runs from the innermost dimension that counts rows to the outermost."""
    for dim in tl.static_range(len(inner_sizes)):
        pointer = pointer + (rows % inner_sizes[dim]) * strides[dim]
        rows = rows // inner_sizes[dim]
    return pointer + rows * strides[len(inner_sizes)]


@triton.jit
def _read(inputs, steps, cols, live, width, OP: tl.constexpr, NORM: tl.constexpr, ACT: tl.constexpr):
    """What a norm reads, or the result of any other core. Zero beyond the width."""
    mask = live & (cols < width)
    value = tl.load(inputs[0] + cols.to(tl.int64) * steps[0], mask, other=0.0).to(tl.float32)
    if OP.has_other:
        other = tl.load(inputs[1] + cols.to(tl.int64) * steps[1], mask, other=0.0).to(tl.float32)
        if ACT is None:
            value = rounded(value + other, NORM.sum_rounding)
        else:
            value = gated(value, other, ACT)
    return value


@triton.jit
def read_weight(weight, cols, OP: tl.constexpr):
    if weight is None:
        gain = cols
    else:
        gain = tl.load(weight + cols, cols < OP.width, other=0.0)
    return gain


@triton.jit
def _finish(value, inverse_rms, gain, cols, width, OP: tl.constexpr, NORM: tl.constexpr):
    if NORM is not None:
        value = value * inverse_rms
        if NORM.has_weight:
            value = weighted(value, gain, NORM)
        if OP.span > OP.width:  # a row with a NaN must still be padded with zeros
            value = tl.where(cols < width, value, 0.0)
    return rounded(value, OP.dtype)


@triton.jit
def store_row(pointer, value, rows, cols, live, WIDTH: tl.constexpr):
    if pointer is not None:
        tl.store(pointer + rows * WIDTH + cols, value.to(pointer.dtype.element_ty), live & (cols < WIDTH))


@triton.jit
def _write(
    value, scale, shift, start, rows, row_count, out, padded, codes, scales,
    OP: tl.constexpr, QUANT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    cols = start + tl.arange(0, CONFIG.chunk)[None, :]
    live = rows < row_count
    store_row(out, value, rows, cols, live, OP.width)
    store_row(padded, value, rows, cols, live, OP.span)
    if QUANT is not None:
        if QUANT.scheme == "group":
            SIZE: tl.constexpr = QUANT.group_size
            GROUPS: tl.constexpr = CONFIG.chunk // SIZE
            PER_ROW: tl.constexpr = OP.codes_width // QUANT.group_size
            grouped = tl.reshape(value, (value.shape[0], GROUPS, SIZE))
            group_scales = dynamic_scale(tl.max(tl.abs(grouped), 2), QUANT)
            groups = start // QUANT.group_size + tl.arange(0, GROUPS)[None, :]
            if QUANT.aligned_scales:
                offsets = groups.to(tl.int64) * (tl.cdiv(row_count, _ALIGNMENT) * _ALIGNMENT) + rows
            elif QUANT.column_major_scales:
                offsets = groups.to(tl.int64) * row_count + rows
            else:
                offsets = rows * PER_ROW + groups
            tl.store(scales + offsets, group_scales, live & (groups < PER_ROW))
            quantized = tl.reshape(to_codes(grouped / group_scales[:, :, None], QUANT), value.shape)
        elif shift is None:
            quantized = to_codes(value / scale, QUANT)
        else:
            quantized = to_codes(value / scale + shift, QUANT)
        store_row(codes, quantized, rows, cols, live, OP.codes_width)


@triton.jit
def _inverse_rms(squares, OP: tl.constexpr, NORM: tl.constexpr):
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / OP.width + NORM.eps)


@triton.jit
def _token_scale(magnitudes, scales, rows, live, QUANT: tl.constexpr):
    scale = dynamic_scale(tl.max(magnitudes, 1, keep_dims=True), QUANT)
    tl.store(scales + rows, scale, live)
    return scale


@triton.jit
def finish_resident(
    values, gains, scale, shift, first, rows, row_count, width, out, residual, padded, codes, scales,
    OP: tl.constexpr, NORM: tl.constexpr, QUANT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """All that follows the reading, for rows whose chunks are in registers."""
    CHUNKS: tl.constexpr = CONFIG.chunks
    live = rows < row_count
    lanes = tl.arange(0, CONFIG.chunk)[None, :]
    inverse_rms = 1.0
    if NORM is not None:
        squares = tl.zeros_like(values[0])
        for i in tl.static_range(CHUNKS):
            squares += values[i] * values[i]
            store_row(residual, values[i], rows, i * CONFIG.chunk + lanes, live, OP.width)
        inverse_rms = _inverse_rms(squares, OP, NORM)
    results = ()
    for i in tl.static_range(CHUNKS):
        results = results + (
            _finish(values[i], inverse_rms, gains[i], i * CONFIG.chunk + lanes, width, OP, NORM),
        )
    if OP.per_token:
        magnitudes = tl.abs(results[0])
        for i in tl.static_range(1, CHUNKS):
            magnitudes = tl.maximum(magnitudes, tl.abs(results[i]))
        scale = _token_scale(magnitudes, scales, rows, live, QUANT)
    for i in tl.static_range(CHUNKS):
        _write(
            results[i], scale, shift, first + i * CONFIG.chunk, rows, row_count, out, padded, codes, scales,
            OP, QUANT, CONFIG,
        )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def row_kernel(
    x, other, weight, static_scale, zero_point, out, residual, padded, codes, scales,
    row_count, hidden_width, inner_sizes, x_strides, other_strides, x_step, other_step,
    OP: tl.constexpr, NORM: tl.constexpr, ACT: tl.constexpr, QUANT: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
    live = rows < row_count
    first = tl.program_id(1) * CONFIG.chunks * CONFIG.chunk if CONFIG.splits > 1 else 0
    lanes = tl.arange(0, CONFIG.chunk)[None, :]
    inputs = (
        _row_starts(x, rows, inner_sizes, x_strides),
        _row_starts(other, rows, inner_sizes, other_strides),
    )
    steps = (x_step, other_step)
    width = OP.width if hidden_width is None else hidden_width
    zeros = tl.zeros_like(rows + lanes).to(tl.float32)
    inverse_rms = 1.0
    scale = 1.0

    if weight is not None and CONFIG.overlap:
        if tl.program_id(0) == 0:
            prefetch_vector(weight, OP.width, CONFIG.warps * 32)
    await_inputs(CONFIG.overlap, IS_BRIEF=True)
    if static_scale is not None:
        scale = tl.load(static_scale).to(tl.float32)
    shift = None if zero_point is None else tl.load(zero_point).to(tl.float32)

    if CONFIG.resident:
        CHUNKS: tl.constexpr = CONFIG.chunks
        values = ()
        gains = ()
        for i in tl.static_range(CHUNKS):
            values = values + (
                _read(inputs, steps, first + i * CONFIG.chunk + lanes, live, width, OP, NORM, ACT),
            )
            gains = gains + (read_weight(weight, first + i * CONFIG.chunk + lanes, OP),)
        finish_resident(
            values, gains, scale, shift, first, rows, row_count, width, out, residual, padded, codes, scales,
            OP, NORM, QUANT, CONFIG,
        )  # fmt: skip
    else:
        if NORM is not None:
            squares = zeros
            for start in range(0, OP.width, CONFIG.chunk):
                value = _read(inputs, steps, start + lanes, live, width, OP, NORM, ACT)
                squares += value * value
                store_row(residual, value, rows, start + lanes, live, OP.width)
            inverse_rms = _inverse_rms(squares, OP, NORM)
        if OP.per_token:
            magnitudes = zeros
            for start in range(0, OP.width, CONFIG.chunk):
                value = _read(inputs, steps, start + lanes, live, width, OP, NORM, ACT)
                value = _finish(
                    value, inverse_rms, read_weight(weight, start + lanes, OP), start + lanes, width, OP, NORM
                )
                magnitudes = tl.maximum(magnitudes, tl.abs(value))
            scale = _token_scale(magnitudes, scales, rows, live, QUANT)
        for start in range(0, OP.span, CONFIG.chunk):
            value = _read(inputs, steps, start + lanes, live, width, OP, NORM, ACT)
            value = _finish(
                value, inverse_rms, read_weight(weight, start + lanes, OP), start + lanes, width, OP, NORM
            )
            _write(value, scale, shift, start, rows, row_count, out, padded, codes, scales, OP, QUANT, CONFIG)
