"""A weight in any stored format, for dense layers and experts alike."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES, FP8_DTYPES
from fusewright.ops.shuffle import unshuffled

BLOCK = 128  # the side of a w8a8 weight's block scales
MX_GROUP, NV_GROUP = 32, 16
INT_GROUPS = (32, 64, 128, 256, 512, 1024)  # those that the kernels take
_ROWS_AT_ONCE = 8 * BLOCK  # a weight is dequantized in slices, so that a reference needs little memory


def block_count(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


@dataclass(frozen=True)
class Format:
    dtypes: tuple[torch.dtype, ...]  # that its values are stored in
    # From N, K and the number of groups along K that a scale has, the shapes that it may have.
    scale_shapes: Callable[[int, int, int], list[tuple[int, int]]] | None = None
    packing: int = 1  # values in each stored element; the low bits hold the first
    midpoint: int | None = None  # the default zero point of unsigned values; None takes no zero points
    scale_dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    has_global_scale: bool = False
    decode: Callable[[Tensor], Tensor] = lambda values: values
    decode_scale: Callable[[Tensor], Tensor] = lambda scale: scale


def _by_block(n: int, k: int, _: int) -> list[tuple[int, int]]:
    return [(1, 1), (n, 1), *[(block_count(n), k // BLOCK)] * bool(k % BLOCK == 0)]


def _by_group(n: int, k: int, groups: int) -> list[tuple[int, int]]:
    return [(1, 1), *[(n, groups)] * bool(groups > 0 and k % groups == 0)]


def _from_e2m1(bits: Tensor) -> Tensor:
    exponent, half = (bits >> 1 & 3).float(), (bits & 1) / 2
    return torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1)) * (1 - (bits & 8) / 4)


FORMATS = {
    "float": Format(FLOAT_DTYPES),
    "w8a8": Format((*FP8_DTYPES, torch.int8), _by_block),
    "int8": Format((torch.int8, torch.uint8), _by_group, midpoint=128),
    "int4": Format((torch.uint8,), _by_group, packing=2, midpoint=8),
    "mxfp4": Format(
        (torch.uint8,),
        lambda n, k, _: [(n, k // MX_GROUP)] * bool(k % MX_GROUP == 0),
        packing=2,
        scale_dtypes=(torch.uint8,),
        decode=_from_e2m1,
        decode_scale=lambda exponent: torch.exp2(exponent - 127),
    ),
    "nvfp4": Format(
        (torch.uint8,),
        lambda n, k, _: [(n, k // NV_GROUP)] * bool(k % NV_GROUP == 0),
        packing=2,
        scale_dtypes=(torch.float8_e4m3fn,),
        has_global_scale=True,
        decode=_from_e2m1,
    ),
    "fp8": Format((torch.float8_e4m3fn,), _by_block),
}
WEIGHT_ONLY = ("int8", "int4", "mxfp4", "nvfp4", "fp8")  # the formats whose inputs stay as they are


def _rows_per_scale(rows: int, scales: int) -> int:
    return 1 if scales == rows else rows if scales == 1 else BLOCK


def _default_zero(format: str, weight: Tensor) -> int:
    return (FORMATS[format].midpoint or 0) if weight.dtype == torch.uint8 else 0


class QuantWeight(NamedTuple):
    """`weight` is `[N, K / packing]`, and stands for `(value - zero_point) * scale * global_scale`.

    `scale` and `zero_point` are `[1 or N or N / 128, groups along K]`. `bias` and `global_scale` are `[N]`.
    Experts put one more dimension first.
    """

    weight: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None
    format: str = "float"
    global_scale: Tensor | None = None

    @classmethod
    def of(cls, format: str, *tensors: Any) -> "QuantWeight":
        """From what `tensors` gives."""
        return cls(tensors[0], tensors[1], tensors[2], tensors[3], format, tensors[4])

    @classmethod
    def dense(cls, weight: Tensor, scale: Tensor | None = None, blocks: bool = False) -> "QuantWeight":
        """A linear layer's. Unless it is by `blocks`, a scale is one number or one for each row."""
        if scale is None:
            return cls(weight)
        return cls(weight, scale if blocks else scale.reshape(-1, 1), format="w8a8")

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.scale, self.zero_point, self.bias, self.global_scale

    @property
    def size_k(self) -> int:
        return self.weight.shape[-1] * self.packing

    @property
    def kind(self) -> Hashable:
        """Equal for weights that one launch can take."""
        groups = None if self.scale is None else (self.scale.shape[-1], self.rows_per_scale)
        return self.format, groups, *(None if tensor is None else tensor.dtype for tensor in self.tensors)

    @property
    def packing(self) -> int:
        return FORMATS[self.format].packing

    @property
    def bits(self) -> int:
        return self.weight.itemsize * 8 // self.packing

    @property
    def rows_per_scale(self) -> int:
        assert self.scale is not None
        return _rows_per_scale(self.weight.shape[-2], self.scale.shape[-2])

    @property
    def default_zero(self) -> int:
        return _default_zero(self.format, self.weight)

    def expert(self, index: int, shuffle: int = 0) -> "QuantWeight":
        weight = unshuffled(self.weight[index], shuffle) if shuffle else self.weight[index]
        return self.of(self.format, weight, *(t if t is None else t[index] for t in self.tensors[1:]))

    def spread(self, by_group: Tensor, rows: slice) -> Tensor:
        """A scale or zero point of one matrix, so that it broadcasts over those rows."""
        n, k, groups = (
            len(self.weight),
            self.weight.shape[1] * FORMATS[self.format].packing,
            by_group.shape[1],
        )
        own = by_group[torch.arange(n, device=by_group.device)[rows] // _rows_per_scale(n, len(by_group))]
        width = BLOCK if self.format in ("w8a8", "fp8") else k // groups
        return own if groups == 1 else own.repeat_interleave(width, 1)[:, :k]

    def dequantize(self, dtype: torch.dtype, rows: slice | None = None) -> Tensor:
        """Of one matrix. It is traced, where torch 2.11 takes no property and no slice as a default."""
        format, rows = FORMATS[self.format], slice(None) if rows is None else rows
        values = self.weight[rows]
        if format.packing == 2:
            values = torch.stack([values & 15, values >> 4], -1).flatten(1)
        values = format.decode(values).to(dtype)
        if self.scale is None:
            return values
        zero = (
            _default_zero(self.format, self.weight)
            if self.zero_point is None
            else self.spread(self.zero_point, rows)
        )
        values = (values - zero) * self.spread(format.decode_scale(self.scale.to(dtype)), rows)
        return values if self.global_scale is None else values * self.global_scale[rows, None].to(dtype)

    def multiply(self, x: Tensor, rounding: torch.dtype | None = None) -> Tensor:
        """`x @ weight.T + bias` in the dtype of `x`, with the dequantized weight rounded to `rounding`."""
        slices = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(self.weight), _ROWS_AT_ONCE))
        weights = (self.dequantize(x.dtype, rows).to(rounding or x.dtype).to(x.dtype) for rows in slices)
        result = torch.cat([x @ weight.T for weight in weights], -1)
        return result if self.bias is None else result + self.bias

    def odd_groups(self, name: str) -> str | None:
        """Why the kernels cannot take its groups."""
        groups = self.scale.shape[-1] if self.scale is not None and self.format in ("int8", "int4") else 1
        if groups > 1 and self.size_k // groups not in INT_GROUPS:
            return f"{name}_scale has groups of {self.size_k // groups}, not a power of two from 32 to 1024"
        return None

    def validate(self, name: str, leading: tuple[int, ...], n: int, k: int) -> None:
        """`leading` is the number of experts, or empty."""
        weight, scale, zero_point, bias, kind, global_scale = self
        format, own = FORMATS[kind], f"w_{name}" if leading else name
        if weight.dtype not in format.dtypes:
            raise ValueError(f"{own} is {weight.dtype}, which weight_format {kind!r} does not take")
        if weight.shape != (wanted := (*leading, n, k // format.packing)) or k % format.packing:
            raise ValueError(f"{own} has shape {list(weight.shape)}, but {list(wanted)} would fit")
        for label, row in (("bias", bias), ("global_scale", global_scale)):
            if row is not None and (row.shape != (*leading, n) or row.dtype not in FLOAT_DTYPES):
                raise ValueError(
                    f"{name}_{label} is {row.dtype} {list(row.shape)}, not floats of {[*leading, n]}"
                )
        if (global_scale is not None) != format.has_global_scale:
            raise ValueError(f"{name}_global_scale must be given exactly for weight_format 'nvfp4'")
        if (scale is None) != (format.scale_shapes is None):
            raise ValueError(f"{name}_scale must be given exactly when the weights are quantized")
        if zero_point is not None and format.midpoint is None:
            takers = " or ".join(repr(key) for key, other in FORMATS.items() if other.midpoint)
            raise ValueError(f"{name}_zero_point needs weight_format {takers}, not {kind!r}")
        if scale is None or format.scale_shapes is None:
            return
        if scale.dtype not in format.scale_dtypes:
            raise ValueError(f"{name}_scale is {scale.dtype}, which weight_format {kind!r} does not take")
        shapes, found = format.scale_shapes(n, k, scale.shape[-1]) if scale.dim() else [], list(scale.shape)
        if not any(scale.shape == (*leading, *shape) for shape in shapes):
            raise ValueError(
                f"{name}_scale has shape {found}, which fits no {kind} weight of {[*leading, n, k]}"
            )
        if zero_point is not None and zero_point.shape != scale.shape:
            raise ValueError(
                f"{name}_zero_point has shape {list(zero_point.shape)}, but its scale has {found}"
            )
