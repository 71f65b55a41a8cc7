"""The GEMM on packed weights, against values that are worked out apart from its definition."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.dtypes import relative_error
from fusewright.ops.packed import launch
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.row.spec import ActAndMul
from tests.support.environment import DEVICE
from tests.support.experts import GLOBAL_SCALE, WEIGHT_ONLY, projection
from tests.support.kernels import launched_kernels
from tests.support.numerics import randn

BF16 = torch.bfloat16


def problem(kind, tokens, sizes_n, size_k, dtype=BF16, scale_dtype=None, gate=None, ordered=False):
    """The spec, its operands and the result in fp64."""
    name, x = kind.split()[0], randn(tokens, size_k, dtype=dtype)
    order = torch.randperm(size_k, device=DEVICE).int()[None] if ordered else None
    lists, results = [[], [], [], [], []], []
    for size_n in sizes_n:
        weight, scale, zero, values = (
            own if own is None else own[0] for own in projection(kind, 1, size_n, size_k, dtype)
        )
        scale = scale[:, None] if scale.dim() == 1 else scale
        if scale_dtype:
            values = values * (scale.to(scale_dtype).double() / scale).repeat_interleave(
                size_k // scale.shape[1], 1
            )
            scale = scale.to(scale_dtype)
        bias, whole = randn(size_n, dtype=dtype), torch.full([size_n], GLOBAL_SCALE, device=DEVICE)
        for own, tensor in zip(
            lists, (weight.flatten(1), scale, zero, bias, whole if name == "nvfp4" else None), strict=True
        ):
            own += [] if tensor is None else [tensor]
        results.append(F.linear((x if order is None else x[:, order[0]]).double(), values, bias.double()))
    spec = PackedLinearSpec(dtype, {"uint8": "int8", "weights-fp8": "fp8"}.get(name, name), gate)
    return spec, (x, order, *lists), F.silu(results[0]) * results[1] if gate else torch.cat(results, 1)


def assert_right(target, spec, operands, exact):
    spec.validate(*operands)
    bound = max(torch.finfo(spec.dtype).eps, 1e-5) * (1.5 if spec.gate else 1)
    for (out,) in (launch.run_packed_linear(spec, target, *operands), spec.reference(*operands)):
        assert (out.dtype, out.shape) == (spec.dtype, exact.shape)
        assert all(relative_error(got, wanted) < bound for got, wanted in zip(out, exact, strict=True))


@pytest.mark.parametrize("kind", WEIGHT_ONLY)
@pytest.mark.parametrize("tokens", [1, 5])
def test_formats(kind, tokens, target):
    assert_right(target, *problem(kind, tokens, [128] if "block" in kind else [40, 24], 1152))


@pytest.mark.parametrize("kind", ["int4 group zero", "nvfp4", "int8 group"])
@pytest.mark.parametrize("tokens", [1, 8, 16, 20, 70])
def test_a_gate(kind, tokens, target):
    assert_right(target, *problem(kind, tokens, [72, 72], 320, gate=ActAndMul()))


@pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [(BF16, BF16), (BF16, torch.float16), (torch.float16,) * 2, (torch.float32, None)],
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_dtypes(dtype, scale_dtype, tokens, target):
    assert_right(target, *problem("int4 group zero", tokens, [48], 256, dtype, scale_dtype))


def test_scales_in_fp16_are_not_rounded_to_bf16(target):
    """With equal weights and inputs, rounding a scale would move every output the same way."""
    weight = torch.full((16, 128), 0xFF, dtype=torch.uint8, device=DEVICE)
    scale = torch.full((16, 2), 1 + 3 * 2**-10, dtype=torch.float16, device=DEVICE)
    x = torch.ones(2, 256, dtype=BF16, device=DEVICE)
    (out,) = launch.run_packed_linear(
        PackedLinearSpec(BF16, "int4"), target, x, None, [weight], [scale], [], [], []
    )
    assert out.unique().tolist() == [256 * 7.03125]  # 7 * 1.0029 in bf16; the rounded scale is 1


@pytest.mark.parametrize(("kind", "size_k"), [("int4 channel", 50), ("int4 group", 96), ("int8 channel", 33)])
@pytest.mark.parametrize("tokens", [0, 1, 4])
def test_odd_sizes_and_activation_order(kind, size_k, tokens, target):
    assert_right(target, *problem(kind, tokens, [7], size_k, ordered=True))


@pytest.mark.parametrize("kind", ["int4 group zero", "nvfp4", "weights-fp8 channel"])
@pytest.mark.parametrize("gate", [None, ActAndMul()])
def test_many_tokens_take_the_vendor_s_gemm(kind, gate, target):
    with launched_kernels() as names:
        assert_right(target, *problem(kind, 260 if DEVICE.type == "cpu" else 8200, [72, 72], 320, gate=gate))
    assert "dequantize_kernel" in names


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4 group", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 4, 13, 32, 128, 600])
def test_real_sizes(kind, tokens, target):
    scale_dtype = BF16 if kind == "int4 group" else None
    assert_right(target, *problem(kind, tokens, [2880], 17408, scale_dtype=scale_dtype))
