"""The sizes that steps and caches are rounded up to, so that few CUDA graphs serve all calls."""

from typing import NamedTuple

# Over the whole batch. A longer step is not captured, and a longer prompt goes in chunks.
MAX_STEP_TOKENS = 2**14
# But a prompt without padding starts with up to so many, since attention is much faster without a mask.
MAX_CAUSAL_TOKENS = 2**16
MAX_DRAFT_STEP = 16  # a token and its draft
_CAPACITY_STEP = 256
_FIRST_NEW_TOKENS = 512  # allocated for at first, since `max_length` is often far above the need


class StepShape(NamedTuple):
    """What a CUDA graph is captured for. Decode, verifying a draft and prefill differ in `query_len`."""

    batch: int
    query_len: int
    capacity: int
    causal: bool = False  # the step starts its sequences and none is padded, so attention needs no mask
    verifies: bool = False
    hidden_layers: tuple[int, ...] = ()  # whose states it also returns


def query_bucket(tokens: int) -> int:
    """Powers of two while GEMMs are bound by memory, and then eight sizes to each doubling."""
    return 1 << (tokens - 1).bit_length() if tokens <= 256 else _round_up(tokens, 128)


def chunk_size(batch: int, causal: bool = False) -> int:
    return 1 << max((MAX_CAUSAL_TOKENS if causal else MAX_STEP_TOKENS) // batch, 16).bit_length() - 1


def first_capacity(batch: int, prompt_len: int, new_tokens: int) -> int:
    """One sequence's depends on its bucket alone, to save graphs. A batch's is tight, to save memory."""
    bucket, new_tokens = query_bucket(prompt_len), min(new_tokens, _FIRST_NEW_TOKENS)
    if batch == 1:
        return _round_up(bucket + new_tokens, _CAPACITY_STEP)
    return _round_up(max(bucket + 1, prompt_len + new_tokens), _CAPACITY_STEP // 4)


def conversation_capacity(batch: int, length: int, new_tokens: int) -> int:
    """Two sizes to each doubling, so that many turns share their graphs. A batch's is tight."""
    needed = first_capacity(batch, length, new_tokens)
    return needed if batch > 1 else _round_up(needed, 1 << max((needed - 1).bit_length() - 2, 10))


def grown_capacity(capacity: int, needed: int, max_length: int) -> int:
    return _round_up(max(needed, min(2 * capacity, max_length)), _CAPACITY_STEP)


def _round_up(size: int, min_step: int) -> int:
    step = max(min_step, 1 << max((min(size, MAX_STEP_TOKENS) - 1).bit_length() - 4, 0))
    return -(-size // step) * step
