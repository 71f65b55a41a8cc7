"""Stands in for FlashAttention 3 where that cannot be installed, so that the stock engine has its fast path.

Prefill is torch's own FlashAttention 2. Decode is Fusewright's paged kernel, after one launch for the cache
write. Against this peer, Fusewright therefore gains nothing from its decode attention.
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.ops.paged_attn.launch import run_paged_attention
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from fusewright.target import detect_target


def install(folder: Path) -> None:
    """Before Transformers looks for flash attention. `folder` must outlive the run."""
    record = folder / "flash_attn_3-3.0.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: flash_attn_3\nVersion: 3.0.0\n")
    (record / "top_level.txt").write_text("flash_attn_interface\n")
    (folder / "flash_attn_interface.py").write_text(f"from {__name__} import *\n")
    sys.path.append(str(folder))


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float, causal: bool) -> Tensor:
    return flash_attn_varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], softmax_scale, causal)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
) -> Tensor:
    return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal)


@torch.library.custom_op("flash_stand_in::varlen", mutates_args=())
def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    most_queries: int,
    most_keys: int,
    scale: float,
    causal: bool,
) -> Tensor:
    """Opaque to the compiler, as FlashAttention's own op is."""
    lengths = (query_starts, key_starts, most_queries, most_keys)
    out = torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, scale=scale)[0]
    return out.contiguous()


_varlen.register_fake(lambda q, *_: q.new_empty(q.shape))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cache_seqlens: Tensor,
    page_table: Tensor,
    softmax_scale: float,
    causal: bool,
) -> Tensor:
    """One new token for each sequence. Padding has a negative length."""
    count, page, starts = len(q), k_cache.shape[1], cache_seqlens.new_empty(2, len(q) + 1)
    k, v = k.contiguous(), v.contiguous()
    sizes = (page_table.stride(0), page, k[0].numel(), triton.next_power_of_2(count))
    _append[(count,)](k, v, k_cache, v_cache, cache_seqlens, page_table, *starts, *sizes)
    new = (heads.permute(1, 2, 0, 3) for heads in (q, k, v))
    operands = (*new, k_cache.flatten(0, 1), v_cache.flatten(0, 1), *starts, page_table[:count], None)
    spec = PagedAttentionSpec(softmax_scale, page=page, one_token=True)
    return run_paged_attention(spec, detect_target(q.device), *operands)[0].view(q.shape)


@triton.jit
def _append(
    k, v, k_cache, v_cache, lengths, table, query_starts, key_starts,  # noqa: ANN001
    TABLE_STRIDE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr, SEQUENCES: tl.constexpr,
) -> None:  # fmt: skip
    own, others, columns = tl.program_id(0), tl.arange(0, SEQUENCES), tl.arange(0, WIDTH)
    length = tl.load(lengths + own)
    tl.store(query_starts + own + 1, own + 1)
    tl.store(key_starts + own + 1, tl.sum(tl.load(lengths + others, others <= own, other=-1) + 1))
    tl.store(query_starts, 0, own == 0)
    tl.store(key_starts, 0, own == 0)
    if length >= 0:
        slot = tl.load(table + own * TABLE_STRIDE + length // PAGE).to(tl.int64) * PAGE + length % PAGE
        tl.store(k_cache + slot * WIDTH + columns, tl.load(k + own * WIDTH + columns))
        tl.store(v_cache + slot * WIDTH + columns, tl.load(v + own * WIDTH + columns))
