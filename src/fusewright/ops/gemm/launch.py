"""The launcher of the GEMM for few tokens."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fusewright.dtypes import is_fp8
from fusewright.ops.gemm.kernel import linear_kernel
from fusewright.ops.gemm.kernel_gemv import dense_gemv_kernel
from fusewright.ops.gemm.launch_config import Problem, choose_block_m, gemm_config, gemv_config, suits_gemv
from fusewright.ops.gemm.library import has_matmul, library_linear
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.launch import (
    act_and_mul_options,
    constants,
    contiguous,
    dense_rows,
    launch_options,
    norm_options,
    on_device,
)
from fusewright.ops.row.launch import run_row
from fusewright.ops.row.spec import RowSpec
from fusewright.ops.weight import BLOCK
from fusewright.target import Target


def run_linear(spec: LinearSpec, target: Target, x: Tensor, *operands: Any, **prologue: Any) -> list[Tensor]:
    """`prologue` is for `run_norm_linear`."""
    x_scale, weights, scales, biases = operands
    (out,) = spec.allocate(x, x_scale, weights)
    size_k = x.shape[-1]
    rows, count = dense_rows(x.reshape(-1, size_k)), x.numel() // size_k
    if count == 0:
        return [out]
    if any(weight.stride() != (weights[0].stride(0), 1) for weight in weights):
        weights = [weight.contiguous() for weight in weights]
    sizes_n = tuple(weight.shape[0] for weight in weights)
    per_channel = not spec.blocks and any(scale.numel() > 1 for scale in scales)
    if per_channel:
        scales = [scale.reshape(-1).expand(size_n) for scale, size_n in zip(scales, sizes_n, strict=True)]
    x_scale_strides = (0, 0)
    if x_scale is not None and (spec.blocks or x_scale.numel() > 1):
        x_scale = x_scale.reshape(count, size_k // BLOCK if spec.blocks else 1)
        x_scale_strides = (x_scale.stride(0), x_scale.stride(1))
    fast_accum = spec.fast_accum and count > 32  # with fewer tokens, waiting for memory hides the exact sums
    sizes = {"size_k": size_k, "out_size_n": out.shape[-1], "weight_stride": weights[0].stride(0)}
    aligned = sizes["weight_stride"] * x.itemsize % 16 == 0 and all(w.data_ptr() % 16 == 0 for w in weights)
    traits = {
        "blocks": spec.blocks,
        "fast_accum": fast_accum,
        "aligned": aligned,
        "amd": target.vendor == "amd",
    }
    op = constants(**sizes, **traits, scale_step=int(per_channel))
    kind = (x.itemsize, is_fp8(x.dtype), spec.blocks, bool(spec.gate), aligned)
    problem = Problem(choose_block_m(count), op.out_size_n, size_k, *kind)
    by_gemv = bool(prologue) or suits_gemv(problem)
    config = (gemv_config if by_gemv else gemm_config)(problem, target)
    programs = sum(-(-size_n // config.block_n) for size_n in (sizes_n[:1] if spec.gate else sizes_n))
    scales, biases = (tuple(map(contiguous, own)) or None for own in (scales, biases))
    tensors = (rows, x_scale, tuple(weights), scales, biases, out)
    constant = (sizes_n, op, act_and_mul_options(spec.gate), config)
    options = launch_options(target, config.warps, config.stages)
    with on_device(x):
        if by_gemv:
            is_settled = _are_settled(*weights, prologue.get("norm_weight"))
            dense_gemv_kernel[(programs,)](*tensors, int(is_settled), *constant, **prologue, **options)
        else:
            layout = (count, rows.stride(0), *x_scale_strides)
            linear_kernel[programs, -(-count // config.tokens)](*tensors, *layout, *constant, **options)
    return [out]


def _are_settled(*weights: Tensor | None) -> bool:
    """Any tensor but a parameter may be the result of a kernel that still runs."""
    return all(weight is None or isinstance(weight, nn.Parameter) for weight in weights)


def run_norm_linear(spec: NormLinearSpec, target: Target, x: Tensor, *operands: Any) -> list[Tensor]:
    (residual, weight, weights, biases), total = operands, spec.row.allocate(x)[1:]
    prologue = {
        "residual": contiguous(residual),
        "norm_weight": contiguous(weight),
        "residual_out": total[0] if total else None,
        "NORM": norm_options(spec.row.norm, weight is not None),
    }
    return run_linear(spec.linear, target, x, None, weights, (), biases, **prologue) + total


def launch_linear(spec: LinearSpec, target: Target, x: Tensor, *operands: Any) -> list[Tensor]:
    if x.numel() <= spec.crossover(x) * x.shape[-1] or not has_matmul(spec, target, x, operands[1]):
        return run_linear(spec, target, x, *operands)
    outputs = library_linear(replace(spec, gate=None), target, x, *operands)
    if spec.gate is None:
        return outputs
    gate, up = outputs[0].chunk(2, -1)
    return run_row(RowSpec(spec.dtype, gate=spec.gate), target, gate, up, None, None, None)
