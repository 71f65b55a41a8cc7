import pytest
import torch

import fusewright as fw
from fusewright.ops.attn.spec import AttentionSpec
from fusewright.ops.inputs import Noise
from fusewright.ops.paged_attn.inputs import scattered_sequences
from fusewright.ops.paged_attn.launch import run_paged_attention
from fusewright.ops.paged_attn.op import PAGED_ATTENTION
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from tests.support.environment import DEVICE
from tests.support.numerics import assert_close_to_exact, randn


def batch(new, cached, page=1, by_key=False, padding=0, group=3, width=16, dtype=torch.bfloat16):
    """Every slot without a key holds NaN, so reading one shows."""
    layout, tokens = scattered_sequences(Noise(0), new, cached, page), sum(new) + padding
    fresh = [randn(1, tokens, heads, width, dtype=dtype).transpose(1, 2) for heads in (2 * group, 2, 2)]
    caches = [layout.cache(Noise(seed), [2, width]).to(fresh[0]) for seed in (1, 2)]
    indices = (layout.query_starts, layout.key_starts, layout.slots if by_key else layout.table)
    return [*fresh, *caches, *(tensor.to(DEVICE) for tensor in indices)]


def assert_right(target, operands, sinks=None, splits=None, **options):
    spec = PagedAttentionSpec(0.25, **options)
    (exact,) = spec.reference(operands[0].double(), *operands[1:], sinks)
    (actual,) = run_paged_attention(spec, target, *operands, sinks, splits=splits)
    assert_close_to_exact(actual, exact, steps=2)
    return actual


@pytest.mark.parametrize("window", [None, 4])
def test_the_definition_is_the_end_of_dense_attention(target, window):
    q, k, v = (randn(1, heads, 9, 16, dtype=torch.float32) for heads in (4, 2, 2))
    mask = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril().triu(1 - (window or 9))
    (dense,) = AttentionSpec(0.25).reference(q, k, v, mask[None, None], None)
    caches = [torch.full((12, 2, 16), torch.nan, device=DEVICE) for _ in "kv"]
    for cache, heads in zip(caches, (k, v), strict=True):
        cache[[8, 9, 10, 11, 0, 1]] = heads[0, :, :6].transpose(0, 1)
    indices = (torch.tensor(own, device=DEVICE) for own in ([0, 3], [0, 9], [[2, 0, -1]]))
    operands = (*(heads[:, :, 6:] for heads in (q, k, v)), *caches, *indices, None)
    spec = PagedAttentionSpec(0.25, window=window, page=4)
    for (out,) in (
        spec.reference(*operands),
        [PAGED_ATTENTION.op(*operands, *PAGED_ATTENTION.options(spec))],
    ):
        torch.testing.assert_close(out, dense[:, 6:])


@pytest.mark.parametrize("window", [None, 7, 90])
@pytest.mark.parametrize(("page", "by_key"), [(1, True), (12, False), (128, False)])
def test_prefill_and_decode_in_one_batch(target, page, by_key, window):
    operands = batch([70, 1, 0, 23, 0], [0, 130, 5, 75, 0], page, by_key, padding=25)
    assert (assert_right(target, operands, page=page, window=window)[:, 94:] == 0).all()


@pytest.mark.parametrize("splits", [None, 1, 3])
@pytest.mark.parametrize("options", [{}, {"softcap": 0.7, "window": 100}])
def test_decode_with_sinks(target, splits, options):
    operands = batch([1, 1, 1, 0], [200, 0, 64, 0], 64, padding=1)
    out = assert_right(target, operands, randn(6) + 3, splits, page=64, one_token=True, **options)
    assert (out[:, 3] == 0).all()


def test_the_decode_tiling_is_right_for_any_batch(target):
    assert_right(target, batch([9, 2], [70, 3], 8), splits=2, page=8, one_token=True)


@pytest.mark.parametrize("shape", [{"width": 80}, {"group": 1}, {"group": 70}, {"dtype": torch.float32}])
def test_head_shapes(target, shape):
    assert_right(target, batch([1, 2], [20, 0], 4, **shape), page=4, one_token=True)


def test_more_sequences_than_one_search_covers(target):
    assert_right(target, batch([0] * 258 + [2], [0] * 258 + [5], by_key=True, group=1))


def test_a_first_prefill_needs_no_pages(target):
    operands = batch([5, 3], [0, 0], by_key=True)
    assert_right(target, [*operands[:-1], operands[-1][:0]])


def test_slots_beyond_two_to_the_31_elements(target, huge_storage):
    q, k, v, _, _, *indices = batch([1], [4], 4)
    pool = torch.empty(0, dtype=q.dtype, device=DEVICE).set_(huge_storage).view(-1, 2, 16)
    pool[2**26 + 4 : 2**26 + 8] = randn(4, 2, 16)
    spec, table = PagedAttentionSpec(0.25, page=4), torch.full_like(indices[2], 2**24 + 1)
    (exact,) = spec.reference(q.double(), k, v, pool, pool, *indices[:2], table, None)
    (actual,) = run_paged_attention(spec, target, q, k, v, pool, pool, *indices[:2], table, None)
    assert_close_to_exact(actual, exact, steps=2)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (3, lambda cache: cache[:, :1], "k_cache is"),
        (4, lambda cache: cache.float(), "v_cache is"),
        (6, lambda starts: starts[:-1], "one entry for each sequence"),
        (7, lambda pages: pages[:1], "a row for each sequence"),
        (7, lambda pages: pages[0], "a row for each sequence"),
        (7, lambda pages: pages.float(), "int32 or int64"),
    ],
)
def test_bad_operands_are_named(position, change, message):
    operands = batch([1, 2], [3, 0], 4)
    operands[position] = change(operands[position])
    with pytest.raises(ValueError, match=message):
        fw.ops.paged_attention(*operands, page=4)
