"""The launcher of the experts' kernels. Only shapes decide what runs, so it captures in CUDA graphs."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusewright.definitions.expert_weights import Projection, packing
from fusewright.definitions.moe import MoeOperands, MoeSpec, input_quant
from fusewright.definitions.row import RowSpec
from fusewright.kernels.jit.moe import matrix_kernel, sum_kernel, vector_kernel
from fusewright.kernels.jit.route import group_kernel
from fusewright.kernels.launch import dense_rows, gate_options, launch_options, on_device, power_of_two
from fusewright.kernels.linear_tiles import LinearTile
from fusewright.kernels.moe_tiles import Problem, Tile, Tiling, choose_tiling
from fusewright.kernels.row import run_row
from fusewright.kernels.tuning import stored_tiling
from fusewright.target import Target

MOST_SCRATCH = 2**30  # bytes; more tokens than fit go in chunks
_MOST_PAIRS = 2**17  # every expert's program reads all the ids


class _Op(NamedTuple):
    k: int
    slot_span: int
    weighs: bool  # the router's weight is applied here
    format: str
    packing: int
    depth: int
    width: int
    rows: int
    row_step: int
    up_offset: int
    expert_stride: int
    row_stride: int
    depth_stride: int
    index_type: tl.dtype
    groups: int
    rows_per_scale: int
    scale_count: int
    default_zero: int
    shuffle: int


def problem_of(spec: MoeSpec, given: MoeOperands) -> Problem:
    def group(projection: Projection, depth: int) -> int:
        groups = 1 if projection.scale is None or spec.format == "mxfp4" else projection.scale.shape[2]
        return depth // groups if groups > 1 else 0

    (tokens, hidden), inner = given.x.shape, given.inner
    sizes = (power_of_two(tokens), given.ids.shape[1], len(given.gate_up.weight), hidden, inner)
    bits = (spec.weight_bits(given), 8 if spec.format == "w8a8" else 8 * spec.dtype.itemsize)
    return Problem(*sizes, spec.format, *bits, group(given.gate_up, hidden), group(given.down, inner))


def run_moe(spec: MoeSpec, target: Target, *operands: Any, tiling: Tiling | None = None) -> list[Tensor]:
    given = MoeOperands.of(*operands)
    (out,) = spec.allocate(given.x)
    (tokens, hidden), k = out.shape, given.ids.shape[1]
    per_pair = (hidden + given.inner) * (out.itemsize + (spec.format == "w8a8"))
    chunks = -(-tokens // max(min(MOST_SCRATCH // per_pair, _MOST_PAIRS) // k, 1))
    with on_device(out):
        for index in range(chunks):
            own = slice(tokens * index // chunks, tokens * (index + 1) // chunks)
            _Launch(spec, target, given if chunks == 1 else _chunk(given, own), tiling).run(
                out if chunks == 1 else out[own]
            )
    return [out]


def _chunk(given: MoeOperands, own: slice) -> MoeOperands:
    x_scale = given.x_scale if given.x_scale is None or given.x_scale.numel() == 1 else given.x_scale[own]
    return given._replace(
        x=given.x[own], x_scale=x_scale, router_weights=given.router_weights[own], ids=given.ids[own]
    )


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class _Launch:
    def __init__(self, spec: MoeSpec, target: Target, given: MoeOperands, tiling: Tiling | None) -> None:
        self._spec, self._target, self._given = spec, target, given
        self._problem = problem = problem_of(spec, given)
        self._tiling = tiling or stored_tiling(problem, target) or choose_tiling(problem, target)
        self._routing = (given.ids.contiguous(), _dense(given.expert_map), given.id_count, problem.experts)
        self._router_weights = given.router_weights.contiguous()
        self._pairs = given.ids.numel()

    def run(self, out: Tensor) -> None:
        given, tiling = self._given, self._tiling
        hidden = out.new_empty([self._pairs, given.inner])
        if tiling.tokens == 1:
            self._by_vector(given.x, given.gate_up, tiling.gate_up, hidden)
            self._by_vector(hidden, given.down, tiling.down, out)
            return
        x = self._input(given.x, given.x_scale, given.gate_up)
        blocks = (None, None, self._pairs) if self._problem.sparse else self._grouped()
        self._by_matrix(*x, given.gate_up, tiling.gate_up, blocks, hidden)
        terms = out.new_empty([self._pairs, out.shape[1]])
        op = self._by_matrix(
            *self._input(hidden, given.hidden_scale, given.down), given.down, tiling.down, blocks, terms
        )
        rows, span = (1 if self._target.is_gpu else 64), min(power_of_two(op.width), 1024)
        sum_kernel[-(-len(out) // rows), -(-op.width // span)](
            *self._routing,
            self._router_weights,
            terms,
            out,
            len(out),
            op,
            rows,
            span,
            self._target.overlaps_launches,
            **launch_options(self._target, 4),
        )

    def _input(self, x: Tensor, scale: Tensor | None, projection: Projection) -> tuple[Tensor, Tensor | None]:
        if self._spec.format != "w8a8" or x.itemsize == 1:
            return x, scale
        row = RowSpec(x.dtype, plain=False, quant=input_quant(projection, scale is not None))
        codes, *scales = run_row(row, self._target, x, None, None, scale, None)
        return codes, scales[0] if scales else scale

    def _grouped(self) -> tuple[Tensor, Tensor, int]:
        size, experts = self._tiling.tokens, self._problem.experts
        count = self._pairs // size + experts
        order, block_experts = (self._given.x.new_empty(n, dtype=torch.int32) for n in (count * size, count))
        span, warps = (512, 4) if self._pairs <= 1024 else (4096, 16)
        group_kernel[(experts,)](
            *self._routing,
            order,
            block_experts,
            self._pairs,
            count,
            size,
            span,
            self._target.overlaps_launches,
            **launch_options(self._target, min(warps, self._target.max_warps)),
        )
        return order, block_experts, count

    def _by_vector(self, x: Tensor, projection: Projection, tile: Tile, out: Tensor) -> None:
        arguments, options = self._common(x, projection, tile, out)
        vector_kernel[-(-out.shape[1] // tile.columns), len(out)](*arguments, **options)

    def _by_matrix(
        self,
        x: Tensor,
        x_scale: Tensor | None,
        projection: Projection,
        tile: Tile,
        blocks: tuple[Tensor | None, Tensor | None, int],
        out: Tensor,
    ) -> _Op:
        arguments, options = self._common(x, projection, tile, out)
        scale_strides = (0, 0) if x_scale is None or x_scale.numel() == 1 else x_scale.stride()
        scales = (_dense(projection.scale), _dense(projection.zero_point), x_scale, *scale_strides)
        matrix_kernel[(blocks[2] * -(-out.shape[1] // tile.columns),)](
            *arguments, *scales, *blocks, **options
        )
        op: _Op = options["OP"]
        return op

    def _common(
        self, x: Tensor, projection: Projection, tile: Tile, out: Tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        spec, target, gated = self._spec, self._target, projection is self._given.gate_up
        if spec.shuffle:
            projection = projection._replace(weight=projection.weight.contiguous())
        x, weight = dense_rows(x), projection.weight
        prefetches = target.overlaps_launches and self._problem.sparse and not (gated or spec.shuffle)
        prefetch = _prefetch(weight) if prefetches else 0
        arguments = (
            *self._routing,
            self._router_weights,
            x,
            x.stride(0),
            weight,
            _dense(projection.bias),
            out,
        )
        return arguments, {
            "OP": _options(spec, projection, self._problem.k, gated),
            "GATE": gate_options(spec.gate if gated else None),
            "TILE": LinearTile(self._tiling.tokens, *tile, prefetch, target.overlaps_launches),
            "num_stages": tile.stages,
            **launch_options(target, tile.warps),
        }


def _options(spec: MoeSpec, projection: Projection, k: int, gated: bool) -> _Op:
    weight, scale = projection.weight, projection.scale
    _, rows, stored = weight.shape
    width, alternate = rows // (1 + gated), gated and spec.interleaved
    span = (rows - 1) * weight.stride(1) + (stored - 1) * weight.stride(2)
    scales = (
        (1, 1, 0) if scale is None else (scale.shape[2], projection.rows_per_scale, scale.shape[1:].numel())
    )
    return _Op(
        k,
        power_of_two(k),
        gated == spec.weight_on_input,
        spec.format,
        packing(spec.format),
        stored * packing(spec.format),
        width,
        rows,
        2 if alternate else 1,
        1 if alternate else width,
        weight.stride(0),
        weight.stride(1),
        weight.stride(2),
        tl.int32 if span < 2**30 else tl.int64,
        *scales,
        projection.default_zero(spec.format),
        spec.shuffle,
    )


def _prefetch(weight: Tensor) -> int:
    """Rows must start at multiples of 16 bytes. More than the start of each would be evicted unused."""
    starts = (weight.data_ptr(), weight.stride(0) * weight.itemsize, weight.stride(1) * weight.itemsize)
    if weight.stride(2) != 1 or any(start % 16 for start in starts):
        return 0
    return min(weight.shape[2] * weight.itemsize // 512 * 512, 1024) // weight.itemsize
