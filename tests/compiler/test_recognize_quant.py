import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops import Quant
from tests.support.graphs import (
    FP8,
    LIMIT,
    assert_one_fused,
    llama_norm,
    outcomes,
    per_group,
    per_token,
    rewrite,
    static,
)
from tests.support.numerics import FP8_TYPES, ones, randn


def transformers_per_row(x):
    from transformers.integrations.compressed_tensors import quantize_fp8_per_row

    return quantize_fp8_per_row(x.reshape(-1, x.shape[-1]))


def torchao_quantizer(block, **bounds):
    def quantize(x):
        from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

        scale = _choose_scale_float8(x, block_size=block(x), float8_dtype=FP8, **bounds)
        return _quantize_affine_float8(x, scale, FP8), scale

    return quantize


def compressed_tensors_quantizer(**options):
    library = pytest.importorskip("compressed_tensors.quantization")
    args = library.QuantizationArgs(num_bits=8, type="float", symmetric=True, **options)

    def quantize(x, scale=None, zero_point=None):
        if scale is None:
            scale, zero_point = library.utils.compute_dynamic_scales_and_zp(value=x, args=args, module=None)
        return library.lifecycle.forward.quantize(x, scale, zero_point, args, dtype=FP8), scale

    return quantize


def max_with_indices(x):
    scale = x.abs().max(dim=-1, keepdim=True).values.float().clamp(min=1e-4) * (1 / LIMIT)
    return (x * scale.reciprocal()).to(FP8), scale


