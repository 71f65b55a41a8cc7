"""vLLM's layers, through its backend and its pass manager."""

import pytest
import torch

from fusewright.errors import FusionError, cause_of
from tests.vllm_plugin.support.blocks import (
    WIDTH,
    Block,
    experts,
    norm_then_fp8,
    norm_with_three_readers,
    quantizer,
    run_both_ways,
)
from tests.vllm_plugin.support.engine import AITER, TRITON, assert_all_taken, engine

# isort: split
from vllm.compilation.passes.fusion.add_rms_fusion import AddRMSNormFusionPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config


@pytest.mark.parametrize("scheme", ["static", "token", "group"])
def test_norm_and_fp8(scheme):
    with engine(TRITON) as vllm:
        run_both_ways(vllm, norm_then_fp8(scheme))
        assert_all_taken(vllm, "add+rms_norm+quant", "triton")


def test_norm_and_fp8_through_aiter(aiter):
    with engine(AITER) as vllm:
        block = norm_then_fp8("static")
        run_both_ways(vllm, block)
        assert_all_taken(vllm, "add+rms_norm+quant", "aiter")
    assert set(aiter.calls) == {"fused_rms_fp8_per_tensor_static_quant"}


def test_norm_takes_the_quantizer_of_an_fp8_layer():
    def forward(self, x, residual):
        normed, residual = self.norm(x, residual)
        return self.projection(normed)[0], residual

    with engine(TRITON) as vllm:
        fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static")
        projection = ReplicatedLinear(WIDTH, 64, bias=False, quant_config=fp8)
        run_both_ways(vllm, Block(forward, norm=RMSNorm(WIDTH), projection=projection))
        assert_all_taken(vllm, "add+rms_norm+quant", "triton")


def assert_padded_with_three_readers(switch, provider):
    with engine(switch) as vllm:
        padded, *_ = run_both_ways(vllm, norm_with_three_readers(), 2880)
        assert padded.shape[1] == 3072 and not padded[:, 2880:].any()
        assert_all_taken(vllm, "add+rms_norm+pad", provider)


def test_norm_and_pad_with_three_readers():
    assert_padded_with_three_readers(TRITON, "triton")


def test_norm_and_pad_with_three_readers_through_aiter(aiter):
    assert_padded_with_three_readers(AITER, "aiter")
    assert set(aiter.calls) == {"fused_add_rmsnorm_pad"}


def test_the_pad_before_experts_that_write_into_it():
    """`moe_forward` is a GPU's entry to the experts, and mutates its input."""

    def forward(self, x, residual):
        normed, residual = self.norm(x, residual)
        return self.experts(normed, self.router(normed)[0]) + normed, residual

    with engine({"providers": "reference", "fuse_linear": False, "kernels": "moe"}) as vllm:
        layer = experts(WIDTH + 128)
        layer._forward_entry = torch.ops.vllm.moe_forward
        vllm.config.compilation_config.fast_moe_cold_start = False
        run_both_ways(
            vllm, Block(forward, norm=RMSNorm(WIDTH), router=ReplicatedLinear(WIDTH, 4), experts=layer)
        )
        assert [parts for _, parts, *_ in vllm.outcomes()] == ["moe", "add+rms_norm+pad"]
        assert (vllm.witness.count("vllm.moe_forward"), vllm.witness.count("aten.constant_pad")) == (1, 0)


def test_silu_and_mul_and_fp8():
    def forward(self, x, residual):
        return self.quant(self.gate(x))

    with engine(TRITON) as vllm:
        run_both_ways(vllm, Block(forward, gate=SiluAndMul(compile_native=False), **quantizer("group")))
        assert_all_taken(vllm, "swiglu+quant", "triton")


def test_gemma_s_norm():
    with engine(TRITON) as vllm:
        run_both_ways(vllm, Block(lambda self, *rows: self.norm(*rows), norm=GemmaRMSNorm(WIDTH)))
        assert_all_taken(vllm, "add+rms_norm", "triton")


@pytest.mark.parametrize(("switch", "matches"), [(TRITON, 0), ({"providers": []}, 1)])
def test_vllm_s_template_gets_only_what_the_pass_leaves(switch, matches, monkeypatch):
    templates, configure = [], PostGradPassManager.configure

    def with_template(manager, config):
        """vLLM adds this one only on a GPU, but it needs none."""
        configure(manager, config)
        templates.append(AddRMSNormFusionPass(config))
        manager.passes.insert(0, templates[0])

    def forward(self, x, residual):
        total = x + residual
        return self.norm(total), total

    monkeypatch.setattr(PostGradPassManager, "configure", with_template)
    with engine(switch) as vllm:
        run_both_ways(vllm, Block(forward, norm=RMSNorm(WIDTH)))
        assert templates[0].matched_count == vllm.witness.count("vllm_ir.fused_add_rms_norm") == matches
        assert [status for status, *_ in vllm.outcomes()] == ["delegated" if matches else "fused"]


def test_a_norm_that_is_declined_between_fused_ones_is_vllm_s_again():
    def forward(self, x, residual):
        x, residual = self.first(x, residual)
        return self.last(*self.partial(x, residual))

    with engine(TRITON) as vllm:
        layers = {
            "first": RMSNorm(WIDTH),
            "partial": RMSNorm(WIDTH, var_hidden_size=64),
            "last": RMSNorm(WIDTH),
        }
        run_both_ways(vllm, Block(forward, **layers))
        sites = {site.module: site for site in vllm.report.sites}
        assert [sites[f"block.{name}"].status for name in layers] == ["fused", "declined", "fused"]
        assert sites["block.partial"].reason.code == "unrecognized"
        assert sites["block.first"].source.startswith("test_fusions.py:")
        assert (vllm.witness.count("vllm_ir."), vllm.witness.count("aten.rsqrt")) == (1, 0)


def test_a_flag_of_vllm_s_switches_its_part_off():
    with engine(TRITON, pass_config={"fuse_norm_quant": False}) as vllm:
        run_both_ways(vllm, norm_then_fp8("token"))
        (site,) = vllm.report.sites
        assert (site.status, site.parts) == ("fused", ("add", "rms_norm"))
        assert [(lost.part, lost.reason.code) for lost in site.dropped_parts] == [("quant", "disabled")]


def test_require_stops_the_compilation():
    with engine({"providers": [], "require": "quant"}) as vllm, pytest.raises(Exception) as caught:
        run_both_ways(vllm, norm_then_fp8("token"))
    assert isinstance(cause_of(caught.value), FusionError)
    assert "'quant' is required but was not fused" in str(caught.value)
