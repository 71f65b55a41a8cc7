"""Calls that together reach every kernel of every built-in provider. Their data is the same everywhere."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.compiler.check.trials.base import Noise
from fusewright.compiler.check.trials.pages import scattered_sequences
from fusewright.definitions.all_reduce import AllReduceSpec
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.base import Spec
from fusewright.definitions.decode import NormLinearSpec, RopeAttentionSpec
from fusewright.definitions.expert_weights import Format, Projection, packing
from fusewright.definitions.linear import BLOCK, LinearSpec
from fusewright.definitions.moe import MoeSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.definitions.quant import Quant
from fusewright.definitions.rope import RopeCacheSpec, RopeSpec
from fusewright.definitions.route import RouteSpec
from fusewright.definitions.row import Gate, Norm, RowSpec
from fusewright.definitions.shuffle import shuffle_step

Case = tuple[Spec, tuple[Any, ...]]
BF16, FP32 = torch.bfloat16, torch.float32
_NORM = Norm(1e-6, rounding=BF16)
_ADD_NORM = replace(_NORM, sum_rounding=BF16, residual_dtype=BF16)


class Cases:
    """With `full`, sizes are a real model's. Otherwise they are the smallest that take the same paths."""

    def __init__(self, device: torch.device, fp8: torch.dtype, *, full: bool) -> None:
        self._device, self._fp8, self._noise = device, fp8, Noise(0)
        self._width, self._tokens, self._heads, self._keys = (4096, 32, 8, 1024) if full else (256, 3, 1, 128)
        self._experts_shape = (16, 2048, 768) if full else (3, 256, 128)
        self._large_experts = (2, 2048, 2048) if full else (2, 128, 128)

    def by_name(self) -> dict[str, Callable[[], Case]]:
        token, group, static = (Quant(scheme, dtype=self._fp8) for scheme in ("token", "group", "static"))
        add_norm, gate = partial(self._row, _ADD_NORM), partial(self._row, gate=Gate(rounding=BF16))
        few, fp8, shuffled = self._tokens, self._fp8, partial(self._experts, shuffled=True)
        per_row, per_block, per_tensor = (1, None), (BLOCK, BLOCK), (None, None)
        return {
            "norm": partial(self._row, _NORM),
            "add + norm": add_norm,
            "add + norm + pad": partial(add_norm, padded=True, pad_to=self._width + 256),
            "norm + FP8 per token": partial(self._row, _NORM, quant=token),
            "add + norm + FP8 per token": partial(add_norm, quant=token),
            "add + norm + FP8 per group": partial(add_norm, quant=replace(group, column_major_scales=True)),
            "add + norm + static FP8": partial(add_norm, quant=static),
            "swiglu + FP8 per token": partial(gate, quant=token),
            "swiglu + FP8 per group": partial(gate, quant=group),
            "swiglu + static FP8": partial(gate, quant=static),
            "all-reduce + add + norm, one shot": partial(self._all_reduce, 1),
            "all-reduce + add + norm, two shots": partial(self._all_reduce, 2),
            "linear, one token": partial(self._linear, 1, BF16),
            "linear + swiglu": partial(self._linear, few, BF16, gate=Gate()),
            "linear, FP8 per channel": partial(self._linear, few, fp8),
            "linear, FP8 per channel, prefill": partial(self._linear, 128, fp8),
            "linear, FP8 blocks": partial(self._linear, few, fp8, blocks=True),
            "add + norm + linear": self._norm_linear,
            "norm + rope": partial(self._rope, RopeSpec(_NORM)),
            "norm + rope + cache write": partial(self._rope, RopeCacheSpec(_NORM)),
            "attention, decode": partial(self._attention, 1),
            "attention, causal with sinks": partial(self._attention, 2 * few + 1, causal=True),
            "rope + attention": self._rope_attention,
            "paged attention, decode": partial(self._paged, [1, 1, 0], True),
            "paged attention, mixed": partial(self._paged, [1, 2 * few + 1, 0], False),
            "route, softmax": partial(self._route, RouteSpec(8, renormalise=True), False),
            "route, groups": partial(self._route, RouteSpec(8, FP32, "sigmoid", True, 8, 4), True),
            "experts, one token": partial(self._experts, 1),
            "experts": partial(self._experts, few),
            "experts, prefill of large ones": partial(self._experts, 16 * few, shape=self._large_experts),
            "experts, FP8, one token": partial(self._experts, 1, "w8a8", fp8, per_row),
            "experts, MXFP4, one token": partial(self._experts, 1, "mxfp4", torch.uint8, (1, 32)),
            "experts, FP8 per channel": partial(self._experts, few, "w8a8", fp8, per_row),
            "experts, int4": partial(self._experts, few, "int4", torch.uint8, (1, 128)),
            "experts, MXFP4": partial(self._experts, few, "mxfp4", torch.uint8, (1, 32)),
            "shuffled experts": partial(shuffled, few),
            "shuffled experts, mapped": partial(shuffled, few, mapped=True),
            "shuffled experts, static FP8": partial(shuffled, few, "w8a8", fp8, per_tensor),
            "shuffled experts, FP8 per channel": partial(shuffled, few, "w8a8", fp8, per_row),
            "shuffled experts, weight on input": partial(shuffled, few, "w8a8", fp8, per_row, on_input=True),
            "shuffled experts, FP8 blocks": partial(shuffled, few, "w8a8", fp8, per_block),
        }

    def make(self, name: str) -> Case:
        self._noise = Noise(0)
        return self.by_name()[name]()

    def _placed(self, values: Tensor, dtype: torch.dtype = BF16) -> Tensor:
        return values.to(dtype).to(self._device)

    def _normal(self, *sizes: int, dtype: torch.dtype = BF16, spread: float = 1.0) -> Tensor:
        return self._placed(self._noise.normal(sizes) * spread, dtype)

    def _scales(self, *sizes: int, typical: float = 1.0, dtype: torch.dtype = FP32) -> Tensor:
        return self._placed(self._noise.uneven(sizes).sqrt() * typical, dtype)

    def _row(self, norm: Norm | None = None, gate: Gate | None = None, **options: Any) -> Case:
        spec = RowSpec(BF16, norm, gate, plain="quant" not in options, **options)
        sizes, faint = [self._tokens + 2, self._width], norm.eps**0.5 if norm else 2**-4
        x, other = (self._placed(self._noise.hard_rows(sizes, faint, 0)) for _ in range(2))
        weight = self._scales(self._width, dtype=BF16) if norm else None
        scale = self._scales(1, typical=0.02) if spec.quant and spec.quant.scheme == "static" else None
        return spec, (x, other if gate or "add" in spec.parts else None, weight, scale, None)

    def _all_reduce(self, shots: int) -> Case:
        """The kernel as one of eight ranks, on whole numbers, whose sum is exact in any order."""
        _, (x, residual, weight, *_) = self._row(_ADD_NORM)
        spec = AllReduceSpec(RowSpec(BF16, _ADD_NORM), "none", 8, rehearsal=shots)
        return spec, (x.round().clamp(-8, 8), None, None, residual, weight, None, None)

    def _linear(
        self, tokens: int, dtype: torch.dtype, blocks: bool = False, gate: Gate | None = None
    ) -> Case:
        depth, typical, is_fp8 = self._width, self._width**-0.5, dtype.itemsize == 1
        weights = list(self._normal(depth, depth, dtype=dtype, spread=1 if is_fp8 else typical).chunk(2))
        groups, rows = (depth // BLOCK, depth // 2 // BLOCK) if blocks else (1, depth // 2)
        scales = [self._scales(rows, groups, typical=typical) for _ in weights if is_fp8]
        x, x_scale = (
            self._normal(tokens, depth, dtype=dtype),
            self._scales(tokens, groups) if is_fp8 else None,
        )
        return LinearSpec(BF16, blocks, gate=gate), (x, x_scale, weights, scales, [])

    def _norm_linear(self) -> Case:
        _, (x, _, weights, _, biases) = self._linear(1, BF16)
        spec = NormLinearSpec(RowSpec(BF16, _ADD_NORM), LinearSpec(BF16))
        return spec, (x, self._normal(*x.shape), self._scales(self._width, dtype=BF16), weights, biases)

    def _heads_of(self, tokens: int, group: int = 1) -> Tensor:
        return self._normal(2, group * self._heads, tokens, 128)

    def _rope(self, spec: RopeSpec, tokens: int = 3) -> Case:
        angles, weight = self._normal(2, 1, tokens, 64), self._scales(128, dtype=BF16)
        heads = self._heads_of(tokens, 4), self._heads_of(tokens), weight, weight, angles.cos(), angles.sin()
        positions = torch.arange(tokens, device=self._device) + self._keys - 9
        write = self._heads_of(tokens), positions, self._heads_of(self._keys), self._heads_of(self._keys)
        return spec, heads + write if spec.mutated else heads

    def _mask(self) -> Tensor:
        return (torch.arange(self._keys, device=self._device) <= self._keys - 9).expand(2, 1, 1, -1)

    def _attention(self, tokens: int, causal: bool = False) -> Case:
        q, keys = self._heads_of(tokens, 4), tokens if causal else self._keys
        mask, sinks = (None, self._normal(q.shape[1])) if causal else (self._mask(), None)
        return AttentionSpec(128**-0.5, causal), (q, self._heads_of(keys), self._heads_of(keys), mask, sinks)

    def _rope_attention(self) -> Case:
        _, (*heads, k_cache, v_cache) = self._rope(RopeCacheSpec(_NORM), 1)
        spec = RopeAttentionSpec(RopeCacheSpec(_NORM), AttentionSpec(128**-0.5))
        return spec, (*heads, self._mask(), None, k_cache, v_cache)

    def _paged(self, new: list[int], decode: bool) -> Case:
        layout = scattered_sequences(Noise(0), new, [self._keys, 9, 0], 16)
        heads = [self._heads_of(sum(new) + 1, group)[:1] for group in (4, 1, 1)]
        caches = [layout.cache(Noise(seed), heads[1].shape[1::2]).to(heads[1]) for seed in (1, 2)]
        indices = (layout.query_starts, layout.key_starts, layout.table if decode else layout.slots)
        spec = PagedAttentionSpec(128**-0.5, page=16 if decode else 1, one_token=decode)
        return spec, (*heads, *caches, *(tensor.to(self._device) for tensor in indices), None)

    def _route(self, spec: RouteSpec, biased: bool) -> Case:
        return spec, (
            self._normal(self._tokens, 128),
            self._normal(128, dtype=FP32, spread=0.1) if biased else None,
        )

    def _experts(
        self,
        tokens: int,
        stored: Format = "float",
        dtype: torch.dtype = BF16,
        tile: tuple[int | None, int | None] | None = None,
        *,
        shape: tuple[int, int, int] | None = None,
        shuffled: bool = False,
        mapped: bool = False,
        on_input: bool = False,
    ) -> Case:
        """One scale covers `tile`, where `None` is a whole side. Random weights are random in any order."""
        (count, hidden, inner), k = shape or self._experts_shape, 1 if on_input else 2
        gate_up, down = (
            self._projection(stored, dtype, tile, count, *s) for s in ((2 * inner, hidden), (hidden, inner))
        )
        shares, ids = self._noise.normal([tokens, count * (1 + mapped)]).sigmoid().topk(k)
        table = (
            self._placed(torch.arange(2 * count).sub(count).clamp_min(-1), torch.int32) if mapped else None
        )
        static = [self._scales(1, typical=size) if tile == (None, None) else None for size in (0.03, 0.1)]
        routing = self._placed(shares), self._placed(ids, torch.int64), table
        spec = MoeSpec(BF16, Gate(), stored, False, on_input, shuffle_step(down.weight) if shuffled else 0)
        return spec, (self._normal(tokens, hidden), static[0], *routing, static[1], *gate_up, *down)

    def _projection(
        self, stored: Format, dtype: torch.dtype, tile: Any, count: int, rows: int, depth: int
    ) -> Projection:
        sizes, typical = (count, rows, depth // packing(stored)), depth**-0.5
        if tile is None:
            return Projection(self._normal(*sizes, spread=typical))
        scale = self._scales(count, rows // (tile[0] or rows), depth // (tile[1] or depth), typical=typical)
        if dtype.is_floating_point:
            return Projection(self._normal(*sizes, dtype=dtype), scale)
        codes = self._placed((self._noise.normal(sizes).abs() * 4096).long() % 256, dtype)
        return Projection(codes, (scale.log2().round() + 125).to(dtype) if stored == "mxfp4" else scale / 4)
