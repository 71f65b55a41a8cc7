"""The row op: `[residual add] -> RMSNorm`, a gate or nothing, then plain, padded or FP8 outputs."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.row.quant import Quant
from fusewright.ops.spec import Spec

OUTPUTS = ("out", "residual", "padded", "codes", "scales")


@dataclass(frozen=True)
class Norm:
    """`round(x * rsqrt(mean(x^2) + eps)) * (weight_offset + weight)`, in fp32 but for `round`."""

    eps: float
    weight_offset: float = 0.0
    rounding: torch.dtype = torch.float32  # Llama rounds to the model's dtype here; gpt-oss does not
    sum_rounding: torch.dtype | None = None  # the norm reads `x + residual` so rounded; None is no add
    residual_dtype: torch.dtype | None = None  # None when the sum is not an output

    def reference(self, x: Tensor, weight: Tensor | None) -> Tensor:
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        if weight is None:
            return y
        gain = weight.float() + self.weight_offset if self.weight_offset else weight.float()
        return y.to(self.rounding).float() * gain


@dataclass(frozen=True)
class ActAndMul:
    """`round(act(min(gate, limit))) * (clamp(up, -limit, limit) + up_offset)`, in fp32 but for `round`.

    "relu2" is `relu(gate)^2` alone, for experts that have one projection in place of the two.
    """

    activation: Literal["silu", "gelu", "gelu_tanh", "relu2"] = "silu"
    rounding: torch.dtype = torch.float32
    alpha: float = 1.0  # SiLU is `gate * sigmoid(alpha * gate)`
    limit: float | None = None
    up_offset: float = 0.0

    @property
    def part(self) -> str:
        return "swiglu" if self.activation == "silu" else "geglu"

    @property
    def projections(self) -> int:
        return 1 if self.activation == "relu2" else 2

    def reference(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.activation == "relu2":
            return gate.relu().square()
        if self.limit is not None:
            gate, up = gate.clamp_max(self.limit), up.clamp(-self.limit, self.limit)
        if self.activation == "silu":
            activated = F.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(gate * self.alpha)
        else:
            activated = F.gelu(gate, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        if gate.dtype != torch.float64:
            activated = activated.to(self.rounding).float()
        return activated * (up + self.up_offset if self.up_offset else up)


@dataclass(frozen=True)
class RowSpec(Spec):
    """`other` is the residual of a norm or the `up` of a gate. Every output starts from the core's result,
    rounded to `dtype`. Outputs are contiguous, but for column-major scales.
    """

    op = "row"
    reduces = False
    operands = "Tensor x, Tensor? other, Tensor? weight, Tensor? scale, Tensor? zero_point"

    dtype: torch.dtype
    norm: Norm | None = None
    gate: ActAndMul | None = None
    plain: bool = True
    padded: bool = False
    pad_to: int | None = None  # the width of the padded output, and of the codes if `quant_padded`
    quant: Quant | None = None
    quant_padded: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        residual, dynamic = (
            self.norm and self.norm.residual_dtype,
            self.quant and self.quant.scheme != "static",
        )
        return tuple(compress(OUTPUTS, (self.plain, residual, self.padded, self.quant, dynamic)))

    @property
    def parts(self) -> tuple[str, ...]:
        names = ("add", "rms_norm", self.gate.part if self.gate else "", "quant", "pad")
        add = self.norm and self.norm.sum_rounding
        return tuple(compress(names, (add, self.norm, self.gate, self.quant, self.pad_to is not None)))

    def codes_width(self, width: int) -> int:
        return self.pad_to if self.quant_padded and self.pad_to is not None else width

    def validate(self, x: Tensor, *operands: Any) -> None:
        other, weight, scale, zero_point = operands
        first, second = ("gate", "up") if self.gate else ("x", "residual")
        for name, tensor in ((first, x), (second, other), ("weight", weight), ("scale", scale)):
            if tensor is not None and tensor.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
            if tensor is not None and tensor.device != x.device:
                raise ValueError(f"{name} is on {tensor.device}, but {first} is on {x.device}")
        if self.dtype not in FLOAT_DTYPES:
            raise ValueError(f"out_dtype must be bfloat16, float16 or float32, not {self.dtype}")
        if x.dim() == 0 or x.shape[-1] == 0:
            raise ValueError(f"{first} needs a last dimension of at least 1, but has shape {list(x.shape)}")
        width = x.shape[-1]
        if (other is not None) != (self.gate is not None or "add" in self.parts):
            raise ValueError(f"{second} must be given exactly when the op has a gate or a residual add")
        if other is not None and other.shape != x.shape:
            raise ValueError(f"{second} has shape {list(other.shape)}, but {first} has {list(x.shape)}")
        if weight is not None and weight.shape != (width,):
            raise ValueError(f"weight has shape {list(weight.shape)}, but {first} is {width} wide")
        if self.pad_to is not None and self.pad_to < width:
            raise ValueError(f"pad_to is {self.pad_to}, but {first} is already {width} wide")
        if (scale is not None) != (self.quant is not None and self.quant.scheme == "static"):
            raise ValueError("scale must be given exactly when the quantization scheme is 'static'")
        if scale is not None and scale.numel() != 1:
            raise ValueError(f"a static scale has one element, but scale has shape {list(scale.shape)}")
        if zero_point is not None and (
            scale is None or zero_point.numel() != 1 or zero_point.device != x.device
        ):
            raise ValueError("zero_point must be one element beside a static scale")
        if self.quant and self.quant.scheme == "group":
            size, span = self.quant.group_size, self.codes_width(width)
            if statically_known_true(span % size != 0):  # a symbolic width is tested when the op runs
                raise ValueError(f"group_size {size} does not divide {span}")

    def allocate(self, x: Tensor, *_: Tensor | None) -> list[Tensor]:
        *rows, width = x.shape
        outputs = [x.new_empty(x.shape, dtype=self.dtype)] if self.plain else []
        if self.norm and self.norm.residual_dtype:
            outputs.append(x.new_empty(x.shape, dtype=self.norm.residual_dtype))
        if self.padded and self.pad_to:
            outputs.append(x.new_empty([*rows, self.pad_to], dtype=self.dtype))
        if self.quant:
            outputs.append(x.new_empty([*rows, self.codes_width(width)], dtype=self.quant.dtype))
            if self.quant.scheme != "static":
                outputs.append(self.quant.allocate_scales(outputs[-1]))
        return outputs

    def reference(self, x: Tensor, *operands: Any) -> list[Tensor]:
        other, weight, scale, zero_point = operands
        value, residual = x.float(), []
        if self.norm:
            if other is not None and self.norm.sum_rounding:
                total = (value + other.float()).to(self.norm.sum_rounding)
                value = total.float()
                if self.norm.residual_dtype:
                    residual.append(total.to(self.norm.residual_dtype).contiguous())
            value = self.norm.reference(value, weight)
        elif self.gate and other is not None:
            value = self.gate.reference(value, other.float())
        out = value.to(self.dtype)
        padded = out if self.pad_to is None else F.pad(out, (0, self.pad_to - x.shape[-1]))
        quantized = padded if self.quant_padded else out
        return [
            *([out.contiguous()] if self.plain else []),
            *residual,
            *([padded.contiguous()] if self.padded else []),
            *(self.quant.reference(quantized, scale, zero_point) if self.quant else []),
        ]
