"""What the bare switch turns on. The engine is told that it has a Hopper, with CUDA graphs to 4 tokens."""

import pytest
import torch

from tests.support.graphs import assert_matches_eager
from tests.support.ranks import rows
from tests.vllm_plugin.support.blocks import Block, expected_of_experts, experts, fp8_layer, run_counted
from tests.vllm_plugin.support.engine import Compiled, configure, engine, model_config, randomized

# isort: split
from vllm.config import KernelConfig, VllmConfig
from vllm.model_executor import utils
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from fusewright.integrations.vllm import defaults, host_bound, linear
from fusewright.integrations.vllm.engine import pass_of

TRITON = {"providers": "triton"}
ALL = ("fp8_linear", "moe")


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    def set_sizes(config, own=VllmConfig._set_compile_ranges):
        own(config)
        config.compilation_config.max_cudagraph_capture_size = 4

    monkeypatch.setattr(VllmConfig, "_set_compile_ranges", set_sizes)
    monkeypatch.setattr(defaults, "_is_hopper", lambda: True)
    monkeypatch.setattr(host_bound, "_HIDES_LAUNCHES", 8 * 4096**2)


@pytest.fixture
def cutlass(monkeypatch):
    for name in ("_POSSIBLE_FP8_KERNELS", "_POSSIBLE_FP8_BLOCK_KERNELS"):
        table = getattr(registry, name)
        kernel = next(own for row in table.values() for own in row if own.__name__.startswith("Cutlass"))
        monkeypatch.setattr(kernel, "is_supported", classmethod(lambda *_: (True, None)))
        monkeypatch.setitem(table, current_platform._enum, [kernel])
    linear.offer()


def settled(switch="1", options=(), **settings):
    config = configure(switch, options={"model_config": model_config(), **dict(options)}, **settings)
    own = pass_of(config).settings
    return own.offered, own.host_bound, config.compilation_config.compile_ranges_endpoints[:-1]


def test_the_defaults():
    assert settled() == (ALL, range(5, 9), [4, 8])
    assert settled(options={"kernel_config": KernelConfig(moe_backend="triton")})[0] == ALL[:1]


@pytest.mark.parametrize(
    ("switch", "kernels"),
    [({"kernels": []}, ()), ("kernels=moe", ("moe",)), ("require=quant", ()), ("providers=reference", ())],
)
def test_what_is_asked_for_holds_at_every_size(switch, kernels):
    assert settled(switch) == (kernels, range(0), [])


def test_nothing_is_assumed_of_what_was_not_measured(monkeypatch):
    assert settled(level=0)[0] == ()
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert settled()[0] == ()
    monkeypatch.setattr(defaults, "_is_hopper", lambda: False)
    assert settled() == ((), range(0), [])


@pytest.mark.usefixtures("cutlass")
@pytest.mark.parametrize("scheme", ["token", "blocks"])
def test_steps_that_the_host_bounds_are_vllm_s_own(scheme, monkeypatch):
    def forward(self, x, residual):
        return self.projection(self.norm(x))[0]

    with engine(TRITON) as vllm:
        block = randomized(Block(forward, norm=RMSNorm(256), projection=fp8_layer(scheme, monkeypatch)))
        compiled = Compiled(block)
        for tokens, is_ours in ((9, True), (8, False), (5, False), (4, True)):
            x = rows(tokens, 256)
            eager, direct = run_counted(vllm, block, x, x)
            vllm.run(compiled, x, x)
            with torch.profiler.profile() as profile:
                assert_matches_eager(vllm.run(compiled, x, x), eager)
            called = {event.name for event in profile.events() if event.name.startswith(("fusewright", "_C"))}
            ours = {"fusewright::row_triton", "fusewright::linear_triton"}
            assert called == (ours if is_ours else {"_C::cutlass_scaled_mm"})
            assert direct == ["linear_triton"] * is_ours
        assert [note.message[:24] for note in vllm.report.notes] == ["steps of 5 to 8 tokens k"]


@pytest.mark.usefixtures("cutlass")
def test_weights_that_vllm_pads_stay_with_its_kernel(monkeypatch):
    with engine(TRITON) as vllm:
        (out, _), calls = run_counted(vllm, fp8_layer("token", monkeypatch, outputs=24), rows(3, 256))
        assert out.shape == (3, 24) and calls == []
        assert "padded" in vllm.report.sites[-1].reason.message


def requantized(layer):
    """As DeepGEMM does."""
    scales = layer.weight_scale_inv.data
    powers = scales.log2().ceil().exp2()
    factors = (scales / powers).repeat_interleave(128, 0).repeat_interleave(128, 1)
    layer.weight.data.copy_(layer.weight.float() * factors)
    scales.copy_(powers)


def shuffled(layer):
    layer.weight.data.copy_(layer.weight.float().roll(16, 1))


@pytest.mark.usefixtures("cutlass")
@pytest.mark.parametrize(("change", "calls"), [(requantized, ["linear_triton"]), (shuffled, [])])
def test_weights_are_shared_only_if_they_still_read_the_same(change, calls, monkeypatch):
    theirs = registry._POSSIBLE_FP8_BLOCK_KERNELS[current_platform._enum][-1]
    monkeypatch.setattr(theirs, "process_weights_after_loading", lambda _, layer: change(layer))
    with engine(TRITON) as vllm:
        assert run_counted(vllm, fp8_layer("blocks", monkeypatch), rows(3, 256))[1] == calls
        assert ("declined" in {site.status for site in vllm.report.sites}) == (not calls)


def test_a_kernel_of_vllm_s_that_ours_never_met_stays(monkeypatch):
    with engine(TRITON) as vllm:
        assert "Fusewright" not in type(fp8_layer("static", monkeypatch).quant_method.fp8_linear).__name__
        assert "kernels=fp8_linear asks for it" in vllm.report.sites[0].reason.message


@pytest.mark.parametrize("why", ["rearrange", "another process", "not measured beside CPU"])
def test_experts_that_stay_vllm_s(why, monkeypatch):
    if why == "rearrange":
        monkeypatch.setattr("fusewright.integrations.vllm.experts.WEIGHT_ONLY", ("float",))
    monkeypatch.setattr(utils, "is_weights_pre_processed", lambda: why == "another process")
    with engine(TRITON) as vllm:
        method = randomized(experts(64)).routed_experts.quant_method
        assert method.moe_kernel is not None
        traced = torch.compile(
            lambda x: x if method.skip_forward_padding else x + 1, backend="eager", fullgraph=True
        )
        assert traced(torch.zeros(1)) == 1
        assert why in vllm.report.sites[0].reason.message


def test_vllm_s_experts_stand_beside_ours_for_longer_steps(monkeypatch):
    """Its CPU backend stands in for its Triton one, and gives zeros."""
    monkeypatch.setattr("fusewright.integrations.vllm.experts._KEEP_LAYOUT", ("CPU",))
    monkeypatch.setattr("fusewright.integrations.vllm.experts._MOST_TOKENS", 10)
    monkeypatch.setattr(
        UnquantizedFusedMoEMethod, "apply", lambda _, layer, x, *__, **___: torch.zeros_like(x)
    )
    with engine(TRITON) as vllm:
        layer = randomized(experts(64))
        for tokens, is_ours in ((4, True), (5, False), (10, True), (11, False)):
            x, logits = rows(tokens, 64), rows(tokens, 4, seed=1)
            expected = expected_of_experts(layer.routed_experts, x, logits)
            assert_matches_eager(vllm.run(layer, x, logits), expected * is_ours)
