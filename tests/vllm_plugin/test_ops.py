"""The opaque ops in a GPU's graphs. Those of ROCm are vLLM's own, over the AITER stand-in.

The `_C` ops exist only in a GPU build, so here vLLM's wrappers call the stand-ins of support/extension.py.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.graphs import per_group, per_token, static
from tests.vllm_plugin.support import extension
from tests.vllm_plugin.support.blocks import WIDTH, Block, norm_then_fp8, quantizer, run_both_ways
from tests.vllm_plugin.support.engine import AITER, TRITON, assert_all_taken, engine

# isort: split
from vllm import _aiter_ops
from vllm.kernels import aiter_ops
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8
from vllm.model_executor.layers.quantization.utils import fp8_utils

pytestmark = pytest.mark.skipif(extension.is_built(), reason="a CPU build takes these names for placeholders")


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Elsewhere vLLM quantizes groups with a Triton kernel."""
    platform = SimpleNamespace(is_cuda_alike=lambda: True, fp8_dtype=lambda: torch.float8_e4m3fn)
    monkeypatch.setattr(fp8_utils, "current_platform", platform)


@pytest.fixture
def rocm(aiter, monkeypatch):
    """vLLM's AITER ops, with the quantizers that they call and our provider does not."""

    def dynamic(out, x, scales, **_):
        for target, result in zip((out, scales), per_token(x), strict=True):
            target.copy_(result)

    quant = SimpleNamespace(
        static_per_tensor_quant=lambda out, x, scale: out.copy_(static(x, scale)),
        dynamic_per_tensor_quant=None,
        dynamic_per_token_scaled_quant=dynamic,
    )
    monkeypatch.setitem(sys.modules, "aiter.ops.quant", quant)
    sys.modules["aiter"].QuantType = SimpleNamespace(per_1x128=128)
    sys.modules["aiter"].get_hip_quant = lambda size: lambda x, **_: per_group(x, size)
    with mock.patch.object(_aiter_ops, "is_aiter_found_and_supported", lambda: True):
        _aiter_ops.rocm_aiter_ops.register_ops_once()
    if not hasattr(torch.ops.vllm, "rocm_aiter_rmsnorm2d_fwd_with_add"):  # its name in earlier releases
        _aiter_ops.direct_register_custom_op(
            "rocm_aiter_rmsnorm2d_fwd_with_add",
            aiter_ops._rocm_aiter_rmsnorm2d_fwd_with_add_impl,
            fake_impl=aiter_ops._rocm_aiter_rmsnorm2d_fwd_with_add_fake,
        )
    return aiter


@pytest.mark.parametrize("second_version", [False, True])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("static", {}),
        ("token", {}),
        ("group", {}),
        ("group", {"column_major_scales": True}),
        ("group", {"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": True}),
    ],
)
def test_mutating_quantizers(scheme, options, second_version, as_on_cuda):
    with engine(TRITON) as vllm:
        vllm.config.compilation_config.inductor_compile_config["enable_auto_functionalized_v2"] = (
            second_version
        )
        run_both_ways(vllm, norm_then_fp8(scheme, "forward_cuda", **options))
        assert_all_taken(vllm, "add+rms_norm+quant", "triton")


def gate_then_fp8():
    gate = SiluAndMul(compile_native=False)
    gate.op = torch.ops._C.silu_and_mul

    def forward(self, x, residual):
        return self.quant.forward_cuda(self.gate.forward_cuda(x))

    return Block(forward, gate=gate, **quantizer("token"))


def test_mutating_silu_and_mul():
    with engine(TRITON) as vllm:
        run_both_ways(vllm, gate_then_fp8())
        assert_all_taken(vllm, "swiglu+quant", "triton")


def test_mutating_ops_that_nobody_takes_are_put_back():
    with engine({"providers": []}) as vllm:
        run_both_ways(vllm, gate_then_fp8())
        assert vllm.outcomes() == [("delegated", "swiglu+quant", None, "unchecked")]
        assert [vllm.witness.count(op) for op in ("_C.silu_and_mul", "_C.dynamic_per", "aten.amax")] == [
            1,
            1,
            0,
        ]


def test_a_quantizer_that_has_no_region_stays_and_says_why():
    with engine(TRITON) as vllm:
        block = norm_then_fp8("token", "forward_cuda")
        block.quant = QuantFP8(False, GroupShape.PER_TENSOR, compile_native=False)
        run_both_ways(vllm, block)
        norm, quant = vllm.report.sites
        assert (norm.status, quant.status, quant.parts) == ("fused", "declined", ("quant",))
        assert "one dynamic scale from all rows" in quant.reason.message
        assert vllm.witness.count("_C.") == 1


@torch.library.custom_op("vllm::gemm_that_quantizes", mutates_args=())
def gemm_that_quantizes(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    codes, scales = per_token(x)
    return (codes.float() @ weight.float().T * scales).to(x.dtype)


gemm_that_quantizes.register_fake(lambda x, weight: x.new_empty(x.shape[0], len(weight)))


def test_a_quantizer_inside_an_opaque_op_is_reported():
    def forward(self, x, residual):
        return gemm_that_quantizes(x, self.weight)

    with engine(TRITON) as vllm:
        run_both_ways(vllm, Block(forward, weight=torch.ones(8, WIDTH).to(torch.float8_e4m3fn)))
        (site,) = vllm.report.sites
        assert (site.status, site.parts) == ("declined", ("quant",))
        assert "vllm.gemm_that_quantizes quantizes inside itself" in site.reason.message


def rocm_block(norm, scheme):
    def forward(self, x, residual):
        torch._check(x.shape[0] == residual.shape[0])  # as in a model, where both come from the same tokens
        normed, residual = norm(x, residual, self.norm.weight, 1e-6)
        return *self.quant.forward_hip(normed, self.scale), residual

    block = Block(forward, norm=RMSNorm(WIDTH), **quantizer(scheme))
    block.quant.use_aiter = True
    return block


@pytest.mark.parametrize(
    ("norm", "scheme", "entry"),
    [
        ("vllm_aiter.fused_add_rms_norm", "static", "fused_rms_fp8_per_tensor_static_quant"),
        ("vllm_aiter.fused_add_rms_norm", "token", "rmsnorm2d_fwd_with_add_dynamicquant"),
        ("vllm.rocm_aiter_rmsnorm2d_fwd_with_add", "group", "fused_rms_fp8_group_quant"),
    ],
)
def test_rocm_ops(norm, scheme, entry, rocm):
    namespace, name = norm.split(".")
    with engine(AITER) as vllm:
        run_both_ways(vllm, rocm_block(getattr(getattr(torch.ops, namespace), name), scheme))
        assert_all_taken(vllm, "add+rms_norm+quant", "aiter")
        assert not vllm.witness.count("vllm")
    assert rocm.calls[entry]


def test_an_op_that_does_not_compute_its_spelling_is_left_alone(rocm):
    right = sys.modules["aiter"].rms_norm
    sys.modules["aiter"].rms_norm = lambda x, weight, eps: right(x, weight, 10 * eps)

    def forward(self, x, residual):
        return torch.ops.vllm_aiter.rms_norm(x, self.norm.weight, 1e-6)

    with engine(TRITON) as vllm:
        run_both_ways(vllm, Block(forward, norm=RMSNorm(WIDTH)))
        assert vllm.outcomes() == [("declined", "rms_norm", None, "failed")]
        assert vllm.witness.count("vllm_aiter.rms_norm") == 1
