from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fusewright.ops.conv.launch import run_conv
from fusewright.ops.conv.spec import ConvSpec
from fusewright.ops.gated_norm.launch import run_gated_norm
from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.scan.launch import run_scan
from fusewright.ops.scan.spec import ScanOperands, ScanSpec
from tests.support.environment import DEVICE
from tests.support.numerics import assert_close_to_exact, randn, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DELTA = ScanSpec(0.2, l2_norm=True, softplus=True, log_rate=True, beta_logits=True)
MAMBA = ScanSpec(softplus=True, step_min=0.05, step_max=1.5, transposed=True)
RULES = pytest.mark.parametrize("spec", [DELTA, MAMBA], ids=["delta", "mamba"])


def widened(operands):
    return [x.double() if x is not None and x.is_floating_point() else x for x in operands]


def scan_operands(spec, tokens, dtype=BF16, key_dim=24, value_dim=40, real=None):
    """Slices of one projection, as a model has them."""
    widths = (key_dim, key_dim, 2 * value_dim, 2, 2)
    q, k, v, dt, beta = randn(2, tokens, sum(widths), dtype=dtype).split(widths, -1)
    rate, state = randn(2, dtype=FP32) - 3, randn(2, 2, key_dim, value_dim, dtype=FP32)
    heads = (q[:, :, None], k[:, :, None], v.unflatten(2, (2, -1)), dt)
    real = None if real is None else torch.tensor([real], device=DEVICE)
    if spec.log_rate:
        return ScanOperands(*heads, beta, rate, randn(2), None, None, None, real, state)
    return ScanOperands(
        *heads, None, -rate.exp(), randn(2), randn(2), None, None, real, state.mT.contiguous()
    )


def token_by_token(spec, given):
    given = ScanOperands(*widened(given))
    q, k = (F.normalize(x, dim=-1) if spec.l2_norm else x for x in given[:2])
    steps = F.softplus(given.dt + given.dt_bias)
    state, outs = given.state.mT if spec.transposed else given.state, []
    for t in range(steps.shape[1]):
        key, value = k[:, t, :, None], given.v[:, t, :, None]
        if given.beta is None:
            step = steps[:, t, :, None, None].clamp(spec.step_min, spec.step_max)
            state = state * (step * given.rate[:, None, None]).exp() + key.mT * step * value
        else:
            state = state * (-steps[:, t] * given.rate.exp()).exp()[..., None, None]
            state = state + key.mT * given.beta[:, t, :, None, None].sigmoid() * (value - key @ state)
        outs.append(spec.scale * q[:, t, :, None] @ state)
        outs[-1] += 0 if given.skip is None else given.skip[:, None, None] * value
    return torch.cat(outs, 2).transpose(1, 2), state.mT if spec.transposed else state


def assert_scan_is_right(target, spec, given):
    spec.validate(*given)
    exact, exact_state = spec.reference(*widened(given))
    (out,) = run_scan(spec, target, *given)
    assert_close_to_exact(out, exact, steps=2)
    assert relative_error(given.state, exact_state) < 3e-5


@RULES
def test_the_chunked_definition_is_the_recurrence(spec):
    given = scan_operands(spec, 150)
    for got, wanted in zip(spec.reference(*widened(given)), token_by_token(spec, given), strict=True):
        assert relative_error(got, wanted) < 1e-6


@RULES
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, BF16), (1, FP32), (3, BF16), (130, BF16), (70, FP16), (70, FP32)]
)
def test_scan(target, spec, tokens, dtype):
    assert_scan_is_right(target, spec, scan_operands(spec, tokens, dtype))


@RULES
@pytest.mark.parametrize(("tokens", "real"), [(1, 0), (8, 5), (128, 60)])
def test_padding_leaves_the_state_alone(target, spec, tokens, real):
    given = scan_operands(spec, tokens, real=real)
    unpadded = [x if x is None else x[:, :real] for x in given[:5]]
    expected = token_by_token(spec, [*unpadded, *given[5:]])[1] if real else given.state.clone()
    run_scan(spec, target, *given)
    assert relative_error(given.state, expected) < 3e-5


