"""Test inputs for attention. Its regions hold no reshape, so any sizes will do."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from fusewright.graph.nodes import shape, static_size, value
from fusewright.ops.attn.spec import (
    FEW_TOKENS,
    LONG_CACHE,
    AttentionSpec,
    LatentAttentionSpec,
    RopeAttentionSpec,
)
from fusewright.ops.inputs import (
    BF16,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    capped_shape,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.rotary.inputs import (
    BATCH,
    TOKENS,
    example_caches,
    example_heads,
    rope_data,
    rope_example,
    scale_data,
)
from fusewright.ops.rotary.spec import RopeCacheSpec
from fusewright.ops.row.inputs import NORM

SHORT_CACHE, _SPLIT_CACHE = 150, 1100  # the second is split between programs


def _lengths(cache: Node, long: int = _SPLIT_CACHE) -> list[int]:
    return sorted({capped_shape(cache, {2: limit})[2] for limit in (SHORT_CACHE, long)})


def attention_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, AttentionSpec)
    q, k, v, mask, sinks, *scales = region.operands
    # Scores that reach the cap drown a sink, so they get a test case of their own.
    cases = [(length, TOKENS, 2.0) for length in _lengths(k)]
    cases += [(cases[0][0], TOKENS, region.spec.softcap / 2)] if region.spec.softcap else []
    if mask is not None and static_size(shape(q)[2]) is None:
        cases.append((_lengths(k)[-1], FEW_TOKENS - 3, 2.0))
    for seed, (length, tokens, score_spread) in enumerate(cases):
        noise, sizes = Noise(seed), capped_shape(q, {0: BATCH, 2: tokens})
        data = {node: noise.normal(capped_shape(node, {0: BATCH, 2: length})) for node in (k, v)}
        data[q] = noise.normal(sizes) * score_spread / (region.spec.scale * math.sqrt(sizes[3]))
        data |= score_data(mask, sinks, noise, length, tokens) | scale_data(noise, *scales)
        yield CheckCase.of(region, laid_out(data), seed)


def rope_attention_inputs(region: Region) -> Iterator[CheckCase]:
    """Scores stay small, or the rounding of `q` would drown any fault."""
    assert isinstance(region.spec, RopeAttentionSpec)
    q, k, _, _, cos, sin, _, positions, mask, sinks, _, _, k_cache, _ = region.operands
    gentle = (2 * region.spec.attention.scale * math.sqrt(traced_shape(q)[3])) ** -0.5
    for seed, length in enumerate(_lengths(k_cache, LONG_CACHE + 52)):
        noise = Noise(seed)
        data = rope_data(region, region.spec.rope.norm, noise, length) | score_data(
            mask, sinks, noise, length
        )
        data |= {node: data[node] * gentle for node in (cos, sin, k_cache)}
        if region.spec.rope.norm is None:
            data |= {node: noise.normal(data[node].shape) for node in (q, k)}
        data[positions].fill_(length * 7 // 8)  # the last key that the mask allows
        yield CheckCase.of(region, laid_out(data), seed)


def latent_inputs(region: Region) -> Iterator[CheckCase]:
    """Both parts of a score weigh the same."""
    assert isinstance(region.spec, LatentAttentionSpec)
    q, q_rope, latent, k_rope, mask = region.operands
    for seed, length in enumerate(_lengths(latent)):
        noise = Noise(seed)
        data = {node: noise.normal(capped_shape(node, {0: BATCH, 2: length})) for node in (latent, k_rope)}
        for node in (q, q_rope):
            sizes = capped_shape(node, {0: BATCH, 2: TOKENS})
            data[node] = noise.normal(sizes) / (region.spec.scale * math.sqrt(sizes[3]))
        yield CheckCase.of(region, laid_out(data | score_data(mask, None, noise, length)), seed)


def score_data(
    mask: Node | None, sinks: Node | None, noise: Noise, length: int, tokens: int = TOKENS
) -> dict[Node, Tensor]:
    data = {} if sinks is None else {sinks: noise.normal(traced_shape(sinks)) + 5}
    if mask is not None:
        seen = _mask(noise, capped_shape(mask, {0: BATCH, 2: tokens, 3: length}))
        data[mask] = seen if value(mask).dtype == torch.bool else torch.where(seen, 0.0, -1e4)
    return data


def _mask(noise: Noise, sizes: list[int]) -> Tensor:
    """Padding on the left that differs between sequences, holes, and a dead end."""
    batch, _, tokens, length = sizes
    keys = torch.arange(length, device="cpu")
    first = torch.arange(batch, device="cpu").view(-1, 1, 1, 1) * (length // 5) + length // 9
    last = (length * 7 // 8 - torch.arange(tokens, device="cpu").flip(0).view(-1, 1)).maximum(first)
    return (keys >= first) & (keys <= last) & ((noise.normal(sizes) > -1) | (keys == first) | (keys == last))


def examples(make: Examples) -> dict[str, Example]:
    few = make.tokens
    return {
        "attention, decode": partial(_attention, make, 1),
        "attention, a draft": partial(_attention, make, 5),
        "attention, masked prefill": partial(_attention, make, max(few, FEW_TOKENS + 1)),
        "attention, causal with sinks": partial(_attention, make, 2 * few + 1, causal=True),
        "rope + attention": partial(_rope_attention, make, BF16),
        "rope + attention on a short cache": partial(_rope_attention, make, BF16, make.keys * 3 // 4),
        "attention, a draft on an FP8 cache": partial(_attention, make, 5, dtype=make.fp8),
        "rope + attention on an FP8 cache": partial(_rope_attention, make, make.fp8),
    }


def latent_examples(make: Examples) -> dict[str, Example]:
    def example() -> SpecAndOperands:
        heads = [make.normal(2, *sizes, width) for sizes in ((20, 1), (1, make.keys)) for width in (512, 64)]
        return LatentAttentionSpec(576**-0.5), (*heads, _example_mask(make))

    return {"attention, latent": example}


def _example_mask(make: Examples) -> Tensor:
    return (torch.arange(make.keys, device=make.device) <= make.keys - 9).expand(2, 1, 1, -1)


def _attention(
    make: Examples, tokens: int, causal: bool = False, dtype: torch.dtype = BF16
) -> SpecAndOperands:
    q, keys = example_heads(make, tokens, 4), tokens if causal else make.keys
    mask, sinks = (None, make.normal(q.shape[1])) if causal else (_example_mask(make), None)
    *scales, k, v = example_caches(make, keys, dtype)
    return AttentionSpec(128**-0.5, causal), (q, k, v, mask, sinks, *scales)


def _rope_attention(make: Examples, dtype: torch.dtype, dropped: int = 0) -> SpecAndOperands:
    _, (*heads, position, k_scale, v_scale, k, v) = rope_example(make, RopeCacheSpec(NORM), 1, dtype)
    caches, mask = [own[:, :, dropped:].clone() for own in (k, v)], _example_mask(make)[..., dropped:]
    spec = RopeAttentionSpec(RopeCacheSpec(NORM), AttentionSpec(128**-0.5))
    return spec, (*heads, position - dropped, mask, None, k_scale, v_scale, *caches)
