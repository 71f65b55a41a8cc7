"""The launcher of the paged attention kernel."""

from typing import Any

from torch import Tensor

from fusewright.ops.attn.launch import AttentionOptions, joining_splits
from fusewright.ops.attn.launch_config import AttentionConfig, split_count
from fusewright.ops.launch import contiguous, dense_rows, launch_options
from fusewright.ops.paged_attn.kernel import paged_kernel
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from fusewright.target import Target


def run_paged_attention(
    spec: PagedAttentionSpec, target: Target, *operands: Any, splits: int | None = None
) -> list[Tensor]:
    """The caches' last dimension is contiguous."""
    q, k, v, k_cache, v_cache, cu_seqlens_q, cu_seqlens_k, pages, sinks = operands
    (out,) = spec.allocate(*operands)
    if out.numel() == 0:
        return [out]
    tokens, sequences = q.shape[2], len(cu_seqlens_q) - 1
    op = AttentionOptions.of(spec.dense, q, v, int(spec.one_token))
    config, cache_config = paged_configs(op.config(False, q.itemsize, sequences, target), spec, target)
    longest = min(pages.shape[-1] * spec.page, spec.window or 2**31)
    splits = splits or (split_count(tokens * op.kv_heads, longest, target) if spec.one_token else 1)
    new, pages = [dense_rows(tensor) for tensor in (q, k, v)], dense_rows(pages)
    indices = (cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(), pages)
    tensors = (*new, k_cache, v_cache, *indices, contiguous(sinks))
    strides = (*((0, *tensor.stride()[1:3]) for tensor in new), k_cache.stride()[:2], v_cache.stride()[:2])
    layout = (*strides, pages.stride(0) if pages.dim() == 2 else None, tokens, sequences)
    grid = (tokens * op.group // config.rows + sequences + 1, op.kv_heads, splits)
    options = launch_options(target, config.warps, config.stages)
    with joining_splits(out, splits, op, target) as results:
        paged_kernel[grid](
            *tensors, *results, *layout, op, config, cache_config, spec.page, spec.window, **options
        )
    return [out]


def paged_configs(
    dense: AttentionConfig, spec: PagedAttentionSpec, target: Target
) -> tuple[AttentionConfig, AttentionConfig]:
    """For the new keys, and for the cached ones."""
    new, cached = _paged_sizes(dense, spec.one_token, target)
    aligned = spec.page % cached.keys == 0 and spec.window is None
    return new, cached._replace(in_one_page=aligned and target.arch != "sm_100")  # it spills there


def _paged_sizes(
    dense: AttentionConfig, decode: bool, target: Target
) -> tuple[AttentionConfig, AttentionConfig]:
    """Looking up a page takes half of the pipeline's stages, and its addresses take registers."""
    stages = 3 if target.vendor == "nvidia" and dense.stages > 1 else dense.stages
    if decode:
        dense = dense._replace(warps=4)
        return dense._replace(keys=16, stages=1), dense._replace(stages=stages)
    cached = dense._replace(keys=min(dense.keys, 32), stages=stages)
    if target.vendor != "nvidia":
        return dense, cached
    # Anything larger spills there, with one Triton or another.
    if target.arch == "sm_90":
        return dense._replace(keys=cached.keys), cached._replace(stages=5 if stages > 1 else 1)
    if target.arch.startswith("sm_8"):
        return dense._replace(keys=cached.keys, stages=min(dense.stages, 2)), cached._replace(keys=16)
    return dense._replace(keys=16), cached._replace(keys=16)
