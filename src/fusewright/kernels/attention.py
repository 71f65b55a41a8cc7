"""The launcher of the attention kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.decode import RopeAttentionSpec
from fusewright.kernels.attention_tiles import AttentionTile, choose_tile, split_count
from fusewright.kernels.jit.attention import attention_kernel, join_kernel
from fusewright.kernels.launch import dense_rows, launch_options, norm_options, on_device, power_of_two
from fusewright.kernels.rope import ASSERTING, head_options
from fusewright.target import Target


class _Op(NamedTuple):
    kv_heads: int
    group: int
    width: int
    span: int
    v_width: int
    v_span: int
    one_token: bool
    scale: float
    causal: bool
    softcap: float | None


def run_attention(
    spec: AttentionSpec,
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    *,
    tile: AttentionTile | None = None,
    splits: int | None = None,
    **step: Any,
) -> list[Tensor]:
    """`mask` is boolean, and the same for every head. `step` is for `run_rope_attention`."""
    (out,) = spec.allocate(q, k, v)
    if out.numel() == 0:
        return [out]
    batch, heads, tokens, width = q.shape
    _, kv_heads, length, v_width = v.shape
    span, v_span = (max(power_of_two(size), 16) for size in (width, v_width))
    group = heads // kv_heads
    op = _Op(
        kv_heads, group, width, span, v_width, v_span, tokens == 1, spec.scale, spec.causal, spec.softcap
    )
    crowded = batch * kv_heads > target.cores
    tile = tile or choose_tile(
        group, op.one_token, mask is not None, (span + v_span) * q.itemsize, crowded, target
    )
    blocks = -(-tokens * group // tile.rows)
    splits = splits or split_count(batch * kv_heads * blocks, length, target)
    partials, log_sums = out, None
    if splits > 1:
        partials = out.new_empty([batch * tokens * heads, splits, v_width], dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
    mask_strides = (0, 0)
    if mask is not None:
        mask = dense_rows(mask.expand(-1, -1, -1, length)).expand(batch, 1, tokens, length).view(torch.uint8)
        mask_strides = (mask.stride(0) if batch > 1 else 0, mask.stride(2) if tokens > 1 else 0)
    q, k, v = dense_rows(q), dense_rows(k), dense_rows(v)
    with on_device(q):
        attention_kernel[batch * kv_heads, blocks, splits](
            q,
            k,
            v,
            mask,
            None if sinks is None else sinks.contiguous(),
            partials,
            log_sums,
            *(tensor.stride()[:3] for tensor in (q, k, v)),
            *mask_strides,
            tokens,
            length,
            op,
            tile,
            **step,
            num_stages=tile.stages,
            **launch_options(target, tile.warps),
        )
        if splits > 1:
            join_kernel[(batch * tokens * heads,)](
                partials,
                log_sums,
                out,
                splits,
                op,
                power_of_two(splits),
                tile.overlap,
                **launch_options(target, 4),
            )
    return [out]


def run_rope_attention(
    spec: RopeAttentionSpec, target: Target, *operands: Any, splits: int | None = None
) -> list[Tensor]:
    """A head's width is a power of two, from 16."""
    q, k, q_weight, k_weight, cos, sin, v, position, mask, sinks, k_cache, v_cache = operands
    new = tuple(dense_rows(tensor).expand(len(q), -1, -1, -1) for tensor in (k, v, cos, sin))
    step = {
        "new": new,
        "new_strides": tuple((*tensor.stride()[:2], 0) for tensor in new),
        "q_weight": q_weight if q_weight is None else q_weight.contiguous(),
        "k_weight": k_weight if k_weight is None else k_weight.contiguous(),
        "position": position,
        "HEAD": head_options(q, cos),
        "NORM": norm_options(spec.rope.norm, q_weight is not None),
    }
    return run_attention(
        spec.attention, target, q, k_cache, v_cache, mask, sinks, splits=splits, **step, **ASSERTING
    )
