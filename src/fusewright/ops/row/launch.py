"""The launcher of the row kernel."""

from typing import Any

from torch import Tensor

from fusewright.ops.launch import (
    act_and_mul_options,
    constants,
    contiguous,
    launch_options,
    norm_options,
    on_device,
    quant_options,
)
from fusewright.ops.row.kernel import row_kernel
from fusewright.ops.row.launch_config import choose_config
from fusewright.ops.row.spec import OUTPUTS, RowSpec
from fusewright.target import Target


def row_options(spec: RowSpec, width: int, has_other: bool) -> Any:
    """`span` is the widest output."""
    per_token = spec.quant is not None and spec.quant.scheme == "token"
    widths = {"width": width, "span": spec.pad_to or width, "codes_width": spec.codes_width(width)}
    return constants(**widths, dtype=spec.dtype, has_other=has_other, per_token=per_token)


def runtime_width(op: Any) -> int | None:
    """Padding that is known at compile time folds to one value, whose FP8 cast ptxas can garble."""
    return op.width if op.codes_width > op.width else None


def run_row(spec: RowSpec, target: Target, x: Tensor, *operands: Any) -> list[Tensor]:
    other, weight, scale, zero_point = operands
    outputs, row_count = spec.allocate(x), x.numel() // x.shape[-1]
    if row_count == 0:
        return outputs
    norm, quant = norm_options(spec.norm, weight is not None), quant_options(spec.quant)
    op = row_options(spec, x.shape[-1], other is not None)
    group_size = quant.group_size if quant and quant.scheme == "group" else 1
    config = choose_config(op.span, norm is not None or op.per_token, group_size, target)
    other = x if other is None else other
    results = map(dict(zip(spec.outputs, outputs, strict=True)).get, OUTPUTS)
    tensors = (x, other, contiguous(weight), scale, zero_point, *results)
    layout = (row_count, runtime_width(op), *_row_layout(x, other), x.stride(-1), other.stride(-1))
    grid, options = (-(-row_count // config.rows), config.splits), launch_options(target, config.warps)
    with on_device(x):
        row_kernel[grid](
            *tensors, *layout, op, norm, act_and_mul_options(spec.gate), quant, config, **options
        )
    return outputs


def _row_layout(x: Tensor, other: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides of the dimensions that count rows, innermost first, merged where both tensors allow.

    The outermost size follows from the row count and is left out.
    """
    dims: list[list[int]] = []
    for dim in reversed(range(x.dim() - 1)):
        size, x_stride, other_stride = x.shape[dim], x.stride(dim), other.stride(dim)
        if size == 1:
            continue
        if dims and (x_stride, other_stride) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1][0] *= size
        else:
            dims.append([size, x_stride, other_stride])
    sizes, x_strides, other_strides = zip(*(dims or [[1, 0, 0]]), strict=True)
    return sizes[:-1], x_strides, other_strides
