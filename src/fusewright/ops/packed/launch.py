"""The launcher of the GEMM on packed weights. Only shapes decide what runs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops.launch import (
    act_and_mul_options,
    constants,
    dense_rows,
    launch_options,
    on_device,
    power_of_two,
    rows_start_at,
    takes_ptx,
    waits_for_wgmma,
)
from fusewright.ops.packed.kernel import (
    dequantize_kernel,
    int4_gemv_kernel,
    mma_kernel,
    packed_kernel,
    permute_kernel,
    reduce_kernel,
)
from fusewright.ops.packed.kernel_mma import fragments_kernel
from fusewright.ops.packed.launch_config import (
    PERMUTES_FROM,
    PackedConfig,
    gemm_config,
    gemv_config,
    mma_config,
    unpacks_first,
)
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.row.launch import run_row
from fusewright.ops.row.spec import RowSpec
from fusewright.ops.weight import QuantWeight
from fusewright.target import Target

_REDUCED = 512  # values in each program of the reduction
_MOST_SCRATCH = 2**29  # bytes of dequantized weights


def as_bytes(tensor: Tensor) -> Tensor:
    """The kernels decode 8-bit types themselves."""
    return tensor.contiguous().view(torch.uint8) if tensor.itemsize == 1 else tensor.contiguous()


def has_planes(weight: QuantWeight) -> bool:
    return weight.packing == 2 and weight.size_k % 64 == 0 and int(weight.weight.storage_offset()) % 4 == 0


def weight_options(weight: QuantWeight, dtype: torch.dtype, target: Target, is_permuted: bool = False) -> Any:
    """The `W` of `kernel_unpack.py`, for inputs of `dtype`. With `is_permuted`, they come from `permuted`."""
    assert weight.scale is not None
    groups, zero_point, planes = weight.scale.shape[-1], weight.zero_point, has_planes(weight)
    in_16_bits = dtype == torch.bfloat16 or (dtype == torch.float16 and weight.format == "int4")
    whole_zeros = zero_point is None or not zero_point.is_floating_point()
    return constants(
        format=weight.format,
        packing=weight.packing,
        size_k=weight.size_k,
        groups=groups,
        group=weight.size_k // groups,
        rows_per_scale=weight.rows_per_scale,
        default_zero=weight.default_zero,
        sign=128 * (weight.weight.dtype == torch.int8),
        planes=planes,
        permuted=is_permuted,
        ptx=planes and in_16_bits and whole_zeros and takes_ptx(target),
        byte_scales=weight.scale.itemsize == 1,
        waits=waits_for_wgmma(target),
        amd=target.vendor == "amd",
        aligned=False,
    )


def suits_mma(options: Any, *tensors: Tensor) -> bool:
    """Whether `mma_product` can read these inputs and weights, 16 bytes at a time."""
    has_runs = options.group == 16 or options.group % 32 == 0
    return bool(options.ptx and has_runs and all(rows_start_at(16, tensor) for tensor in tensors))


def permuted(x: Tensor, target: Target) -> Tensor:
    """With its columns in the order of the weights' planes."""
    x, out, runs = x.contiguous(), x.new_empty(x.shape), x.numel() // 64
    own = 32 if target.is_gpu else 4096
    permute_kernel[(-(-runs // own),)](
        x, out, runs, own, target.overlaps_launches, **launch_options(target, 4)
    )
    return out


def run_packed_linear(
    spec: PackedLinearSpec, target: Target, x: Tensor, order: Tensor | None, *lists: Sequence[Tensor]
) -> list[Tensor]:
    (out,), size_k = spec.allocate(x, order, *lists), x.shape[-1]
    rows = x.reshape(-1, size_k)
    if len(rows) == 0:
        return [out]
    rows = dense_rows(rows if order is None else rows.index_select(1, order[0]))
    weights, scales, zeros, biases, global_scales = (tuple(own) or None for own in lists)
    first = spec.unpack(*lists)[0]
    tensors = (*_each(as_bytes, weights, scales), *_each(Tensor.contiguous, zeros, biases, global_scales))
    sizes_n, act = tuple(len(weight) for weight in lists[0]), act_and_mul_options(spec.gate)
    is_aligned = all(weight.data_ptr() % 16 == 0 for weight in tensors[0])
    options = weight_options(first, x.dtype, target)
    options = options._replace(aligned=True) if is_aligned else options._replace(planes=False, ptx=False)
    with on_device(x):
        if unpacks_first(len(rows), target) and sum(sizes_n) * size_k * x.itemsize <= _MOST_SCRATCH:
            return [_by_library(spec, target, rows, tensors, options).view(out.shape)]
        config = mma_config(len(rows), sum(sizes_n), size_k, spec.format, bool(spec.gate), target)
        if config and suits_mma(options, rows, *lists[0]):
            _by_mma(spec, target, rows, tensors, options, config, out)
        elif len(rows) == 1 and spec.format == "int4" and options.group % 32 == 0 and is_aligned:
            config = gemv_config(sum(sizes_n), size_k, bool(spec.gate), target)
            grid = (_programs(sizes_n, config, spec),)
            int4_gemv_kernel[grid](
                rows, *tensors, out, sizes_n, options, act, config, **launch_options(target, config.warps)
            )
        else:
            _by_gemm(spec, target, rows, tensors, options, first.bits, out)
    return [out]


def _each(change: Any, *lists: Sequence[Tensor] | None) -> list[Any]:
    return [own and tuple(map(change, own)) for own in lists]


def _programs(sizes_n: Sequence[int], config: PackedConfig, spec: PackedLinearSpec | None = None) -> int:
    return sum(-(-size_n // config.block_n) for size_n in (sizes_n[:1] if spec and spec.gate else sizes_n))


def _by_gemm(
    spec: PackedLinearSpec, target: Target, x: Tensor, tensors: Any, options: Any, bits: int, out: Tensor
) -> None:
    sizes_n, (count, size_k) = tuple(map(len, tensors[0])), x.shape
    config = gemm_config(power_of_two(count), sum(sizes_n), size_k, bits, x.itemsize, bool(spec.gate), target)
    if options.planes and config.tokens >= PERMUTES_FROM:
        x, options = permuted(x, target), options._replace(permuted=True)
    results = out if config.splits == 1 else out.new_empty([config.splits, *out.shape], dtype=torch.float32)
    grid = (_programs(sizes_n, config, spec), -(-count // config.tokens), config.splits)
    constant = (sizes_n, out.shape[-1], options, act_and_mul_options(spec.gate), config)
    launch = launch_options(target, config.warps, config.stages)
    packed_kernel[grid](x, *tensors, results, count, x.stride(0), *constant, **launch)
    if config.splits > 1:
        sizes = (out.numel(), config.splits, _REDUCED, config.overlap)
        reduce_kernel[(-(-out.numel() // _REDUCED),)](results, out, *sizes, **launch_options(target, 4))


def _by_mma(
    spec: PackedLinearSpec,
    target: Target,
    x: Tensor,
    tensors: Any,
    options: Any,
    config: PackedConfig,
    out: Tensor,
) -> None:
    sizes_n, (count, size_k), stride = tuple(map(len, tensors[0])), x.shape, x.stride(0)
    if config.tokens == 8:
        fragments, options = x.new_empty(-(-size_k // 128), 1024), options._replace(permuted=True)
        fragments_kernel[(len(fragments),)](
            x, fragments, count, stride, size_k, config.overlap, **launch_options(target, 4)
        )
        x = fragments
    constant = (sizes_n, out.shape[-1], options, act_and_mul_options(spec.gate), config)
    # A lone weight may follow attention. Merged ones inherit the L1 that it has restored.
    launch = launch_options(target, config.warps, needs_l1=len(sizes_n) == 1)
    mma_kernel[(_programs(sizes_n, config, spec),)](x, *tensors, out, count, stride, *constant, **launch)


def dequantize(weight: QuantWeight, dtype: torch.dtype, target: Target) -> QuantWeight:
    """Experts in `dtype`."""
    assert weight.scale is not None
    tensors = [(as_bytes(weight.weight),), (as_bytes(weight.scale),)]
    others = [
        None if own is None else (own.contiguous(),) for own in (weight.zero_point, weight.global_scale)
    ]
    options, shape = weight_options(weight, dtype, target), weight.weight.shape[:2]
    with on_device(weight.weight):
        matrix = _dequantized((*tensors, *others), (shape.numel(),), options, dtype, target)
    return QuantWeight(matrix.view(*shape, -1), bias=weight.bias)


def _dequantized(
    tensors: Any, sizes_n: tuple[int, ...], options: Any, dtype: torch.dtype, target: Target
) -> Tensor:
    config = PackedConfig(0, 16 if target.is_gpu else 256, 256, 1, 4, target.overlaps_launches)
    matrix: Tensor = tensors[0][0].new_empty(sum(sizes_n), options.size_k, dtype=dtype)
    grid = (_programs(sizes_n, config), -(-options.size_k // config.block_k))
    dequantize_kernel[grid](
        *tensors, matrix, sizes_n, options, config, **launch_options(target, config.warps)
    )
    return matrix


def _by_library(spec: PackedLinearSpec, target: Target, x: Tensor, tensors: Any, options: Any) -> Tensor:
    weights, scales, zeros, biases, global_scales = tensors
    sizes_n = tuple(map(len, weights))
    matrix = _dequantized((weights, scales, zeros, global_scales), sizes_n, options, x.dtype, target)
    out = F.linear(x, matrix, biases and torch.cat(biases).to(x.dtype))
    if spec.gate is None:
        return out
    return run_row(RowSpec(spec.dtype, gate=spec.gate), target, *out.chunk(2, -1), None, None, None)[0]
