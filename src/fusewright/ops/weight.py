"""A weight in any stored format, for dense layers and experts alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES, FP8_DTYPES
from fusewright.ops.shuffle import unshuffled

BLOCK = 128  # the side of a w8a8 weight's block scales
MX_GROUP = 32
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
    decode: Callable[[Tensor], Tensor] = lambda values: values
    decode_scale: Callable[[Tensor], Tensor] = lambda scale: scale


def _by_block(n: int, k: int, _: int) -> list[tuple[int, int]]:
    return [(1, 1), (n, 1), *[(block_count(n), k // BLOCK)] * (k % BLOCK == 0)]


def _by_group(n: int, k: int, groups: int) -> list[tuple[int, int]]:
    return [(1, 1), *[(n, groups)] * (groups > 0 and k % groups == 0)]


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
        lambda n, k, _: [(n, k // MX_GROUP)] * (k % MX_GROUP == 0),
        packing=2,
        scale_dtypes=(torch.uint8,),
        decode=_from_e2m1,
        decode_scale=lambda exponent: torch.exp2(exponent - 127),
    ),
}


class QuantWeight(NamedTuple):
    """`weight` is `[N, K / packing]`, and stands for `(value - zero_point) * scale`.

    `scale` and `zero_point` are `[1 or N or N / 128, groups along K]`. Experts put one more dimension first.
    """

    weight: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    bias: Tensor | None = None
    format: str = "float"

    @classmethod
    def dense(cls, weight: Tensor, scale: Tensor | None = None, blocks: bool = False) -> "QuantWeight":
        """A linear layer's. Unless it is by `blocks`, a scale is one number or one for each row."""
        if scale is None:
            return cls(weight)
        return cls(weight, scale if blocks else scale.reshape(-1, 1), format="w8a8")

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:4]

    @property
    def packing(self) -> int:
        return FORMATS[self.format].packing

    @property
    def bits(self) -> int:
        return self.weight.itemsize * 8 // self.packing

    @property
    def rows_per_scale(self) -> int:
        assert self.scale is not None
        rows, scales = self.weight.shape[-2], self.scale.shape[-2]
        return 1 if scales == rows else rows if scales == 1 else BLOCK

    @property
    def default_zero(self) -> int:
        return (FORMATS[self.format].midpoint or 0) if self.weight.dtype == torch.uint8 else 0

    def expert(self, index: int, shuffle: int = 0) -> "QuantWeight":
        weight = unshuffled(self.weight[index], shuffle) if shuffle else self.weight[index]
        scale, zero_point, bias = (None if tensor is None else tensor[index] for tensor in self.tensors[1:])
        return QuantWeight(weight, scale, zero_point, bias, self.format)

    def spread(self, by_group: Tensor, rows: slice = slice(None)) -> Tensor:
        """A scale or zero point of one matrix, so that it broadcasts over those rows."""
        n, k, groups = len(self.weight), self.weight.shape[1] * self.packing, by_group.shape[1]
        own = by_group[torch.arange(n, device=by_group.device)[rows] // self.rows_per_scale]
        width = BLOCK if self.format == "w8a8" else k // groups
        return own if groups == 1 else own.repeat_interleave(width, 1)[:, :k]

    def dequantize(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Of one matrix."""
        format, values = FORMATS[self.format], self.weight[rows]
        if format.packing == 2:
            values = torch.stack([values & 15, values >> 4], -1).flatten(1)
        values = format.decode(values).to(dtype)
        if self.scale is None:
            return values
        zero = self.default_zero if self.zero_point is None else self.spread(self.zero_point, rows)
        return (values - zero) * self.spread(format.decode_scale(self.scale.to(dtype)), rows)

    def multiply(self, x: Tensor, rounding: torch.dtype | None = None) -> Tensor:
        """`x @ weight.T + bias` in the dtype of `x`, with the dequantized weight rounded to `rounding`."""
        slices = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(self.weight), _ROWS_AT_ONCE))
        weights = (self.dequantize(x.dtype, rows).to(rounding or x.dtype).to(x.dtype) for rows in slices)
        result = torch.cat([x @ weight.T for weight in weights], -1)
        return result if self.bias is None else result + self.bias

    def validate(self, name: str, experts: int, n: int, k: int) -> None:
        weight, scale, zero_point, bias, kind = self
        format = FORMATS[kind]
        if weight.dtype not in format.dtypes:
            raise ValueError(f"w_{name} is {weight.dtype}, which weight_format {kind!r} does not take")
        if weight.shape != (experts, n, k // format.packing) or k % format.packing:
            wanted = [experts, n, k // format.packing]
            raise ValueError(f"w_{name} has shape {list(weight.shape)}, but {wanted} would fit")
        if bias is not None and (bias.shape != (experts, n) or bias.dtype not in FLOAT_DTYPES):
            raise ValueError(f"{name}_bias is {bias.dtype} {list(bias.shape)}, not floats of {[experts, n]}")
        if (scale is None) != (format.scale_shapes is None):
            raise ValueError(f"{name}_scale must be given exactly when the weights are quantized")
        if zero_point is not None and format.midpoint is None:
            takers = " or ".join(repr(key) for key, other in FORMATS.items() if other.midpoint)
            raise ValueError(f"{name}_zero_point needs weight_format {takers}, not {kind!r}")
        if scale is None or format.scale_shapes is None:
            return
        if scale.dtype not in format.scale_dtypes:
            raise ValueError(f"{name}_scale is {scale.dtype}, which weight_format {kind!r} does not take")
        shapes = format.scale_shapes(n, k, scale.shape[2]) if scale.dim() == 3 else []
        if not any(scale.shape == (experts, *shape) for shape in shapes):
            sizes = [experts, n, k]
            raise ValueError(
                f"{name}_scale has shape {list(scale.shape)}, which fits no {kind} weight of {sizes}"
            )
        if zero_point is not None and zero_point.shape != scale.shape:
            raise ValueError(
                f"{name}_zero_point has shape {list(zero_point.shape)}, but its scale has {list(scale.shape)}"
            )
