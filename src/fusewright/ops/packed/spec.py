"""Linear layers whose weights are quantized and whose input is not: W4A16, W8A16 and FP4."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.spec import Spec, on_one_device, working_dtype
from fusewright.ops.weight import WEIGHT_ONLY, QuantWeight


@dataclass(frozen=True)
class PackedLinearSpec(Spec):
    """`x[..., order] @ weight.T + bias` for each `QuantWeight`, summed in fp32 and rounded to `dtype`.

    The dequantized weights are rounded to `dtype` too, though a provider need not. The results stand side by
    side in one output, or with `gate` the two of them are its gate and up. `order` is the weights' columns
    under activation order, as `[1, K]`.
    """

    op = "packed_linear"
    operands = (
        "Tensor x, Tensor? order, "
        "Tensor[] weights, Tensor[] scales, Tensor[] zero_points, Tensor[] biases, Tensor[] global_scales"
    )

    dtype: torch.dtype
    format: str
    gate: ActAndMul | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        return ("linear", self.gate.part) if self.gate else ("linear",)

    def unpack(self, *lists: Sequence[Tensor]) -> list[QuantWeight]:
        if any(len(own) not in (0, len(lists[0])) for own in lists):
            raise ValueError("each kind of tensor is given for all weights or for none")
        return [
            QuantWeight.of(self.format, *(own[i] if own else None for own in lists))
            for i in range(len(lists[0]))
        ]

    def validate(self, x: Tensor, order: Tensor | None, *lists: Sequence[Tensor]) -> None:
        if self.format not in WEIGHT_ONLY:
            raise ValueError(f"weight_format must be one of {WEIGHT_ONLY}, not {self.format!r}")
        if x.dtype not in FLOAT_DTYPES or x.dtype != self.dtype or x.dim() == 0 or x.shape[-1] == 0:
            raise ValueError(f"x is {x.dtype} {list(x.shape)}, and the output is {self.dtype}")
        weights, size_k = self.unpack(*lists), x.shape[-1]
        on_one_device(x=[x], order=[order], weight=[tensor for own in lists for tensor in own])
        if not weights or (self.gate and [len(w.weight) for w in weights] != [len(weights[0].weight)] * 2):
            raise ValueError("there must be a weight, and for a gate two of one shape")
        if order is not None and (order.shape != (1, size_k) or order.dtype != torch.int32):
            raise ValueError(f"order is {order.dtype} {list(order.shape)}, not int32 of [1, {size_k}]")
        for weight in weights:
            weight.validate("weight", (), len(weight.weight), size_k)
        if any(weight.kind != weights[0].kind for weight in weights):
            raise ValueError("the weights differ in their dtypes or their groups")

    def allocate(self, x: Tensor, _: Any, weights: Sequence[Tensor], *__: Any) -> list[Tensor]:
        size_n = sum(weight.shape[0] for weight in weights) // (2 if self.gate else 1)
        return [x.new_empty([*x.shape[:-1], size_n], dtype=self.dtype)]

    def reference(self, x: Tensor, order: Tensor | None, *lists: Sequence[Tensor]) -> list[Tensor]:
        wide, dtype = working_dtype(x, self.dtype)
        rows = (x if order is None else x.index_select(-1, order[0])).to(wide)
        results = [weight.multiply(rows, dtype).to(dtype) for weight in self.unpack(*lists)]
        out = self.gate.reference(*(r.to(wide) for r in results)) if self.gate else torch.cat(results, -1)
        return [out.to(dtype).contiguous()]
