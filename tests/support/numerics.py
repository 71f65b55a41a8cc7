import torch

from fusewright.dtypes import dtype_name
from fusewright.target import detect_target
from tests.support.environment import DEVICE

FP8_TYPES = [getattr(torch, name) for name in detect_target(DEVICE).fp8_casts]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(*shape, device=DEVICE, dtype=dtype)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_rounding(actual, expected):
    """Equal but for the few values that fp32 noise moves across a rounding boundary, by one step."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual, expected, rtol=2e-5, atol=1e-6)
        return
    info = torch.finfo(actual.dtype)
    is_fp8 = dtype_name(actual.dtype).startswith("float8")
    step, smallest = (0.125, 2**-9) if is_fp8 else (2 * info.eps, 1e-6)
    torch.testing.assert_close(actual.float(), expected.float(), rtol=step, atol=smallest)
    differing = (actual.float() != expected.float()).sum().item()
    assert differing <= max(2, 0.01 * actual.numel())


def assert_outputs_match(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got is None) == (wanted is None)
        if got is not None:
            assert_same_rounding(got, wanted)


def assert_close_to_exact(actual, exact, steps=1):
    """Within `steps` roundings of each value or of its row's RMS, whichever is larger."""
    assert actual.shape == exact.shape
    step = max(torch.finfo(actual.dtype).eps, 1e-5)
    size = exact.abs().maximum(exact.square().mean(-1, keepdim=True).sqrt())
    excess = (actual.double() - exact).abs() / (step * size + 1e-30)
    assert (excess <= steps).all(), f"off by up to {excess.max():.2f} steps"
