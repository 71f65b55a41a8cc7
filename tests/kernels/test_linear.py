from dataclasses import replace

import pytest
import torch

from fusewright.dtypes import relative_error
from fusewright.ops import OPS
from fusewright.ops.gemm.launch import run_linear
from fusewright.ops.gemm.library import has_matmul, joined, library_linear
from fusewright.ops.gemm.spec import LinearSpec
from fusewright.ops.row.spec import ActAndMul
from fusewright.target import detect_target, named_target
from tests.support.environment import DEVICE
from tests.support.numerics import FP8_TYPES, assert_close_to_exact, randn

BF16 = torch.bfloat16


def uneven(*shape, dtype=torch.float32):
    """Errors are judged by a row's RMS, which means little if its channels differ a hundredfold."""
    return (randn(*shape, dtype=torch.float32).sin().exp() / 20).to(dtype)


def problem(kind, tokens, widths, size_k, *, bias=False, gate=None, together=False):
    fp8, kind = FP8_TYPES[-kind.startswith("last ")], kind.removeprefix("last ")  # the last is fnuz
    dtype = {"bf16": BF16, "fp16": torch.float16, "fp32": torch.float32}.get(kind, fp8)
    x, stacked = randn(tokens, size_k, dtype=dtype), randn(sum(widths), size_k, dtype=dtype)
    weights = [piece if together else piece.clone() for piece in stacked.split(widths)]
    x_scale, scales = None, []
    if kind == "block":
        x_scale, scales = (
            uneven(size_k // 128, tokens).T,
            [uneven(-(-width // 128), size_k // 128) for width in widths],
        )
    elif kind == "tensor":
        x_scale, scales = uneven(1), [uneven(1) for _ in widths]
    elif dtype.itemsize == 1:
        x_scale, scales = uneven(tokens, 1), [uneven(width, 1, dtype=BF16) for width in widths]
    spec = LinearSpec(BF16 if scales else dtype, kind == "block", gate=gate)
    return spec, (x, x_scale, weights, scales, [randn(width) for width in widths if bias])


def assert_right(run, target, spec, operands):
    spec.validate(*operands)
    (actual,) = run(spec, target, *operands)
    assert actual.dtype == spec.dtype
    assert_close_to_exact(
        actual, spec.reference(operands[0].double(), *operands[1:])[0], steps=3 if spec.gate else 1
    )


@pytest.mark.parametrize("kind", ["bf16", "channel"])
@pytest.mark.parametrize(
    ("width", "size_k", "tokens"),
    [(576, 960, 1), (200, 2880, 17), (960, 576, 65), (2880, 576, 0), (7, 33, 3)],
)
def test_odd_sizes(target, kind, width, size_k, tokens):
    assert_right(run_linear, target, *problem(kind, tokens, [width], size_k))


@pytest.mark.parametrize("kind", ["bf16", "fp16", "fp32", "channel", "last channel", "tensor", "block"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [1, 5])
def test_siblings(target, kind, bias, tokens):
    assert_right(run_linear, target, *problem(kind, tokens, [136, 24, 40], 384, bias=bias))


@pytest.mark.parametrize("kind", ["bf16", "channel", "block", "last tensor", "last block"])
@pytest.mark.parametrize("gate", [ActAndMul(rounding=BF16), ActAndMul("gelu_tanh")])
@pytest.mark.parametrize("tokens", [1, 3])
def test_gates(target, kind, gate, tokens):
    assert_right(run_linear, target, *problem(kind, tokens, [136, 136], 256, bias=True, gate=gate))


@pytest.mark.parametrize("tokens", [8, 9, 32])
def test_block_scales_with_and_without_columns_to_spare(target, tokens):
    assert_right(run_linear, target, *problem("block", tokens, [136], 640))


def test_strided_operands(target):
    spec, (_, _, _, _, biases) = problem("bf16", 3, [32, 32], 64)
    weights = [randn(64, 32).T, randn(32, 80)[:, 8:72]]
    for x in (randn(3, 2, 100)[:, 1, :64], randn(64, 3).T):
        assert_right(run_linear, target, spec, (x, None, weights, [], biases))
        assert_right(run_linear, target, spec, (x, None, weights[1:], [], biases))


@pytest.mark.parametrize("kind", ["bf16", "channel", "tensor", "block"])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("tokens", "options"), [(68, {}), (65, {"bias": True}), (132, {"bias": True, "gate": ActAndMul()})]
)
def test_many_tokens(kind, together, tokens, options):
    spec, operands = problem(kind, tokens, [128, 128], 512, together=together, **options)
    assert (joined(operands[2]) is not None) == together
    assert_right(OPS["linear"].launch, detect_target(DEVICE), spec, operands)


def test_weights_in_one_block_but_out_of_order_are_not_joined():
    first, second, third = randn(6, 8).split(2)
    assert joined([second, first]) is None
    assert joined([first, third]) is None
    assert torch.equal(joined([second, third]), torch.cat([second, third]))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "channel", "block"])
@pytest.mark.parametrize("tokens", [1, 32, 64])
@pytest.mark.parametrize(
    ("widths", "size_k"), [([5120, 1024, 1024], 5120), ([5120], 17408), ([17408, 17400], 1024)]
)
def test_real_sizes(target, kind, tokens, widths, size_k):
    assert_right(run_linear, target, *problem(kind, tokens, widths, size_k))


def as_cublas(a, b, a_scale, b_scale, fast, out):
    assert a_scale.stride() == (1, len(a)) and len(a) % 4 == 0
    out.copy_(LinearSpec(out.dtype, blocks=True).reference(a, a_scale, [b.T], [b_scale.T], [])[0])


@pytest.mark.parametrize("tokens", [1, 36, 37, 39])
def test_the_library_takes_block_scales_for_any_number_of_tokens(tokens, monkeypatch):
    if (target := detect_target(DEVICE)).arch != "sm_90":
        monkeypatch.setattr("fusewright.ops.gemm.library.scaled_mm", as_cublas)
        target = named_target("h100")
    spec, (x, *others) = problem("block", tokens, [256, 128], 512)
    assert has_matmul(spec, target, x, others[1])
    assert_right(library_linear, target, spec, (x[None], *others))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 24, 40, 69])
def test_the_library_takes_a_deep_fp8_layer_with_a_bias(tokens):
    spec, operands = problem("channel", tokens, [5120], 17408, bias=True)
    fast = replace(spec, fast_accum=True)
    (biased,) = library_linear(fast, detect_target(DEVICE), *operands)
    (plain,) = library_linear(fast, detect_target(DEVICE), *operands[:4], [])
    assert torch.equal(biased, plain + operands[4][0])


@pytest.mark.parametrize("size_k", [512, pytest.param(17408, marks=pytest.mark.gpu)])
def test_fast_sums_are_as_close_as_the_librarys(size_k):
    spec, operands = problem("channel", 40, [5120 if size_k > 512 else 128], size_k)
    spec, target = replace(spec, fast_accum=True), detect_target(DEVICE)
    (exact,) = spec.reference(operands[0].double(), *operands[1:])
    ours, theirs = (
        relative_error(run(spec, target, *operands)[0], exact) for run in (run_linear, library_linear)
    )
    assert ours <= 1.5 * theirs


def test_offsets_past_int32(target, huge_storage):
    rows = randn(3, 64)
    far_apart = (
        torch.tensor([], dtype=BF16, device=DEVICE).set_(huge_storage, 0, rows.shape, (2**30, 1)).copy_(rows)
    )
    assert_right(run_linear, target, LinearSpec(BF16), (far_apart, None, [far_apart], [], []))
