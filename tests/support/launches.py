"""Launches of every kernel at the shapes of real models, on uninitialised CPU tensors."""

from functools import partial

import torch

from fusewright.definitions.quant import Quant
from fusewright.definitions.row import Gate, Norm, RowSpec
from fusewright.kernels.row import run_row

BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def row_launches(target, fp8):
    def launch(width, norm=None, gate=None, **options):
        spec, x = RowSpec(BF16, norm, gate, **options), empty(32, width)
        scale = empty(1) if spec.quant and spec.quant.scheme == "static" else None
        other = x if gate or "add" in spec.parts else None
        return partial(run_row, spec, target, x, other, norm and empty(width), scale, None)

    add_norm, token = Norm(1e-6, 0.0, BF16, BF16, BF16), Quant(dtype=fp8)
    return {
        "row: per token": launch(5120, add_norm, plain=False, quant=token),
        "row: per group": launch(7168, add_norm, plain=False, quant=Quant("group", dtype=fp8)),
        "row: padded": launch(2880, add_norm, padded=True, pad_to=3072),
        "row: one head": launch(128, Norm(1e-6, 1.0)),
        "row: wider than the registers": launch(65536, add_norm, quant=token),
        "row: swiglu": launch(17408, gate=Gate(), plain=False, quant=token),
        "row: clamped swiglu": launch(2880, gate=Gate("silu", BF16, 1.702, 7.0, 1.0), quant=token),
        "row: geglu": launch(6912, gate=Gate("gelu"), plain=False, quant=Quant("static", dtype=fp8)),
        "row: quantise": launch(5120, plain=False, quant=token),
    }


def launches(target):
    fp8 = getattr(torch, target.fp8_dtype)
    return row_launches(target, fp8)
