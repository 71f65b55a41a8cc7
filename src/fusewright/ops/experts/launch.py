"""The launcher of the experts' kernels. Only shapes decide what runs, so it captures in CUDA graphs."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.experts.kernel import gemm_kernel, sum_kernel
from fusewright.ops.experts.kernel_gemv import gemv_kernel
from fusewright.ops.experts.kernel_wide import wide_kernel
from fusewright.ops.experts.launch_config import (
    MMA_PAIRS,
    MoeConfig,
    Problem,
    ProjectionConfig,
    choose_config,
    goes_wide,
    has_blocks_on_hopper,
    unpacks_first,
)
from fusewright.ops.experts.spec import MoeOperands, MoeSpec, input_quant
from fusewright.ops.experts.tuning import stored_config
from fusewright.ops.gemm.launch_config import GemmConfig
from fusewright.ops.launch import (
    act_and_mul_options,
    constants,
    contiguous,
    dense_rows,
    launch_options,
    on_device,
    power_of_two,
    quant_options,
    rows_start_at,
)
from fusewright.ops.packed.launch import as_bytes, dequantize, has_planes, permuted, suits_mma, weight_options
from fusewright.ops.packed.launch_config import PERMUTES_FROM
from fusewright.ops.router.kernel import group_kernel
from fusewright.ops.row.launch import run_row
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import RowSpec
from fusewright.ops.weight import WEIGHT_ONLY, QuantWeight
from fusewright.target import Target

MOST_SCRATCH = 2**30  # bytes; more tokens than fit go in chunks
_MOST_PAIRS = 2**17  # every expert's program reads all the ids


def problem_of(spec: MoeSpec, given: MoeOperands) -> Problem:
    def group(projection: QuantWeight, size_k: int) -> int:
        groups = 1 if projection.scale is None or spec.format == "mxfp4" else projection.scale.shape[2]
        return size_k // groups if groups > 1 else 0

    (tokens, hidden), inner = given.x.shape, given.inner
    sizes = (power_of_two(tokens), given.ids.shape[1], len(given.gate_up.weight), hidden, inner)
    bits = (given.gate_up.bits, 8 if spec.format == "w8a8" else 8 * spec.dtype.itemsize)
    return Problem(*sizes, spec.format, *bits, group(given.gate_up, hidden), group(given.down, inner))


def default_config(spec: MoeSpec, target: Target, given: MoeOperands) -> MoeConfig:
    by_mma = spec.format in WEIGHT_ONLY and all(
        suits_mma(weight_options(own, spec.dtype, target), own.weight, given.x)
        for own in (given.gate_up, given.down)
    )
    return choose_config(problem_of(spec, given), target, by_mma)


def run_moe(
    spec: MoeSpec, target: Target, *operands: Any, moe_config: MoeConfig | None = None
) -> list[Tensor]:
    given = spec.unpack(*operands)
    (out,) = spec.allocate(given.x)
    (tokens, hidden), k = out.shape, given.ids.shape[1]
    per_pair = (hidden + given.inner) * (out.itemsize + (spec.format == "w8a8"))
    if moe_config is None and unpacks_first(problem_of(spec, given), target):
        spec, given = _unpacked(spec, target, given)
    chunks = -(-tokens // max(min(MOST_SCRATCH // per_pair, _MOST_PAIRS) // k, 1))
    with on_device(out):
        for index in range(chunks):
            own = slice(tokens * index // chunks, tokens * (index + 1) // chunks)
            chunk, result = (given, out) if chunks == 1 else (_chunk(given, own), out[own])
            _Launch(spec, target, chunk, moe_config).run(result)
    return [out]


def _unpacked(spec: MoeSpec, target: Target, given: MoeOperands) -> tuple[MoeSpec, MoeOperands]:
    """All experts count as one matrix, so none may end inside a block of scales."""
    projections = (given.gate_up, given.down)
    if any(own.weight.shape[1] % own.rows_per_scale for own in projections):
        return spec, given
    gate_up, down = (dequantize(own, spec.dtype, target) for own in projections)
    return replace(spec, format="float"), given._replace(gate_up=gate_up, down=down)


def _chunk(given: MoeOperands, own: slice) -> MoeOperands:
    x_scale = given.x_scale if given.x_scale is None or given.x_scale.numel() == 1 else given.x_scale[own]
    return given._replace(
        x=given.x[own], x_scale=x_scale, router_weights=given.router_weights[own], ids=given.ids[own]
    )


def _scale_strides(scale: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if scale is None or scale.numel() == 1 else scale.stride()


class _Launch:
    def __init__(
        self, spec: MoeSpec, target: Target, given: MoeOperands, moe_config: MoeConfig | None
    ) -> None:
        self._spec, self._target, self._given = spec, target, given
        self._problem = problem = problem_of(spec, given)
        default, stored = default_config(spec, target, given), stored_config(problem, target)
        if stored and stored.tokens == MMA_PAIRS != default.tokens:  # tuned on tensors that suit it
            stored = None
        self._config = moe_config or stored or default
        in_planes = spec.format in WEIGHT_ONLY and has_planes(given.gate_up) and has_planes(given.down)
        self._permutes = in_planes and self._config.tokens >= PERMUTES_FROM
        table = contiguous(given.expert_map)
        self._routing = (given.ids.contiguous(), table, given.id_count, problem.experts)
        self._router_weights = given.router_weights.contiguous()
        self._pairs = given.ids.numel()

    def run(self, out: Tensor) -> None:
        given = self._given
        hidden = out.new_empty([self._pairs, given.inner])
        if self._config.tokens == 1:
            self._by_gemv(given.x, given.x_scale, given.gate_up, hidden)
            self._by_gemv(hidden, given.hidden_scale, given.down, out)
            return
        x = self._input(
            permuted(given.x, self._target) if self._permutes else given.x, given.x_scale, given.gate_up
        )
        blocks = (None, None, self._pairs) if self._problem.sparse else self._grouped()
        self._by_gemm(*x, given.gate_up, blocks, hidden)
        terms = out.new_empty([self._pairs, out.shape[1]])
        quantized = self._input(hidden, given.hidden_scale, given.down)
        op = self._by_gemm(*quantized, given.down, blocks, terms)
        rows, span = (1 if self._target.is_gpu else 64), min(power_of_two(op.size_n), 1024)
        tensors = (*self._routing, self._router_weights, terms, out)
        grid, options = (-(-len(out) // rows), -(-op.size_n // span)), launch_options(self._target, 4)
        sum_kernel[grid](*tensors, len(out), op, rows, span, self._target.overlaps_launches, **options)

    def _quant(self, x: Tensor, scale: Tensor | None, projection: QuantWeight) -> Quant | None:
        """What `x` still needs."""
        is_ready = self._spec.format != "w8a8" or x.dtype not in FLOAT_DTYPES
        return None if is_ready else input_quant(projection, scale is not None)

    def _input(
        self, x: Tensor, scale: Tensor | None, projection: QuantWeight
    ) -> tuple[Tensor, Tensor | None]:
        if (quant := self._quant(x, scale, projection)) is None:
            return x, scale
        row = RowSpec(x.dtype, plain=False, quant=quant)
        qdata, *scales = run_row(row, self._target, x, None, None, scale, None)
        return qdata, scales[0] if scales else scale

    def _grouped(self) -> tuple[Tensor, Tensor, int]:
        size, experts = self._config.tokens, self._problem.experts
        count = self._pairs // size + experts
        order, block_experts = (self._given.x.new_empty(n, dtype=torch.int32) for n in (count * size, count))
        span, warps = (512, 4) if self._pairs <= 1024 else (4096, 16)
        sizes = (self._pairs, count, size, span, self._target.overlaps_launches)
        options = launch_options(self._target, min(warps, self._target.max_warps))
        group_kernel[(experts,)](*self._routing, order, block_experts, *sizes, **options)
        return order, block_experts, count

    def _by_gemv(self, x: Tensor, x_scale: Tensor | None, projection: QuantWeight, out: Tensor) -> None:
        config = self._config_of(projection)
        arguments, options = self._common(x, projection, config, out)
        quant = quant_options(self._quant(x, x_scale, projection))
        scales = (*self._scales(projection), x_scale, *_scale_strides(x_scale))
        gemv_kernel[-(-out.shape[1] // config.block_n), len(out)](*arguments, *scales, quant, **options)

    def _by_gemm(
        self, x: Tensor, x_scale: Tensor | None, projection: QuantWeight, blocks: tuple[Any, ...], out: Tensor
    ) -> Any:
        config = self._config_of(projection)
        if is_wide := self._is_wide(projection, config):
            config = config._replace(stages=min(config.stages, 3))  # a fourth costs 5% there
        arguments, options = self._common(x, projection, config, out)
        op = options["OP"]
        grid = (blocks[2] * -(-op.size_n // config.block_n),)
        if is_wide:
            *_, router_weights, x, x_stride, weight, bias, out = arguments
            box = [op.rows // op.size_n // op.row_step, config.block_n * op.row_step, config.block_k]
            weight = TensorDescriptor.from_tensor(weight.view(-1, op.size_n * op.row_step, op.size_k), box)
            del options["W"]
            wide_kernel[grid](router_weights, x, x_stride, weight, bias, out, *blocks, **options)
        else:
            scales = (*self._scales(projection), x_scale)
            gemm_kernel[grid](*arguments, *scales, *_scale_strides(x_scale), *blocks, **options)
        return op

    def _scales(self, projection: QuantWeight) -> tuple[Tensor | None, ...]:
        scale = None if projection.scale is None else as_bytes(projection.scale)
        return scale, contiguous(projection.zero_point), contiguous(projection.global_scale)

    def _config_of(self, projection: QuantWeight) -> ProjectionConfig:
        return self._config.gate_up if projection is self._given.gate_up else self._config.down

    def _is_wide(self, projection: QuantWeight, config: ProjectionConfig) -> bool:
        spec, weight = self._spec, projection.weight
        is_plain = not spec.shuffle and spec.gate.projections == 2 and weight.is_contiguous()
        fits = is_plain and rows_start_at(16, weight) and weight.shape[2] % config.block_k == 0
        rows = config.block_n * (2 if projection is self._given.gate_up else 1)  # of one copy, at most
        is_large = self._config.tokens >= 64 and rows <= 256
        return fits and is_large and goes_wide(self._problem, self._target)

    def _common(
        self, x: Tensor, projection: QuantWeight, config: ProjectionConfig, out: Tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        spec, target, gated = self._spec, self._target, projection is self._given.gate_up
        packing = None
        if spec.format in WEIGHT_ONLY:
            packing = weight_options(projection, spec.dtype, target, self._permutes)
            projection = projection._replace(weight=as_bytes(projection.weight))
        elif spec.shuffle:
            projection = projection._replace(weight=projection.weight.contiguous())
        x, weight = dense_rows(x), projection.weight
        may_gain = self._problem.sparse and not gated
        prefetches = may_gain and target.overlaps_launches and not spec.shuffle
        prefetch = _prefetch(weight) if prefetches else 0
        tensors = (self._router_weights, x, x.stride(0), weight, contiguous(projection.bias), out)
        return (*self._routing, *tensors), {
            "OP": _options(spec, projection, self._problem, target, gated),
            "W": packing,
            "ACT": act_and_mul_options(spec.gate if gated else None),
            "CONFIG": GemmConfig(self._config.tokens, *config, prefetch, target.overlaps_launches),
            **launch_options(target, config.warps, config.stages),
        }


def _options(spec: MoeSpec, projection: QuantWeight, problem: Problem, target: Target, gated: bool) -> Any:
    weight, scale, k = projection.weight, projection.scale, problem.k
    _, rows, stored = weight.shape
    is_pair = gated and spec.gate.projections == 2  # without a gate, the kernels read one projection as both
    size_n, size_k, alternate = rows // (1 + is_pair), projection.size_k, is_pair and spec.interleaved
    span = (rows - 1) * weight.stride(1) + (stored - 1) * weight.stride(2)
    return constants(
        k=k,
        slot_span=power_of_two(k),
        weighs=gated == spec.weight_on_input,  # the router's weight is applied here
        format=spec.format,
        size_k=size_k,
        span_k=power_of_two(size_k),
        size_n=size_n,
        rows=rows,
        row_step=2 if alternate else 1,
        up_offset=1 if alternate else size_n * is_pair,
        expert_stride=weight.stride(0),
        row_stride=weight.stride(1),
        stride_k=weight.stride(2),
        index_type=tl.int32 if span < 2**30 else tl.int64,
        groups=1 if scale is None else scale.shape[2],
        rows_per_scale=1 if scale is None else projection.rows_per_scale,
        scale_count=0 if scale is None else scale.shape[1:].numel(),
        lean_scales=has_blocks_on_hopper(problem, target),  # elsewhere that spills
        shuffle=spec.shuffle,
    )


def _prefetch(weight: Tensor) -> int:
    """The first third of each row, since more would be evicted unused."""
    if not rows_start_at(16, weight):
        return 0
    pieces = weight.shape[2] * weight.itemsize // 512
    return min(-(-pieces // 3), 4) * 512 // weight.itemsize
