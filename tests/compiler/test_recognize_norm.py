import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support.graphs import assert_one_fused, llama_norm, outcomes, rewrite, unit_rms
from tests.support.numerics import randn


def mean_square(x):
    return x.float().pow(2).mean(-1, keepdim=True)


PATTERNS = {
    "llama": llama_norm,
    "weight on the right": lambda x, w: unit_rms(x).type_as(x) * w,
    "weight before rounding": lambda x, w: (w * unit_rms(x)).to(x.dtype),
    "one plus weight": lambda x, w: (unit_rms(x) * (1.0 + w.float())).type_as(x),
    "no weight": lambda x, w: unit_rms(x).type_as(x),
    "fp32 result": lambda x, w: w * unit_rms(x),
    "functional": lambda x, w: F.rms_norm(x, x.shape[-1:], w, 3e-7),
    "functional with keywords": lambda x, w: F.rms_norm(input=x, normalized_shape=x.shape[-1:], weight=w),
    "aten": lambda x, w: torch.ops.aten._fused_rms_norm(x, x.shape[-1:], w, 1e-5)[0],
    "x times x": lambda x, w: w * (x * torch.rsqrt(1e-5 + (x * x).mean(-1, keepdim=True))),
    "division": lambda x, w: (x / torch.sqrt(mean_square(x) + 1e-5)).to(x.dtype) * w,
    "reciprocal": lambda x, w: (x * (1 / (mean_square(x) + 1e-5).sqrt())).to(x.dtype) * w,
    "power": lambda x, w: (x * (mean_square(x) + 1e-5) ** -0.5).to(x.dtype) * w,
    "sum": lambda x, w: (
        (x * (x.float().square().sum(-1) / x.shape[-1] + 1e-5).rsqrt()[..., None]).to(x.dtype) * w
    ),
    "weight first": lambda x, w: (w * x.float() * torch.rsqrt(mean_square(x) + 1e-5)).to(x.dtype),
    "broadcast weight": lambda x, w: unit_rms(x).to(x.dtype) * w[None, None, :],
    "no epsilon": lambda x, w: (x * torch.rsqrt(mean_square(x))).to(x.dtype) * w,
    "the op itself": lambda x, w: fw.ops.rms_norm(x, w, round_before_weight=True, weight_offset=1.0).out,
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_spellings(pattern):
    def fn(x, residual, weight):
        total = x + residual
        return PATTERNS[pattern](total, weight), total

    rewriter = rewrite(fn, randn(2, 3, 96), randn(2, 3, 96), randn(96))
    assert_one_fused(rewriter, "add+rms_norm")
    assert rewriter.count("aten.") == rewriter.count("prims.") == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_dtypes(dtype, weight_dtype):
    assert_one_fused(
        rewrite(llama_norm, randn(4, 512, dtype=dtype), randn(512, dtype=weight_dtype)), "rms_norm"
    )


def test_a_sum_kept_in_fp32_is_stored_once_in_the_stream_s_dtype():
    def fn(x, residual, weight):
        total = x.float() + residual.float()
        return unit_rms(total).to(x.dtype) * weight, total.to(x.dtype)

    rewriter = rewrite(fn, randn(4, 64), randn(4, 64), randn(64))
    assert_one_fused(rewriter, "add+rms_norm")
    assert rewriter.count("convert_element_type") == 0


@pytest.mark.parametrize("shape", [(64,), (1, 1, 64), (0, 64), (70, 1), (2, 3, 2, 2, 64), (300, 64)])
def test_shapes(shape):
    rewriter = rewrite(lambda x, r, w: llama_norm(x + r, w), randn(*shape), randn(*shape), randn(shape[-1]))
    assert "declined" not in [site.status for site in rewriter.sites]
    assert rewriter.count("fusewright.row") == (0 not in shape or len(rewriter.sites))


@pytest.mark.parametrize(
    "cut",
    [
        lambda t: t[:, :40],
        lambda t: t.T,
        lambda t: t[:, :32].view(2, 32, 2, 16).transpose(1, 2),
        lambda t: t[:1].expand(3, 64),
    ],
)
def test_strided_inputs_keep_their_output_strides(cut):
    assert_one_fused(rewrite(lambda t: unit_rms(cut(t)).to(t.dtype), randn(64, 64)), "rms_norm")


def test_a_shared_normalized_value_keeps_its_weights_outside():
    def fn(x, a, b):
        normalized = unit_rms(x).to(x.dtype)
        return normalized * a, normalized * b

    assert_one_fused(rewrite(fn, randn(3, 64), randn(64), randn(64)), "rms_norm")


LOOKALIKES = {
    "wrong dimension": (
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        "last dimension",
    ),
    "two dimensions": (lambda x, y: F.rms_norm(x, x.shape), "last dimension"),
    "cube": (lambda x, y: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), "mean of squares"),
    "l2 norm": (lambda x, y: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6), "not a mean"),
    "wrong count": (
        lambda x, y: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / 7 + 1e-6),
        "divide by the width",
    ),
    "another tensor": (lambda x, y: y * torch.rsqrt(mean_square(x) + 1e-6), "but the RMS is that of"),
    "no keepdim": (lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), "its own RMS"),
    "times the RMS": (lambda x, y: x * torch.sqrt(mean_square(x) + 1e-6), "inverse RMS"),
    "epsilon outside": (lambda x, y: x / (torch.sqrt(mean_square(x)) + 1e-6), "inverse RMS"),
    "tensor epsilon": (lambda x, y: x * torch.rsqrt(mean_square(x) + y[0, 0].abs()), "not a constant"),
    "centered": (lambda x, y: unit_rms(x - x.mean(-1, keepdim=True)), "LayerNorm"),
    "fp64": (lambda x, y: F.rms_norm(x.double(), (8,)), "float64"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_declined_with_the_reason(name):
    fn, explanation = LOOKALIKES[name]
    (site,) = rewrite(fn, randn(8, 8, dtype=torch.float32), randn(8, 8, dtype=torch.float32)).sites
    assert site.status == "declined"
    assert explanation in site.reason.message


@pytest.mark.parametrize("kept", ["variance", "inverse"])
def test_statistics_used_elsewhere_are_not_computed_twice(kept):
    def fn(x):
        variance = mean_square(x)
        inverse = torch.rsqrt(variance + 1e-6)
        return x * inverse, variance if kept == "variance" else inverse

    (site,) = rewrite(fn, randn(3, 64)).sites
    assert (site.status, site.reason.code) == ("declined", "intermediate_used")


def test_layer_norm_is_not_a_site():
    assert rewrite(lambda x: F.layer_norm(x, (64,)), randn(3, 64)).sites == []


@pytest.mark.parametrize(
    "add",
    [lambda x, r: x + r[0], lambda x, r: torch.add(x, r, alpha=2), lambda x, r: x + 1, lambda x, r: x - r],
)
def test_other_sums_stay_outside(add):
    rewriter = rewrite(lambda x, r, w: llama_norm(add(x, r), w), randn(3, 64), randn(3, 64), randn(64))
    assert outcomes(rewriter.sites) == [("fused", "rms_norm")]
