"""The launchers of the attention kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.attn.kernel import attention_kernel, join_kernel, ranges_kernel
from fusewright.ops.attn.kernel_short import short_kernel
from fusewright.ops.attn.launch_config import (
    AttentionConfig,
    choose_config,
    decode_split_count,
    for_decode,
    join_warps,
    rotating_rows,
    short_config,
    split_count,
)
from fusewright.ops.attn.library import has_attention, library_attention
from fusewright.ops.attn.spec import FEW_TOKENS, AttentionSpec, LatentAttentionSpec, RopeAttentionSpec
from fusewright.ops.launch import (
    ASSERTING,
    contiguous,
    dense_rows,
    launch_options,
    norm_options,
    on_device,
    power_of_two,
    rows_start_at,
    takes_ptx,
)
from fusewright.ops.rotary.launch import head_options
from fusewright.target import Target


class AttentionOptions(NamedTuple):
    kv_heads: int
    group: int
    head_dim: int
    span: int
    v_head_dim: int
    v_span: int
    few_tokens: int  # the most that a sequence has, if the launch is tiled as for decode; else 0
    scale: float
    causal: bool
    softcap: float | None
    rope_dim: int = 0
    rope_span: int = 0
    in_pairs: bool = False  # FP8 values are read two at a time
    ptx: bool = False

    @classmethod
    def of(cls, spec: AttentionSpec, q: Tensor, v: Tensor, few_tokens: int) -> "AttentionOptions":
        (_, heads, _, head_dim), (_, kv_heads, _, v_head_dim) = q.shape, v.shape
        span, v_span = (max(power_of_two(size), 16) for size in (head_dim, v_head_dim))
        sizes = (kv_heads, heads // kv_heads, head_dim, span, v_head_dim, v_span)
        return cls(*sizes, few_tokens, spec.scale, spec.causal, spec.softcap)

    def key_bytes(self, itemsize: int) -> int:
        return (self.span + (self.rope_span or self.v_span)) * itemsize

    def config(self, masked: bool, itemsize: int, sequences: int, target: Target) -> AttentionConfig:
        key_bytes = self.key_bytes(itemsize)
        rows = self.group * min(self.few_tokens, 4 if target.multiplies_in_registers else 8)
        crowded = sequences * self.kv_heads > target.cores
        return choose_config(rows, self.few_tokens > 0, masked, key_bytes, self.v_span, crowded, target)


@contextlib.contextmanager
def joining_splits(
    out: Tensor, splits: int, op: AttentionOptions, target: Target
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Where a kernel launched inside stores its results. Those of several splits are joined afterwards."""
    with on_device(out):
        if splits == 1:
            yield out, None
            return
        partials = out.new_empty([out.numel() // op.v_head_dim, splits, op.v_head_dim], dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
        yield partials, log_sums
        span, overlap = power_of_two(splits), target.overlaps_launches
        options = launch_options(target, join_warps(span * op.v_span))
        join_kernel[(len(partials),)](partials, log_sums, out, splits, op, span, overlap, **options)


def run_attention(
    spec: AttentionSpec,
    target: Target,
    *operands: Any,
    splits: int | None = None,
    rows: int | None = None,
    **step: Any,
) -> list[Tensor]:
    """The mask is boolean, and the same for every head. `rows` and `step` are for the two launchers below."""
    q, k, v, mask, sinks, *scales = operands
    step |= dict(zip(("k_scale", "v_scale"), map(contiguous, scales), strict=False))
    is_latent = "q_rope" in step
    (out,) = spec.allocate(q, k, k if is_latent else v)
    if out.numel() == 0:
        return [out]
    batch, tokens, length = len(q), q.shape[2], v.shape[2]
    few_tokens = 1 if tokens == 1 else FEW_TOKENS if tokens <= FEW_TOKENS and mask is not None else 0
    op = AttentionOptions.of(spec, q, k if is_latent else v, few_tokens)
    if is_latent:
        op = op._replace(rope_dim=v.shape[3], rope_span=max(power_of_two(v.shape[3]), 16))
    config = op.config(mask is not None, q.itemsize, batch, target)
    config = config._replace(rows=rows or config.rows)
    # 64 rows take wgmma, and there ptxas 12.8 leaves the descriptor of the second product of a pair unset.
    has_pairs = few_tokens and config.rows < 64 and op.v_head_dim == op.v_span >= 32
    if has_pairs and (v.itemsize, q.itemsize) == (1, 2):
        op = op._replace(in_pairs=rows_start_at(16, v), ptx=takes_ptx(target))
    blocks = -(-tokens * op.group // config.rows)
    programs = batch * op.kv_heads * blocks
    if few_tokens:
        config = for_decode(
            config, programs > target.cores, length, op.key_bytes(q.itemsize), k.itemsize == 1, target
        )
        splits = splits or decode_split_count(programs, length, config, target)
    splits = splits or split_count(programs, length, target)
    (mask, mask_strides), ranges = _mask_rows(mask, batch, tokens, length), None
    heads = [dense_rows(tensor) for tensor in (q, k, v)]
    layout = (*(tensor.stride()[:3] for tensor in heads), *mask_strides, tokens, length)
    grid = (programs, 1, splits)
    options = launch_options(target, config.warps, config.stages)
    with joining_splits(out, splits, op, target) as results:
        if mask is not None and not few_tokens:
            ranges = q.new_empty([batch, tokens, 3], dtype=torch.int32)
            scanning = (*mask_strides, length, config.scan, config.overlap)
            ranges_kernel[tokens, batch](mask, ranges, *scanning, **launch_options(target, 1))
        attention_kernel[grid](
            *heads, mask, ranges, contiguous(sinks), *results, *layout, op, config, **step, **options
        )
    return [out]


def _mask_rows(mask: Tensor | None, batch: int, tokens: int, length: int) -> tuple[Any, tuple[int, int]]:
    """As bytes, with the strides of sequences and tokens."""
    if mask is None:
        return None, (0, 0)
    mask = dense_rows(mask.expand(-1, -1, -1, length)).expand(batch, 1, tokens, length).view(torch.uint8)
    return mask, (mask.stride(0) if batch > 1 else 0, mask.stride(2) if tokens > 1 else 0)


def run_rope_attention(
    spec: RopeAttentionSpec, target: Target, *operands: Any, splits: int | None = None
) -> list[Tensor]:
    """`head_dim` is a power of two, from 16."""
    q, k, q_weight, k_weight, cos, sin, v, position, mask, sinks, *scales, k_cache, v_cache = operands
    new = tuple(dense_rows(tensor).expand(len(q), -1, -1, -1) for tensor in (k, v, cos, sin))
    step = {
        "new": new,
        "new_strides": tuple((*tensor.stride()[:2], 0) for tensor in new),
        "q_weight": contiguous(q_weight),
        "k_weight": contiguous(k_weight),
        "position": position,
        "HEAD": head_options(spec.rope, q, cos),
        "NORM": norm_options(spec.rope.norm, q_weight is not None),
    }
    op, length = AttentionOptions.of(spec.attention, q, v_cache, 1), k_cache.shape[2]
    rows = rotating_rows(op.group, op.span, (q.itemsize, k_cache.itemsize), target)
    config = (
        short_config(len(q) * op.kv_heads, length, rows, target) if rows and len(q) and not splits else None
    )
    if config is None:
        cached = (q, k_cache, v_cache, mask, sinks, *scales)
        return run_attention(spec.attention, target, *cached, splits=splits, rows=rows, **step, **ASSERTING)
    (out,), heads = spec.allocate(*operands), (dense_rows(q), k_cache, v_cache)
    mask, (mask_stride, _) = _mask_rows(mask, len(q), 1, length)
    layout = (*(tensor.stride()[:3] for tensor in heads), mask_stride, length)
    grid = (len(q), op.kv_heads, -(-length // config.keys) + 1)
    options = launch_options(target, config.warps, config.stages) | ASSERTING
    with joining_splits(out, grid[2], op, target) as results:
        short_kernel[grid](*heads, mask, contiguous(sinks), *results, *layout, op, config, **step, **options)
    return [out]


def run_latent_attention(spec: LatentAttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    q, q_rope, latent, k_rope, mask = operands
    q_rope = dense_rows(q_rope)
    step: dict[str, Any] = {"q_rope": q_rope, "q_rope_strides": q_rope.stride()[:3]}
    return run_attention(AttentionSpec(spec.scale), target, q, latent, k_rope, mask, None, **step)


def launch_attention(spec: AttentionSpec, target: Target, *operands: Any) -> list[Tensor]:
    """SDPA is faster on plain causal prefill, but cuDNN takes 50 ms to plan for each new length."""
    q, k, v, _, sinks = operands[:5]
    tokens, head_dim = q.shape[2:]
    # Or else SDPA copies K and V.
    fused = q.itemsize == 2 and head_dim == v.shape[3] and head_dim % 8 == 0 and head_dim <= 256
    plain = spec.causal and k.shape[2] >= tokens and has_attention(spec, sinks)
    repays_planning = tokens % 256 == 0 or tokens > 8192
    run = library_attention if target.is_gpu and fused and plain and repays_planning else run_attention
    return run(spec, target, *operands)