def for_deep_gemm(x):
    groups = x.reshape(-1, x.shape[-1] // 128, 128).float()
    scales = (groups.abs().amax(-1, keepdim=True) / LIMIT).log2().ceil().exp2().clamp_min(2.0**-33)
    codes, rows = (groups / scales).clamp(-LIMIT, LIMIT).to(FP8), len(groups)
    padded = torch.nn.functional.pad(scales.squeeze(-1).t(), (0, -rows % 4))
    return codes.reshape(x.shape), padded[:, :rows].t()


QUANTIZERS = {
    "aligned powers of two": for_deep_gemm,
    "per token": per_token,
    "limit of 224": lambda x: per_token(x, 224.0, FP8_TYPES[-1]),
    "group of 64": lambda x: per_group(x, 64),
    "column-major scales": lambda x: per_group(x, column_major=True),
    "max and reciprocal": max_with_indices,
    "transformers": transformers_per_row,
    "torchao per row": torchao_quantizer(lambda x: [1, 1, x.shape[-1]]),
    "torchao with bounds": torchao_quantizer(
        lambda x: [1, 1, x.shape[-1]], hp_value_lb=1e-6, hp_value_ub=3.0
    ),
    "torchao per block": torchao_quantizer(lambda x: [1, 1, 128]),
    "the op itself": lambda x: fw.ops.quantize(x, Quant("group", dtype=FP8, column_major_scales=True))[3:],
}


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("shape", [(2, 3, 256), (1, 1, 256)])
def test_after_a_norm(name, shape):
    if name.startswith("torchao"):
        pytest.importorskip("torchao")
    rewriter = rewrite(lambda x, w: QUANTIZERS[name](llama_norm(x, w)), randn(*shape), randn(256))
    assert_one_fused(rewriter, "rms_norm+quant")
    assert rewriter.count("convert_element_type") == rewriter.count("clone") == 0


@pytest.fixture
def in_plain_torch(monkeypatch):
    """On a GPU, newer releases quantize in a kernel of their own, which no pass can see into."""
    helpers = pytest.importorskip("compressed_tensors.quantization.lifecycle.forward_helpers")
    monkeypatch.setattr(helpers, "triton_req", lambda *_: False, raising=False)


@pytest.mark.parametrize("options", [{"strategy": "token"}, {"strategy": "group", "group_size": 128}])
def test_compressed_tensors_dynamic(options, in_plain_torch):
    quantize = compressed_tensors_quantizer(dynamic=True, **options)
    rewriter = rewrite(lambda x, w: quantize(llama_norm(x, w)), randn(2, 3, 256), randn(256))
    assert_one_fused(rewriter, "rms_norm+quant")


def test_compressed_tensors_static_with_its_zero_point(in_plain_torch):
    quantize = compressed_tensors_quantizer(strategy="tensor")
    operands = randn(2, 3, 256), randn(256), ones(1) * 0.01, ones(1).to(FP8)
    assert_one_fused(
        rewrite(lambda x, w, s, z: quantize(llama_norm(x, w), s, z)[0], *operands), "rms_norm+quant"
    )


@pytest.mark.parametrize("scale_shape", [(), (1,), (1, 1)])
def test_static(scale_shape):
    scale = ones(1, dtype=torch.float32).reshape(scale_shape) * 0.004
    rewriter = rewrite(lambda x, w, s: static(llama_norm(x, w), s), randn(3, 256), randn(256), scale)
    assert_one_fused(rewriter, "rms_norm+quant")


def gpt_oss(x):
    gate, up = x[..., ::2].clamp(min=None, max=7.0), x[..., 1::2].clamp(min=-7.0, max=7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def written_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


GATES = {
    "merged": (lambda x: F.silu(x[..., :256]) * x[..., 256:], "swiglu"),
    "up first": (lambda x: x.chunk(2, -1)[1] * F.silu(x.chunk(2, -1)[0]), "swiglu"),
    "in fp32": (lambda x: (F.silu(x[..., :256].float()) * x[..., 256:].float()).to(x.dtype), "swiglu"),
    "gpt-oss": (gpt_oss, "swiglu"),
    "gelu": (lambda x: F.gelu(x[..., :256]) * x[..., 256:], "geglu"),
    "tanh gelu": (lambda x: F.gelu(x[..., :256], approximate="tanh") * x[..., 256:], "geglu"),
    "written-out gelu": (lambda x: written_out_gelu(x[..., :256]) * x[..., 256:], "geglu"),
    "the op itself": (
        lambda x: fw.ops.swiglu(x, interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0).out,
        "swiglu",
    ),
}


@pytest.mark.parametrize("name", GATES)
def test_after_a_gate(name):
    gate, part = GATES[name]
    rewriter = rewrite(lambda x: per_group(gate(x)), randn(3, 512) * 3)
    assert_one_fused(rewriter, f"{part}+quant")
    assert rewriter.count("clamp") == 0


def test_alone_and_equal_ones_become_one():
    assert_one_fused(
        rewrite(lambda x: [per_token(x), per_token(x), per_token(x.view(3, 1, 256))], randn(3, 256)), "quant"
    )


def test_unequal_quantizers_get_a_site_each():
    def fn(x, w):
        y = llama_norm(x, w)
        return per_token(y), per_group(y), per_token(y)

    assert outcomes(rewrite(fn, randn(3, 256), randn(256)).sites) == [
        ("fused", "rms_norm+quant"),
        ("fused", "quant"),
    ]


def test_a_token_that_spans_several_normalized_heads_is_quantized_on_its_own():
    rewriter = rewrite(lambda x, w: per_token(llama_norm(x, w).flatten(1)), randn(3, 4, 64), randn(64))
    assert outcomes(rewriter.sites) == [("fused", "rms_norm"), ("fused", "quant")]


def test_a_dynamic_per_tensor_scale_is_declined():
    def fn(x, w):
        y = llama_norm(x, w)
        return static(y, y.abs().amax().float() / LIMIT)

    norm, quant = rewrite(fn, randn(3, 256), randn(256)).sites
    assert (norm.status, norm.parts, norm.dropped_parts[0].part) == ("fused", ("rms_norm",), "quant")
    assert (quant.status, quant.reason.code) == ("declined", "not_row_local")


def row_scale(x):
    return x.float().abs().amax(-1, keepdim=True) / LIMIT


LOOKALIKES = {
    "bare cast": (lambda x, y: x.to(FP8), "does not divide"),
    "another tensor's scale": (lambda x, y: static(x, row_scale(y)), "not the scale of"),
    "given row scales": (lambda x, y: static(x, y[:, :1].abs()), "neither one number"),
    "signed maximum": (lambda x, y: static(x, x.amax(-1, keepdim=True) / LIMIT), "not of magnitudes"),
    "transposed scale": (lambda x, y: static(x, row_scale(x).view(1, -1)), "its own scale"),
    "uneven clamp": (lambda x, y: (x / row_scale(x)).clamp(0, LIMIT).to(FP8), "not symmetric"),
    "tighter clamp": (lambda x, y: (x / row_scale(x)).clamp(-100, 100).to(FP8), "made for"),
    "e5m2": (lambda x, y: (x / row_scale(x)).to(torch.float8_e5m2), "float8_e5m2"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_declined_with_the_reason(name):
    fn, explanation = LOOKALIKES[name]
    (site,) = rewrite(fn, randn(16, 16), randn(16, 16)).sites
    assert site.status == "declined"
    assert explanation in site.reason.message
