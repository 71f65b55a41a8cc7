"""Linear layers that read one input, as one op. Weights are 16- or 32-bit floats, or FP8 with scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES, FP8_DTYPES
from fusewright.ops.row.spec import ActAndMul, RowSpec
from fusewright.ops.spec import Spec, on_one_device, working_dtype
from fusewright.ops.weight import BLOCK, QuantWeight, block_count


@dataclass(frozen=True)
class LinearSpec(Spec):
    """`(x * x_scale) @ (weight * scale).T + bias` for each weight, summed in fp32 and rounded to `dtype`.

    The results stand side by side in one output, or with `gate` the two of them are its gate and up.
    `x_scale` is one number or one per token, and a weight's scale one number or one per output channel.
    With `blocks` they are one per 128 columns of a token, and one per 128 x 128 block of a weight.
    """

    op = "linear"
    operands = "Tensor x, Tensor? x_scale, Tensor[] weights, Tensor[] scales, Tensor[] biases"

    dtype: torch.dtype
    blocks: bool = False
    fast_accum: bool = False  # FP8 sums may stay in the tensor cores' own precision
    gate: ActAndMul | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        return ("linear", self.gate.part) if self.gate else ("linear",)

    def crossover(self, x: Tensor) -> int:
        """The token count above which the vendor's library beats a kernel that streams the weights."""
        return 64 if x.dtype in FP8_DTYPES and not self.blocks else 32

    def validate(self, x: Tensor, *operands: Any) -> None:
        x_scale, weights, scales, biases = operands
        if x.dtype not in (*FLOAT_DTYPES, *FP8_DTYPES) or self.dtype not in FLOAT_DTYPES:
            raise ValueError(f"cannot multiply x of {x.dtype} into an output of {self.dtype}")
        if x.dim() == 0 or x.shape[-1] == 0 or not weights:
            raise ValueError(f"x has shape {list(x.shape)} and there are {len(weights)} weights")
        on_one_device(x=[x], x_scale=[x_scale], weight=weights, weight_scale=scales, bias=biases)
        for weight in weights:
            if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
                raise ValueError(f"weight has shape {list(weight.shape)}, but x is {x.shape[-1]} wide")
            if weight.dtype != x.dtype:
                raise ValueError(f"weight is {weight.dtype}, but x is {x.dtype}")
        if biases and [bias.shape for bias in biases] != [weight.shape[:1] for weight in weights]:
            raise ValueError("bias needs one value for each row of its weight")
        if self.gate and (len(weights) != 2 or weights[0].shape != weights[1].shape):
            raise ValueError("a gate needs two weights of one shape")
        is_fp8 = x.dtype in FP8_DTYPES
        if (x_scale is not None) != is_fp8 or len(scales) != is_fp8 * len(weights):
            raise ValueError("x_scale and weight_scale must be given exactly when x and weight are FP8")
        if x_scale is not None:
            self._validate_scales(x, x_scale, weights, scales)

    def _validate_scales(
        self, x: Tensor, x_scale: Tensor, weights: Sequence[Tensor], scales: Sequence[Tensor]
    ) -> None:
        if any(scale.dtype not in FLOAT_DTYPES for scale in (x_scale, *scales)):
            raise ValueError("scales must be bfloat16, float16 or float32")
        size_k = x.shape[-1]
        if self.blocks and size_k % BLOCK:
            raise ValueError(f"block scales need a multiple of {BLOCK} columns, but x is {size_k} wide")
        per_token = size_k // BLOCK if self.blocks else 1
        if x_scale.numel() * size_k != x.numel() * per_token and (self.blocks or x_scale.numel() != 1):
            raise ValueError(f"x_scale has shape {list(x_scale.shape)}, but x has {list(x.shape)}")
        for weight, scale in zip(weights, scales, strict=True):
            rows, shapes = weight.shape[0], f"{list(scale.shape)}, but weight has {list(weight.shape)}"
            fits = (
                scale.shape == (block_count(rows), per_token) if self.blocks else scale.numel() in (1, rows)
            )
            if not fits:
                raise ValueError(f"weight_scale has shape {shapes}")

    def allocate(self, x: Tensor, _: Tensor | None, weights: Sequence[Tensor], *__: object) -> list[Tensor]:
        size_n = sum(weight.shape[0] for weight in weights) // (2 if self.gate else 1)
        return [x.new_empty([*x.shape[:-1], size_n], dtype=self.dtype)]

    def reference(self, x: Tensor, *operands: Any) -> list[Tensor]:
        x_scale, weights, scales, biases = operands
        wide, dtype = working_dtype(x, self.dtype)
        rows = x.to(wide).reshape(-1, x.shape[-1])
        if x_scale is not None:
            factors = x_scale.to(wide).reshape(-1, x.shape[-1] // BLOCK if self.blocks else 1)
            rows = rows * (factors.repeat_interleave(BLOCK, 1) if self.blocks else factors)
        results = []
        for index, weight in enumerate(weights):
            result = QuantWeight.dense(weight, scales[index] if scales else None, self.blocks).multiply(rows)
            results.append((result + biases[index] if biases else result).to(dtype))
        out = self.gate.reference(*(r.float() for r in results)) if self.gate else torch.cat(results, -1)
        return [out.to(dtype).reshape(*x.shape[:-1], out.shape[-1])]


@dataclass(frozen=True)
class NormLinearSpec(Spec):
    """`row`, a norm with a plain output, and then `linear`, on a single token.

    The normalized row is no output, and a provider need not round it.
    """

    op = "norm_linear"
    operands = "Tensor x, Tensor? residual, Tensor? norm_weight, Tensor[] weights, Tensor[] biases"

    row: RowSpec
    linear: LinearSpec

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.row.outputs

    @property
    def parts(self) -> tuple[str, ...]:
        return (*self.row.parts, *self.linear.parts)

    def validate(self, x: Tensor, *operands: Any) -> None:
        residual, weight, weights, biases = operands
        self.row.validate(x, residual, weight, None, None)
        self.linear.validate(x, None, weights, (), biases)
        if x.numel() != x.shape[-1]:
            raise ValueError(f"x must hold one token, but has shape {list(x.shape)}")

    def allocate(self, x: Tensor, _: Any, __: Any, weights: Sequence[Tensor], *___: Any) -> list[Tensor]:
        return [*self.linear.allocate(x, None, weights), *self.row.allocate(x)[1:]]

    def reference(self, x: Tensor, *operands: Any) -> list[Tensor]:
        residual, weight, weights, biases = operands
        normalized, *total = self.row.reference(x, residual, weight, None, None)
        return [*self.linear.reference(normalized, None, weights, (), biases), *total]
