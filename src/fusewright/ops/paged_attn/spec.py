"""Attention for a batch of sequences of any lengths, whose earlier keys lie in a paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.ops.attn.spec import AttentionSpec
from fusewright.ops.spec import Spec, on_one_device

_INTEGERS = (torch.int32, torch.int64)


class PagedOperands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    query_starts: Tensor
    key_starts: Tensor
    pages: Tensor
    sinks: Tensor | None


@dataclass(frozen=True)
class PagedAttentionSpec(Spec):
    """Causal attention within each sequence, over its cached keys and then its new ones. It writes no cache.

    `q`, `k` and `v` are `[1, heads, tokens, head_dim]`. Sequence `s` has the tokens from `query_starts[s]`
    to `query_starts[s + 1]`. Tokens after the last sequence give zero. `key_starts` counts each sequence's
    keys in the same way, the new ones included. The caches are `[slots, heads, head_dim]`.

    Key `j` of sequence `s` is in slot `pages[s, j // page] * page + j % page`, or with one-dimensional
    `pages` in slot `pages[key_starts[s] + j]`. A query sees at most `window` keys, its own included.
    """

    op = "paged_attention"
    operands = (
        "Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, "
        "Tensor query_starts, Tensor key_starts, Tensor pages, Tensor? sinks"
    )

    scale: float
    softcap: float | None = None
    window: int | None = None
    page: int = 1
    one_token: bool = False  # sequences have about one new token each; this only chooses the launch config

    @property
    def parts(self) -> tuple[str, ...]:
        return ("attention",)

    @property
    def dense(self) -> AttentionSpec:
        return AttentionSpec(self.scale, softcap=self.softcap)

    def validate(self, *operands: Any) -> None:
        q, k, v, k_cache, v_cache, query_starts, key_starts, pages, sinks = operands
        self.dense.validate(q, k, v, None, sinks)
        on_one_device(q=[q], cache=[k_cache, v_cache], starts=[query_starts, key_starts], pages=[pages])
        if q.shape[0] != 1 or k.shape[2] != q.shape[2]:
            raise ValueError(
                f"q and k must be one row of tokens, but are {list(q.shape)} and {list(k.shape)}"
            )
        for name, cache, new in (("k_cache", k_cache, k), ("v_cache", v_cache, v)):
            if cache.dtype != new.dtype or cache.shape[1:] != (new.shape[1], new.shape[3]):
                raise ValueError(
                    f"{name} is {cache.dtype} {list(cache.shape)}, "
                    f"but must be {new.dtype} [slots, {new.shape[1]}, {new.shape[3]}]"
                )
        if any(tensor.dtype not in _INTEGERS for tensor in (query_starts, key_starts, pages)):
            raise ValueError("query_starts, key_starts and pages must be int32 or int64")
        if query_starts.dim() != 1 or key_starts.shape != query_starts.shape or query_starts.shape[0] == 0:
            raise ValueError("query_starts and key_starts need one entry for each sequence, and one more")
        by_key = pages.dim() == 1 and self.page == 1
        if not by_key and (pages.dim() != 2 or pages.shape[0] != query_starts.shape[0] - 1):
            raise ValueError(f"pages needs a row for each sequence, but has shape {list(pages.shape)}")
        if self.page < 1 or (self.window is not None and self.window < 1):
            raise ValueError(f"page and window must be positive, but are {self.page} and {self.window}")

    def allocate(self, *operands: Any) -> list[Tensor]:
        return self.dense.allocate(*operands[:3])

    def reference(self, *operands: Any) -> list[Tensor]:
        return self.by_sequence(self.dense.reference, PagedOperands(*operands))

    def by_sequence(self, attend: Callable[..., list[Tensor]], given: PagedOperands) -> list[Tensor]:
        """`attend(q, k, v, mask, sinks)` on each sequence's gathered keys. Reads the lengths on the host."""
        out = self.allocate(*given)[0].zero_()
        spans = zip(pairwise(given.query_starts.tolist()), pairwise(given.key_starts.tolist()), strict=True)
        for sequence, ((start, end), (first_key, last_key)) in enumerate(spans):
            if start == end:
                continue
            keys = torch.arange(last_key - first_key, device=out.device)
            cached, new = keys[: start - end], keys[start - end :, None]
            row = given.pages[sequence] if given.pages.dim() == 2 else given.pages[first_key:]
            slots = row[cached // self.page].long() * self.page + cached % self.page
            k, v = (
                torch.cat([cache[slots].transpose(0, 1)[None], fresh[:, :, start:end]], 2)
                for cache, fresh in ((given.k_cache, given.k), (given.v_cache, given.v))
            )
            mask = (keys <= new) & (keys > new - (self.window or len(keys)))
            out[:, start:end] = attend(given.q[:, :, start:end], k, v, mask[None, None], given.sinks)[0]
        return [out]
