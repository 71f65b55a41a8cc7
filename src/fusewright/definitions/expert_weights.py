"""One projection of all the experts, in any stored format."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fusewright.definitions.base import FLOAT_DTYPES, FP8_DTYPES
from fusewright.definitions.linear import BLOCK, block_count
from fusewright.definitions.shuffle import unshuffled

Format = Literal["float", "w8a8", "int8", "int4", "mxfp4"]
FORMATS: tuple[Format, ...] = get_args(Format)
MX_GROUP = 32
_STORED_AS = {
    "float": FLOAT_DTYPES,
    "w8a8": (*FP8_DTYPES, torch.int8),
    "int8": (torch.int8, torch.uint8),
    "int4": (torch.uint8,),
    "mxfp4": (torch.uint8,),
}


def packing(format: str) -> int:
    """Values in each stored element. The low four bits hold the first."""
    return 2 if format in ("int4", "mxfp4") else 1


class Projection(NamedTuple):
    """`weight` is `[experts, rows, depth]`, and stands for `(code - zero_point) * scale`.

    `scale` and `zero_point` are `[experts, 1 or rows or rows / 128, groups along the depth]`.
    """

    weight: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None

    @property
    def rows_per_scale(self) -> int:
        assert self.scale is not None
        rows, scales = self.weight.shape[1], self.scale.shape[1]
        return 1 if scales == rows else rows if scales == 1 else BLOCK

    def default_zero(self, format: str) -> int:
        """The middle of an unsigned range."""
        return {"int4": 8, "int8": 128}.get(format, 0) if self.weight.dtype == torch.uint8 else 0

    def values(self, format: str, expert: int, rows: slice, dtype: torch.dtype, shuffle: int = 0) -> Tensor:
        """With `shuffle`, `rows` are whole bands."""
        codes = self.weight[expert, rows]
        codes = unshuffled(codes, shuffle) if shuffle else codes
        if packing(format) == 2:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        values = _from_e2m1(codes).to(dtype) if format == "mxfp4" else codes.to(dtype)
        if self.scale is None:
            return values
        own = torch.arange(self.weight.shape[1], device=codes.device)[rows] // self.rows_per_scale
        scale = self.scale[expert].to(dtype)[own, :, None]
        zero = self.default_zero(format) if self.zero_point is None else self.zero_point[expert][own, :, None]
        grouped = values.unflatten(1, (scale.shape[1], -1)) - zero
        return (grouped * (torch.exp2(scale - 127) if format == "mxfp4" else scale)).flatten(1)

    def validate(self, name: str, format: str, rows: int, depth: int, experts: int) -> None:
        weight, scale, zero_point, bias = self
        if weight.dtype not in _STORED_AS[format]:
            raise ValueError(f"w_{name} is {weight.dtype}, which weight_format {format!r} does not take")
        if weight.shape != (experts, rows, depth // packing(format)) or depth % packing(format):
            wanted = [experts, rows, depth // packing(format)]
            raise ValueError(f"w_{name} has shape {list(weight.shape)}, but {wanted} would fit")
        if bias is not None and (bias.shape != (experts, rows) or bias.dtype not in FLOAT_DTYPES):
            raise ValueError(
                f"{name}_bias is {bias.dtype} {list(bias.shape)}, not floats of {[experts, rows]}"
            )
        if (scale is None) != (format == "float"):
            raise ValueError(f"{name}_scale must be given exactly when the weights are quantised")
        if scale is not None:
            _validate_scale(f"{name}_scale", format, scale, (experts, rows, depth))
        if zero_point is None:
            return
        if scale is None or format not in ("int8", "int4"):
            raise ValueError(f"{name}_zero_point needs weight_format 'int8' or 'int4', not {format!r}")
        if zero_point.shape != scale.shape:
            raise ValueError(
                f"{name}_zero_point has shape {list(zero_point.shape)}, but its scale has {list(scale.shape)}"
            )


def _validate_scale(name: str, format: str, scale: Tensor, sizes: tuple[int, int, int]) -> None:
    if scale.dtype not in ((torch.uint8,) if format == "mxfp4" else FLOAT_DTYPES):
        raise ValueError(f"{name} is {scale.dtype}; mxfp4 takes uint8 exponents, and other formats floats")
    experts, rows, depth = sizes
    fitting = [(experts, 1, 1), (experts, rows, 1)]
    if format == "mxfp4":
        fitting = [(experts, rows, depth // MX_GROUP)] * (depth % MX_GROUP == 0)
    elif format == "w8a8":
        fitting += [(experts, block_count(rows), depth // BLOCK)] * (depth % BLOCK == 0)
    elif scale.dim() == 3 and scale.shape[2] and depth % scale.shape[2] == 0:
        fitting.append((experts, rows, scale.shape[2]))
    if not any(scale.shape == shape for shape in fitting):
        raise ValueError(
            f"{name} has shape {list(scale.shape)}, which fits no {format} weight of {list(sizes)}"
        )


def _from_e2m1(codes: Tensor) -> Tensor:
    exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
    return torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1)) * (1 - (codes & 8) / 4)
