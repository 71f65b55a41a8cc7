"""A depthwise causal convolution that continues from the last tokens that it saw."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.spec import Spec, on_one_device, working_dtype


@dataclass(frozen=True)
class ConvSpec(Spec):
    """Of `x`, `[batch, tokens, channels]`, by `weight`, `[channels, taps]`, in fp32.

    `state` is `[batch, channels, length]`. It holds the inputs before `x`, and then the last ones so far.
    """

    op = "conv"
    operands = "Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state"
    mutated = 1

    silu: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", "state")

    def validate(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> None:
        on_one_device(x=[x], weight=[weight], bias=[bias], state=[state])
        if x.dim() != 3 or any(tensor.dtype not in FLOAT_DTYPES for tensor in (x, weight, state)):
            raise ValueError(f"x is {x.dtype} {list(x.shape)}, not floats of [batch, tokens, channels]")
        batch, _, channels = x.shape
        if weight.dim() != 2 or weight.shape[0] != channels or (bias is not None and len(bias) != channels):
            raise ValueError(f"weight and bias need a row for each of {channels} channels")
        if state.dim() != 3 or state.shape[:2] != (batch, channels) or state.shape[2] < weight.shape[1] - 1:
            raise ValueError(f"state has shape {list(state.shape)}, but x has {list(x.shape)}")

    def allocate(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape)]

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> list[Tensor]:
        (wide, _), tokens, length = working_dtype(x, x.dtype), x.shape[1], state.shape[2]
        seen = torch.cat([state.mT.to(wide), x.to(wide)], 1)
        out = torch.zeros_like(seen[:, length:]) + (0 if bias is None else bias.to(wide))
        for back, taps in enumerate(weight.to(wide).flip(1).mT):
            out = out + seen[:, length - back : length - back + tokens] * taps
        last = seen[:, tokens:].mT.to(state.dtype).contiguous()
        return [(F.silu(out) if self.silu else out).to(x.dtype).contiguous(), last]
