"""The launcher of the row kernel."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fusewright.ops.launch import (
    TRITON_DTYPES,
    act_and_mul_options,
    launch_options,
    norm_options,
    on_device,
    quant_options,
)
from fusewright.ops.row.kernel import row_kernel
from fusewright.ops.row.launch_config import RowConfig, choose_config
from fusewright.ops.row.spec import RowSpec
from fusewright.target import Target


class _Op(NamedTuple):
    width: int
    span: int  # the widest output
    codes_width: int
    dtype: tl.dtype
    has_other: bool
    per_token: bool


def row_options(spec: RowSpec, width: int, has_other: bool) -> _Op:
    per_token = spec.quant is not None and spec.quant.scheme == "token"
    dtype = TRITON_DTYPES[spec.dtype]
    return _Op(width, spec.pad_to or width, spec.codes_width(width), dtype, has_other, per_token)


def run_row(
    spec: RowSpec,
    target: Target,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    zero_point: Tensor | None,
    *,
    config: RowConfig | None = None,
) -> list[Tensor]:
    outputs = spec.allocate(x)
    width = x.shape[-1]
    row_count = x.numel() // width
    if row_count == 0:
        return outputs
    norm, quant = norm_options(spec.norm, weight is not None), quant_options(spec.quant)
    op = row_options(spec, width, other is not None)
    if config is None:
        group_size = quant.group_size if quant and quant.scheme == "group" else 1
        config = choose_config(op.span, norm is not None or op.per_token, group_size, target)
    other = x if other is None else other
    named = dict(zip(spec.outputs, outputs, strict=True))
    with on_device(x):
        row_kernel[-(-row_count // config.rows), config.splits](
            x,
            other,
            None if weight is None else weight.contiguous(),
            scale,
            zero_point,
            *map(named.get, ("out", "residual", "padded", "codes", "scales")),
            row_count,
            # Padding that is known at compile time folds to one value, whose FP8 cast ptxas can garble.
            width if op.codes_width > width else None,
            *_row_layout(x, other),
            x.stride(-1),
            other.stride(-1),
            op,
            norm,
            act_and_mul_options(spec.gate),
            quant,
            config,
            **launch_options(target, config.warps),
        )
    return outputs


def _row_layout(x: Tensor, other: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides of the dimensions that count rows, innermost first, merged where both tensors allow.

    The outermost size follows from the row count and is left out.
    """
    dims: list[list[int]] = []
    for size, x_stride, other_stride in zip(
        x.shape[-2::-1], x.stride()[-2::-1], other.stride()[-2::-1], strict=True
    ):
        if size == 1:
            continue
        if dims and (x_stride, other_stride) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1][0] *= size
        else:
            dims.append([size, x_stride, other_stride])
    sizes, x_strides, other_strides = zip(*(dims or [[1, 0, 0]]), strict=True)
    return sizes[:-1], x_strides, other_strides
