"""Quantizing of rows, to FP8 or int8."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fusewright.dtypes import FP8_DTYPES
from fusewright.graph.alignment import aligned

GROUP_SIZES = (32, 64, 128, 256)
_LARGEST_CODES = {dtype: torch.finfo(dtype).max for dtype in FP8_DTYPES} | {torch.int8: 127.0}


@dataclass(frozen=True)
class Quant:
    """`codes = clamp(x / scale, -limit, limit)`, divided in fp32 and rounded to `dtype`.

    A static scale is an operand, as is the zero point that compressed-tensors adds before the clamp.
    A dynamic scale comes from each token's or group's largest magnitude: that is clamped to
    `[amax_min, amax_max]`, divided by `limit`, rounded to `scale_rounding` and perhaps up to a power of two,
    and raised to `scale_min`; a zero becomes `zero_scale`. Scales are stored as fp32.
    """

    scheme: Literal["static", "token", "group"] = "token"
    group_size: int = 128
    dtype: torch.dtype = torch.float8_e4m3fn
    limit: float | None = None  # None is the largest finite value of `dtype`
    column_major_scales: bool = False
    amax_min: float = 0.0
    amax_max: float | None = None
    scale_rounding: torch.dtype = torch.float32
    scale_min: float = 0.0
    zero_scale: float = 2.0**-24  # the smallest power of two that fp16 holds too
    power_of_two_scales: bool = False
    aligned_scales: bool = False  # each column of column-major scales starts on 16 bytes, as TMA needs

    def __post_init__(self) -> None:
        if self.scheme not in ("static", "token", "group"):
            raise ValueError(f"scheme must be 'static', 'token' or 'group', not {self.scheme!r}")
        if self.dtype not in _LARGEST_CODES:
            raise ValueError(f"dtype must be float8_e4m3fn, float8_e4m3fnuz or int8, not {self.dtype}")
        if self.group_size not in GROUP_SIZES:
            raise ValueError(f"group_size must be one of {GROUP_SIZES}, not {self.group_size}")
        if not 0 < self.max_code <= _LARGEST_CODES[self.dtype]:
            raise ValueError(f"limit must be positive and fit {self.dtype}, but is {self.limit}")
        if self.aligned_scales and not self.column_major_scales:
            raise ValueError("aligned_scales needs column_major_scales")

    @property
    def max_code(self) -> float:
        return _LARGEST_CODES[self.dtype] if self.limit is None else self.limit

    def allocate_scales(self, codes: Tensor) -> Tensor:
        *rows, width = codes.shape
        count = width // self.group_size if self.scheme == "group" else 1
        if self.aligned_scales:
            strides = [math.prod(rows[dim + 1 :]) for dim in range(len(rows))]
            column = aligned(math.prod(rows))
            return codes.new_empty_strided([*rows, count], [*strides, column], dtype=torch.float32)
        if self.column_major_scales:
            return codes.new_empty([count, *rows], dtype=torch.float32).movedim(0, -1)
        return codes.new_empty([*rows, count], dtype=torch.float32)

    def reference(
        self, x: Tensor, static_scale: Tensor | None = None, zero_point: Tensor | None = None
    ) -> list[Tensor]:
        """The codes, and the scales unless they are static."""
        x = x.float()
        if static_scale is not None:
            scaled = x / static_scale.float().reshape(())
            return [self._codes(scaled if zero_point is None else scaled + zero_point.float().reshape(()))]
        grouped = self.scheme == "group"
        values = x.unflatten(-1, (x.shape[-1] // self.group_size, self.group_size)) if grouped else x
        scales = self._scales(values.abs().amax(-1, keepdim=True))
        codes = self._codes(values / scales).reshape(x.shape)
        scales = scales.squeeze(-1) if grouped else scales
        if self.aligned_scales:
            return [codes, self.allocate_scales(codes).copy_(scales)]
        if self.column_major_scales:
            return [codes, scales.movedim(-1, 0).contiguous().movedim(0, -1)]
        return [codes, scales.contiguous()]

    def _scales(self, amax: Tensor) -> Tensor:
        if self.amax_min:
            amax = amax.clamp_min(self.amax_min)
        if self.amax_max is not None:
            amax = amax.clamp_max(self.amax_max)
        scales = (amax / self.max_code).to(self.scale_rounding).float()
        if self.power_of_two_scales:
            scales = scales.log2().ceil().exp2()
        if self.scale_min:
            scales = scales.clamp_min(self.scale_min)
        return torch.where(scales == 0, self.zero_scale, scales)

    def _codes(self, scaled: Tensor) -> Tensor:
        scaled = scaled.round() if self.dtype == torch.int8 else scaled
        return scaled.clamp(-self.max_code, self.max_code).to(self.dtype).contiguous()
