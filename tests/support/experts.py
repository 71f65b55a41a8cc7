"""Experts in every stored format, with exact values that are worked out apart from the definition."""

import torch
import torch.nn.functional as F

from tests.support.environment import DEVICE
from tests.support.numerics import FP8_TYPES, randn

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
W8A8 = ["fp8 tensor", "fp8 channel", "fp8 block", "w8a8 channel", "w8a8 block"]
W8A8 += ["last-fp8 channel", "last-fp8 block"]  # fnuz, in the interpreter and on gfx942
WEIGHT_ONLY = ["int8 channel", "int8 group", "uint8 group zero", "int4 group", "int4 group zero", "mxfp4"]
WEIGHT_ONLY += ["nvfp4", "weights-fp8 channel", "weights-fp8 block"]
GLOBAL_SCALE = 0.011
FORMATS = ["float", *W8A8, *WEIGHT_ONLY]


def integers(low, high, *shape):
    return torch.randint(low, high, shape, device=DEVICE)


def _packed(qdata):
    return (qdata[..., ::2] + 16 * qdata[..., 1::2]).to(torch.uint8)


def projection(kind, experts, rows, size_k, dtype):
    """The stored weight, its scale, its zero point, and its values in fp64."""
    name, *options = kind.split()
    shape, size = (experts, rows, size_k), 2 * size_k**-0.5
    if name == "float":
        weight = (randn(*shape, dtype=torch.float32) * size).to(dtype)
        return weight, None, None, weight.double()
    if name == "mxfp4":
        qdata, exponents = integers(0, 16, *shape), integers(121, 124, experts, rows, size_k // 32)
        values = torch.tensor(E2M1, device=DEVICE)[qdata] * 2.0 ** (exponents - 127).repeat_interleave(32, 2)
        return _packed(qdata).unflatten(2, (-1, 16)), exponents.to(torch.uint8), None, values.double()
    if name == "nvfp4":  # its global scale is `GLOBAL_SCALE`
        qdata, scale = integers(0, 16, *shape), integers(2, 9, experts, rows, size_k // 16)
        values = torch.tensor(E2M1, device=DEVICE)[qdata] * scale.repeat_interleave(16, 2)
        return _packed(qdata), scale.to(torch.float8_e4m3fn), None, values.double() * GLOBAL_SCALE
    if name.endswith("fp8"):
        fp8 = {"fp8": FP8_TYPES[0], "last-fp8": FP8_TYPES[-1]}.get(name, torch.float8_e4m3fn)
        qdata = stored = randn(*shape, dtype=fp8)
    else:
        low, high = {"int4": (0, 16), "uint8": (0, 256)}.get(name, (-128, 128))
        qdata, size = integers(low, high, *shape), size * 3.5 / (high - low)
        stored = _packed(qdata) if name == "int4" else qdata.to(torch.int8 if low else torch.uint8)
    tile = {"tensor": (rows, size_k), "channel": (1, size_k), "block": (128, 128), "group": (1, 32)}[
        options[0]
    ]
    scale = size * (0.5 + torch.rand(experts, -(-rows // tile[0]), size_k // tile[1], device=DEVICE))
    middle = {"int4": 8, "uint8": 128}.get(name, 0)
    zero = integers(middle - 2, middle + 3, *scale.shape) if "zero" in options else None

    def spread(tensor):
        return tensor.double().repeat_interleave(tile[0], 1)[:, :rows].repeat_interleave(tile[1], 2)

    values = (qdata.double() - (middle if zero is None else spread(zero))) * spread(scale)
    scale = {"tensor": scale.flatten(), "channel": scale[:, :, 0]}.get(options[0], scale)
    return stored, scale, zero if zero is None else zero.to(torch.uint8), values


class Layer:
    def __init__(self, kind="float", experts=4, hidden=128, inner=64, dtype=torch.bfloat16, bias=False):
        self.dtype, self.hidden, self.experts = dtype, hidden, experts
        name = kind.split()[0]
        formats = {"uint8": "int8", "float": None, "fp8": None, "last-fp8": None, "weights-fp8": "fp8"}
        self.options, self.weights, self.values = {"weight_format": formats.get(name, name)}, [], []
        for prefix, rows, size_k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
            weight, scale, zero, values = projection(kind, experts, rows, size_k, dtype)
            self.weights.append(weight)
            self.values.append(values)
            self.options |= {f"{prefix}_scale": scale, f"{prefix}_zero_point": zero}
            if name == "nvfp4":
                self.options[f"{prefix}_global_scale"] = torch.full(
                    (experts, rows), GLOBAL_SCALE, device=DEVICE
                )
            self.options[f"{prefix}_bias"] = randn(experts, rows, dtype=dtype) if bias else None

    def inputs(self, tokens, k=2):
        ids = torch.rand(tokens, self.experts, device=DEVICE).argsort(1)[:, :k]
        return randn(tokens, self.hidden, dtype=self.dtype), torch.rand(tokens, k, device=DEVICE) + 0.1, ids

    def exact(
        self, x, shares, ids, gate=lambda gate, up: F.silu(gate) * up, interleaved=False, on_input=False
    ):
        """Every expert on every token, in fp64."""
        out = torch.zeros(x.shape, dtype=torch.float64, device=DEVICE)
        biases = [self.options[f"{prefix}_bias"] for prefix in ("gate_up", "down")]
        for expert in range(self.experts):
            for share, chosen in zip(shares.double().T, (ids == expert).T, strict=True):
                first, second = (bias if bias is None else bias[expert].double() for bias in biases)
                both = F.linear(
                    x.double() * (share[:, None] if on_input else 1), self.values[0][expert], first
                )
                hidden = gate(both[:, ::2], both[:, 1::2]) if interleaved else gate(*both.chunk(2, 1))
                result = F.linear(hidden, self.values[1][expert], second)
                out += result * (chosen * (1 if on_input else share))[:, None]
        return out
