"""The kernels that vLLM's layers call directly, with nothing compiled."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support.graphs import assert_matches_eager, per_group, per_token, static
from tests.support.ranks import rows
from tests.vllm_plugin.support.blocks import (
    WIDTH,
    Block,
    expected_of_experts,
    experts,
    fp8_layer,
    run_both_ways,
    run_counted,
)
from tests.vllm_plugin.support.engine import engine, randomized

# isort: split
from vllm.ir import ops
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm

UNCOMPILED = {"level": 0, "custom_ops": ["none"]}


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("has_weight", [False, True])
def test_norm(with_residual, has_weight):
    with engine({"providers": "triton", "kernels": "norm"}, **UNCOMPILED) as vllm:
        layer = randomized(RMSNorm(WIDTH, has_weight=has_weight))
        inputs = [rows(3, 2, WIDTH, seed=seed) for seed in range(1 + with_residual)]
        results, calls = run_counted(vllm, layer, *inputs)
        native = (ops.fused_add_rms_norm if with_residual else ops.rms_norm).impls["native"].impl_fn
        assert_matches_eager(results, native(*inputs, layer.weight, 1e-6))
        assert calls == ["row_triton"]
        assert (
            "fused",
            "add+rms_norm" if with_residual else "rms_norm",
            "triton",
            "passed",
        ) in vllm.outcomes()


def test_a_wrong_norm_is_caught_and_vllm_keeps_its_own(aiter):
    aiter.spoil("rms_norm", lambda out: out * 1.05)
    with engine({"providers": "aiter", "target": "mi355x", "kernels": "norm"}, **UNCOMPILED) as vllm:
        layer, x = randomized(RMSNorm(WIDTH)), rows(3, WIDTH)
        with pytest.warns(fw.FusionWarning, match="not using provider 'aiter'"):
            out, calls = run_counted(vllm, layer, x)
        assert torch.equal(out, ops.rms_norm.impls["native"].impl_fn(x, layer.weight, 1e-6)) and calls == []
        assert vllm.outcomes() == [("declined", "rms_norm", None, "failed")]


@pytest.mark.parametrize("scheme", ["static", "token", "blocks"])
def test_fp8_linear(scheme, monkeypatch):
    with engine({"providers": "triton", "kernels": "fp8_linear"}, **UNCOMPILED) as vllm:
        layer, x = fp8_layer(scheme, monkeypatch), rows(5, 256)
        (out, _), calls = run_counted(vllm, layer, x)
        if scheme == "blocks":
            codes, scales = per_group(x)
            values = codes.float() * scales.repeat_interleave(128, 1)
            weight = layer.weight.float() * layer.weight_scale_inv.repeat_interleave(
                128, 0
            ).repeat_interleave(128, 1)
        else:
            codes, scales = (
                per_token(x) if scheme == "token" else (static(x, layer.input_scale), layer.input_scale)
            )
            values, weight = codes.float() * scales, layer.weight.float().T * layer.weight_scale
        assert_matches_eager(out, F.linear(values, weight, layer.bias.float()).to(x.dtype))
        assert calls == ["linear_triton"]
        assert [(site.status, site.check, site.graph) for site in vllm.report.sites] == [
            ("fused", "passed", "prepare")
        ]


def test_fp8_linear_in_a_compiled_graph(monkeypatch):
    def forward(self, x, residual):
        return self.projection(self.norm(x))[0]

    with engine({"providers": "triton", "kernels": "fp8_linear"}) as vllm:
        run_both_ways(
            vllm, Block(forward, norm=RMSNorm(256), projection=fp8_layer("static", monkeypatch)), 256
        )
        assert [vllm.witness.count(f"fusewright.{op}_triton") for op in ("row", "linear")] == [1, 1]
        assert [site.parts for site in vllm.report.sites] == [("linear",), ("rms_norm", "quant")]


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "gelu"}, {"activation": "swigluoai", "has_bias": True}],
    ids=["silu", "gelu", "gpt-oss"],
)
def test_experts(options):
    with engine({"providers": "triton", "kernels": "moe"}, **UNCOMPILED) as vllm:
        layer, x, logits = randomized(experts(64, **options)), rows(5, 64), rows(5, 4, seed=1)
        out, calls = run_counted(vllm, layer, x, logits)
        assert_matches_eager(out, expected_of_experts(layer.routed_experts, x, logits))
        assert calls == ["moe_triton"]
        assert vllm.outcomes() == [("fused", "moe", "triton", "passed")]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("tokens", "ours"), [(1, ["linear_triton"]), (5, [])])
def test_the_router_s_gemm(tokens, ours, bias, monkeypatch):
    monkeypatch.setattr(linear, "dispatch_unquantized_gemm", lambda *_: lambda _, *own: F.linear(*own))
    with engine({"providers": "triton", "kernels": "moe"}, **UNCOMPILED) as vllm:
        gate, x = GateLinear(64, 8, bias=bias), rows(tokens, 64)
        gate._cpu_skip_gemm_dispatch = True
        (out, _), calls = run_counted(vllm, randomized(gate), x)
        assert_matches_eager(out, F.linear(x, gate.weight, gate.bias))
        assert calls == ours and [site.check for site in vllm.report.sites] == ["passed"]


def test_experts_that_the_kernel_cannot_honor_stay_vllm_s():
    with engine({"providers": "triton", "kernels": "moe"}, **UNCOMPILED) as vllm:
        layer = randomized(experts(64, swiglu_limit=10.0))
        assert layer.routed_experts.quant_method.moe_kernel is not None
        (site,) = vllm.report.sites
        assert site.status == "declined" and "limit" in site.reason.message


def test_kernels_belong_to_the_engine_that_asked(monkeypatch):
    with engine({"providers": "triton", "kernels": "norm,fp8_linear,moe"}, **UNCOMPILED) as vllm:
        idle = [note.message for note in vllm.report.notes if note.code == "no_match"]
        assert any("'fp8_linear' was asked for" in message for message in idle)
    with engine({"providers": "triton"}, **UNCOMPILED) as vllm:
        assert "Fusewright" not in type(fp8_layer("static", monkeypatch).quant_method.fp8_linear).__name__
        assert randomized(experts(64)).routed_experts.quant_method.moe_kernel is not None
        assert run_counted(vllm, RMSNorm(WIDTH), rows(3, WIDTH))[1] == []
        assert vllm.report.sites == []
        assert [note.code for note in vllm.report.notes] == ["slow_path"]
