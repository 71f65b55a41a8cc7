"""RMSNorm over groups of columns, with a gate before or after it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.spec import Spec, on_one_device, working_dtype


@dataclass(frozen=True)
class GatedNormSpec(Spec):
    """`norm(x) * weight * act(gate)` in fp32, or with `gate_first`, `norm(x * act(gate)) * weight`.

    `gate` has as many values as `x`, in any shape whose rows are whole groups.
    """

    op = "gated_norm"
    operands = "Tensor x, Tensor gate, Tensor weight"
    reduces = False

    eps: float
    group: int
    gate_first: bool = False
    silu: bool = True  # or else a sigmoid

    def validate(self, x: Tensor, gate: Tensor, weight: Tensor) -> None:
        on_one_device(x=[x], gate=[gate], weight=[weight])
        if any(tensor.dtype not in FLOAT_DTYPES or tensor.dim() == 0 for tensor in (x, gate, weight)):
            raise ValueError(f"x is {x.dtype}, gate is {gate.dtype} and weight is {weight.dtype}")
        if gate.numel() != x.numel() or weight.shape != x.shape[-1:]:
            raise ValueError(f"x is {list(x.shape)}, gate {list(gate.shape)} and weight {list(weight.shape)}")
        if x.shape[-1] % self.group or gate.shape[-1] % self.group:
            raise ValueError(f"the rows of x and gate must be whole groups of {self.group}")

    def allocate(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape)]

    def reference(self, x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
        wide, _ = working_dtype(x, x.dtype)
        gate = gate.reshape(x.shape).to(wide)
        factor = gate.sigmoid() * gate if self.silu else gate.sigmoid()
        groups = (x * factor if self.gate_first else x.to(wide)).unflatten(-1, (-1, self.group))
        out = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + self.eps)).flatten(-2) * weight
        return [(out if self.gate_first else out * factor).to(x.dtype).contiguous()]
