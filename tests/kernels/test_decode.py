"""The two ops for a step of one token, against the ops that they join."""

import pytest
import torch

from fusewright.ops.attn.launch import run_rope_attention
from fusewright.ops.attn.spec import AttentionSpec, RopeAttentionSpec
from fusewright.ops.gemm.launch import run_norm_linear
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.rotary.spec import RopeCacheSpec
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec
from tests.support.environment import DEVICE
from tests.support.numerics import FP8_TYPES, assert_close_to_exact, assert_same_rounding, randn

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("norm", "gate", "depth"),
    [
        (Norm(0.5, 0.0, BF16, BF16, BF16), None, 576),
        (Norm(1e-6, 1.0, sum_rounding=BF16), ActAndMul(), 2880),
        (Norm(1e-6), None, 960),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_norm_then_linear(target, norm, gate, depth, weighted):
    x, residual, weight = (
        randn(1, 1, depth),
        norm.sum_rounding and randn(1, 1, depth),
        randn(depth) if weighted else None,
    )
    weights, biases = [randn(20, depth) / 30 for _ in range(2)], [randn(20), randn(20)]
    spec = NormLinearSpec(RowSpec(BF16, norm), LinearSpec(BF16, gate=gate))
    out, *total = run_norm_linear(spec, target, x, residual, weight, weights, biases)
    unrounded = Norm(norm.eps, norm.weight_offset).reference(
        (x if residual is None else x + residual).float(), weight
    )
    assert_close_to_exact(
        out, spec.linear.reference(unrounded.double(), None, weights, (), biases)[0], 3 if gate else 1
    )
    assert [torch.equal(item, x + residual) for item in total] == [True] * bool(norm.residual_dtype)


@pytest.mark.parametrize("splits", [1, 3, None])  # left to the launcher, 16 bits take `short_kernel`
@pytest.mark.parametrize(
    ("position", "first", "last"), [(0, 0, 0), (130, 20, 130), (-1, 0, 199), (50, 0, 120), (150, 0, 99)]
)
@pytest.mark.parametrize(("extras", "dtype"), [(False, BF16), (True, BF16), (True, FP8_TYPES[-1])])
def test_rope_then_attention(target, splits, position, first, last, extras, dtype):
    q, k, v = randn(2, 1, 10, 32).transpose(1, 2).split([6, 2, 2], 1)
    weights = (randn(32), randn(32)) if extras else (None, None)
    tables = [randn(1 + extras, 1, 1, 32 // (1 + extras)) / 2 for _ in range(2)]
    keys = torch.arange(200, device=DEVICE).view(1, 1, 1, -1)
    caches = randn(2, 2, 2, 200, 32)
    caches[:, :, :, position] = float("nan")  # what the slot held before must play no part
    caches = caches.to(dtype)
    scales = (
        [None] * 2 if dtype == BF16 else torch.tensor([0.3, 0.004, 2, 0.7], device=DEVICE).view(2, 2, 1, 1)
    )
    attention = AttentionSpec(0.2, softcap=2.0 if extras else None)
    spec = RopeAttentionSpec(RopeCacheSpec(Norm(1e-6, 0.0, BF16) if extras else None), attention)
    mask, sinks = (keys >= first) & (keys <= last), randn(6) if extras else None
    heads = (q, k, *weights, *tables, v, torch.tensor([position % 200], device=DEVICE))
    rotated, *written = spec.rope.reference(*heads, *scales, *caches)

    operands = (*heads[:-1], torch.tensor([position], device=DEVICE), mask, sinks, *scales, *caches)
    (out,) = run_rope_attention(spec, target, *operands, splits=splits)
    assert_close_to_exact(
        out, attention.reference(rotated.double(), *written, mask, sinks, *scales)[0], steps=2
    )
    assert_same_rounding(caches[0], written[0])
    assert_same_rounding(caches[1], written[1])


@pytest.mark.parametrize("length", [5, 128, 300])
@pytest.mark.parametrize("masked", [False, True])
def test_a_short_cache_s_dead_slots_play_no_part(target, length, masked):
    """The kernel reads them, since it does not wait for the mask. Each sequence has its own padding."""
    q, k, v = randn(2, 1, 10, 64).transpose(1, 2).split([8, 1, 1], 1)
    position, keys = torch.tensor([length * 2 // 3], device=DEVICE), torch.arange(length, device=DEVICE)
    mask = ((keys <= position) & (keys >= torch.tensor([[0], [2]], device=DEVICE)))[:, None, None]
    mask, caches = mask if masked else None, randn(2, 2, 1, length, 64)
    spec = RopeAttentionSpec(RopeCacheSpec(), AttentionSpec(0.2))
    heads = (q, k, None, None, randn(1, 1, 1, 64) / 2, randn(1, 1, 1, 64) / 2, v, position)
    rotated, *written = spec.rope.reference(*heads, None, None, *caches)
    if masked:
        caches.masked_fill_(~mask.mT, float("nan"))
    (out,) = run_rope_attention(spec, target, *heads, mask, None, None, None, *caches)
    assert_close_to_exact(out, spec.attention.reference(rotated.double(), *written, mask, None)[0], steps=2)