def test_one_key_repeated_at_full_strength_stays_exact(target):
    given = scan_operands(DELTA, 64)
    given.k[:], given.beta[:], given.rate[:] = given.k[:, :1].clone(), 9.0, -20.0
    assert_scan_is_right(target, DELTA, given)


def test_a_fast_decay_does_not_blur_the_slow_ones_after_it(target):
    given = scan_operands(DELTA, 64, FP32)
    given.rate[:], given.dt[:], given.dt[:, :8] = 2.5, -7.0, 60.0
    assert_scan_is_right(target, DELTA, given)


@pytest.mark.parametrize("norm", [GatedNormSpec(1e-6, 40), GatedNormSpec(1e-3, 40, True, False)])
def test_a_step_with_its_norm(target, norm):
    given = scan_operands(DELTA, 1)._replace(gate=randn(2, 1, 96)[..., :80], norm_weight=randn(40))
    assert_scan_is_right(target, replace(DELTA, norm=norm), given)


@pytest.mark.parametrize(
    ("tokens", "taps", "length"), [(1, 4, 4), (2, 4, 4), (70, 4, 3), (1, 3, 5), (33, 2, 2)]
)
@pytest.mark.parametrize("silu", [False, True])
def test_conv_continues_from_its_state(target, tokens, taps, length, silu):
    x, weight, bias, state = (
        randn(2, tokens, 256)[..., :200],
        randn(200, taps),
        randn(200),
        randn(2, 200, length),
    )
    seen = torch.cat([state, x.mT], 2)
    exact = F.conv1d(seen.double(), weight.double()[:, None], bias.double(), groups=200)[..., -tokens:].mT
    exact, spec = F.silu(exact) if silu else exact, ConvSpec(silu)
    defined, defined_state = spec.reference(x, weight, bias, state)
    for out in (defined, *run_conv(spec, target, x, weight, bias, state)):
        assert_close_to_exact(out, exact)
    assert torch.equal(state, seen[..., -length:])
    assert torch.equal(defined_state, state)


@pytest.mark.parametrize(
    ("spec", "width"),
    [
        (GatedNormSpec(1e-6, 24), 24),
        (GatedNormSpec(0.1, 48, True), 96),
        (GatedNormSpec(1e-6, 96, True, False), 96),
    ],
)
def test_gated_norm(target, spec, width):
    x, gate, weight = randn(5, 96).view(-1, width), randn(5, 128)[:, :96], randn(width)
    factor = (F.silu if spec.silu else torch.sigmoid)(gate.double().reshape(x.shape))
    before, after = (factor, 1) if spec.gate_first else (1, factor)
    exact = F.rms_norm((x.double() * before).view(-1, spec.group), [spec.group], eps=spec.eps)
    for (out,) in (spec.reference(x, gate, weight), run_gated_norm(spec, target, x, gate, weight)):
        assert_close_to_exact(out, exact.view(x.shape) * weight * after)


@RULES
@pytest.mark.parametrize(("tokens", "kept"), [(2, 4), (5, 2)])
def test_a_history_gets_the_state_after_each_token(target, spec, tokens, kept):
    given = scan_operands(spec, tokens, real=kept)
    history = randn(5, *given.state.shape, dtype=FP32)
    history[kept - 1], before = given.state, history.clone()
    spec.validate(*given[:-1], history)
    defined = spec.reference(*given[:-1], history)
    (out,) = run_scan(spec, target, *given[:-1], history)
    for results in (defined, (out, history)):
        assert_close_to_exact(results[0], token_by_token(spec, given)[0], steps=2)
        for count in range(1, tokens + 1):
            start = [x if x is None else x[:, :count] for x in given[:5]]
            assert relative_error(results[1][count - 1], token_by_token(spec, [*start, *given[5:]])[1]) < 3e-5
        assert torch.equal(results[1][tokens:], history[tokens:])
    assert torch.equal(history[4], before[4]) == (tokens < 5)
