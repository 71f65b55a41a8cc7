import pytest
import torch
import torch.nn.functional as F

from fusewright.ops import OPS
from fusewright.ops.attn.launch import run_attention, run_latent_attention
from fusewright.ops.attn.spec import AttentionSpec, LatentAttentionSpec
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.numerics import FP8_TYPES, assert_close_to_exact, randn


def heads(batch=2, tokens=1, length=200, group=5, width=32, v_width=None, dtype=torch.bfloat16):
    q = randn(batch, tokens, 2 * group, width, dtype=dtype).transpose(1, 2)
    return (
        q,
        randn(batch, 2, length, width, dtype=dtype),
        randn(batch, 2, length, v_width or width, dtype=dtype),
    )


def window(batch, tokens, length, live, size):
    """The last `tokens` of `live` keys ask, under a sliding window and with padding on the left."""
    keys, queries = (
        torch.arange(length, device=DEVICE),
        torch.arange(live - tokens, live, device=DEVICE)[:, None],
    )
    padding = 3 * torch.arange(batch, device=DEVICE).view(-1, 1, 1, 1)
    return (keys <= queries) & (keys > queries - size) & (keys >= padding)


def assert_right(target, q, k, v, mask=None, sinks=None, splits=None, **options):
    spec = AttentionSpec(q.shape[-1] ** -0.5, **options)
    (actual,) = run_attention(spec, target, q, k, v, mask, sinks, splits=splits)
    assert_close_to_exact(actual, spec.reference(q.double(), k, v, mask, sinks)[0], steps=2)


def test_the_definition_is_sdpa():
    q, k, v = heads(tokens=4, length=9, dtype=torch.float32)
    mask = window(2, 4, 9, 8, 5)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(
        AttentionSpec(0.3).reference(q, k, v, mask, None)[0], expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("tokens", [0, 1, 2, 16, 17, 65])
@pytest.mark.parametrize("size", [8, 1000])
def test_padding_and_windows(target, tokens, size):
    assert_right(target, *heads(tokens=tokens, group=2), window(2, tokens, 200, 150, size))


@pytest.mark.parametrize("splits", [1, 3])
def test_each_token_of_a_draft_has_its_own_keys(target, splits):
    mask = window(2, 7, 1200, 1100, 40)
    mask[0, 0, 3, 5], mask[1, 0, 5, 1150], mask[1, 0, 2] = True, True, False
    assert_right(target, *heads(tokens=7, length=1200), mask, randn(10), splits=splits)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("hole", [None, slow((0, 0, 0, 150)), (1, 0, 39, 200)])
def test_keys_that_every_query_sees_skip_the_mask_but_a_hole_does_not(target, splits, hole):
    mask = window(2, 40, 500, 470, 400)
    if hole:
        mask[hole] = False
    q, k, v = heads(tokens=40, length=500)
    k[:, :, [150, 200]] = q[:, ::5, [0, 39]]  # the keys that those queries would weigh most
    assert_right(target, q, k, v, mask, splits=splits)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("options", [{}, {"softcap": 0.7}])
@pytest.mark.parametrize("sinks", [False, True])
def test_caps_sinks_and_splits(target, splits, options, sinks):
    operands = heads(length=300)
    assert_right(
        target, *operands, window(2, 1, 300, 290, 250), randn(10) + 3 if sinks else None, splits, **options
    )


@pytest.mark.parametrize(
    "shape",
    [
        {"width": 80},
        {"width": 24, "v_width": 8},
        {"group": 1},
        {"group": 70},
        {"width": 256},
        {"dtype": torch.float16},
        {"dtype": torch.float32, "width": 128},
    ],
)
def test_head_shapes(target, shape):
    assert_right(target, *heads(1, length=70, **shape))


@pytest.mark.parametrize("length", [40, 100, 150])
def test_causal_without_a_mask(target, length):
    q, k, v = heads(1, 40 if length < 150 else length, length, group=3)
    assert_right(target, q, k, v, causal=True)
    spec = AttentionSpec(0.2, causal=True)
    (routed,) = OPS["attention"].launch(spec, target, q, k, v, *[None] * 4)
    assert_close_to_exact(routed, spec.reference(q.double(), k, v, None, None)[0], steps=2)


@pytest.mark.parametrize("splits", [1, 4])
def test_the_dead_part_of_the_cache_is_never_read(target, splits):
    q, k, v = heads(1, length=1500)
    mask, spec = window(1, 1, 1500, 1200, 300), AttentionSpec(0.2)
    (expected,) = spec.reference(q.double(), k, v, mask, None)
    for tensor in (k, v):
        tensor[:, :, :900], tensor[:, :, 1200:] = float("nan"), float("nan")
    assert_close_to_exact(
        run_attention(spec, target, q, k, v, mask, None, splits=splits)[0], expected, steps=2
    )


@pytest.mark.parametrize("splits", [1, 2])
def test_a_query_that_sees_nothing_gives_zeros(target, splits):
    mask = torch.zeros(1, 1, 1, 200, dtype=torch.bool, device=DEVICE)
    (out,) = run_attention(AttentionSpec(1.0), target, *heads(), mask, None, splits=splits)
    assert (out == 0).all()


@pytest.mark.parametrize("tokens", [1, 20])
def test_heads_of_512(target, tokens):
    assert_right(target, *heads(1, tokens, 100, group=4, width=512), window(1, tokens, 100, 90, 80))


@pytest.mark.parametrize(
    ("tokens", "count", "width", "rope_dim"), [(1, 20, 512, 64), (3, 5, 48, 8), (1, 70, 32, 16)]
)
def test_latent_attention(target, tokens, count, width, rope_dim):
    q, keys = randn(2, count, tokens, width + rope_dim), randn(2, 1, 200, width + rope_dim)
    mask, scale = window(2, tokens, 200, 190, 150), (width + rope_dim) ** -0.5
    operands = (*q.split([width, rope_dim], -1), *keys.split([width, rope_dim], -1), mask)
    (actual,) = run_latent_attention(LatentAttentionSpec(scale), target, *operands)
    exact = AttentionSpec(scale).reference(q.double(), keys, keys[..., :width], mask, None)[0]
    assert_close_to_exact(actual, exact, steps=2)


@pytest.mark.parametrize("tokens", [1, 5, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float32)])
def test_an_fp8_cache(target, tokens, dtype):
    q, *cache = heads(tokens=tokens, dtype=dtype)
    scales = torch.tensor([0.3, 1.1, 2, 0.007], device=DEVICE).view(2, 2, 1, 1)
    operands = (*(own.to(FP8_TYPES[0]) for own in cache), window(2, tokens, 200, 150, 100), None, *scales)
    spec = AttentionSpec(0.2)
    assert_close_to_exact(
        run_attention(spec, target, q, *operands)[0], spec.reference(q.double(), *operands)[0], steps=2
    )


@pytest.mark.parametrize(("live", "size"), [(4700, 5000), (4200, 70), (30, 5000)])
@pytest.mark.parametrize(("tokens", "hole"), [(1, None), (5, None), (5, 4170)])
def test_splits_take_the_blocks_of_a_long_cache_in_turn(target, live, size, tokens, hole):
    (q, k, v), mask = heads(1, tokens, 4800, width=16), window(1, tokens, 4800, live, size)
    if hole:  # at the key that this query would weigh most
        mask[0, 0, 2, hole], k[:, :, hole] = False, 3 * q[:, ::5, 2]
    assert_right(target, q, k, v, mask, splits=3)
