"""Wrong linear, rotary and attention kernels are caught too."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.attn.spec import AttentionSpec, RopeAttentionSpec
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.rotary.spec import RopeCacheSpec
from tests.support.environment import DEVICE
from tests.support.graphs import FP8, llama_norm
from tests.support.numerics import ones, randn
from tests.support.providers import Custom, changing, run_reference, with_spec


def siblings():
    def fn(x, first, second, bias):
        return F.linear(x, first, bias), F.linear(x, second, bias * 2)

    return fn, randn(8, 256), randn(96, 256), randn(96, 256), randn(96)  # Inductor may pad other token counts


def scaled():
    def fn(x, x_scale, weight, scale):
        return fw.ops.linear(x, weight, x_scale=x_scale, weight_scale=scale)

    return fn, randn(3, 256).to(FP8), ones(3, 1), randn(96, 256).to(FP8), ones(96, 1)


def mlp(depth=256, width=96):
    def fn(x, residual, weight, gate, up):
        y = llama_norm(total := x + residual, weight)
        return F.silu(F.linear(y, gate)) * F.linear(y, up), total

    return fn, randn(1, depth), randn(1, depth), randn(depth), randn(width, depth), randn(width, depth)


def attending(tokens=1):
    def fn(q, k, v, cos, sin, weight, positions, k_cache, v_cache, mask, sinks):
        options = {"norm_weights": (weight, weight * 2), "write": (v, positions, k_cache, v_cache)}
        q, keys = fw.ops.rope(q, k, cos, sin, **options)
        return fw.ops.attention(q, keys, v_cache, mask, sinks=sinks, softcap=30.0)

    heads, tables = (
        [randn(2, count, tokens, 32) for count in (4, 2, 2)],
        [randn(1, 1, tokens, 32) for _ in range(2)],
    )
    caches, mask = [randn(2, 2, 200, 32) for _ in range(2)], ones(2, 1, tokens, 200, dtype=torch.bool)
    return fn, *heads, *tables, randn(32), torch.arange(tokens, device=DEVICE), *caches, mask, randn(4)


def one_wrong_value(spec, *operands):
    outputs = run_reference(spec, *operands)
    outputs[0][..., -1] = 0
    return outputs


def no_cache_write(spec, *operands):
    return run_reference(spec, *operands[:-2], *(cache.clone() for cache in operands[-2:]))


def blind_to_its_own_token(spec, *operands):
    return changing(8, lambda mask: mask.index_fill(3, operands[7], False))(spec, *operands)


def wider_epsilon(norm):
    return replace(norm, eps=1e-5)


def last_columns_lost(x):
    return F.pad(x[..., :-2], (0, 2))


MUTANTS = {
    "weights swapped": (siblings, LinearSpec, changing(2, lambda weights: weights[::-1])),
    "bias left out": (siblings, LinearSpec, changing(4, lambda _: [])),
    "end of the depth lost": (siblings, LinearSpec, changing(0, last_columns_lost)),
    "one value lost": (siblings, LinearSpec, one_wrong_value),
    "first token's scale for all": (scaled, LinearSpec, changing(1, lambda scale: scale[:1])),
    "first channel's scale for all": (scaled, LinearSpec, changing(3, lambda scales: [scales[0][:1]])),
    "gate and up swapped": (mlp, NormLinearSpec, changing(3, lambda weights: weights[::-1])),
    "epsilon before a matmul": (
        mlp,
        NormLinearSpec,
        with_spec(lambda s: replace(s, row=replace(s.row, norm=wider_epsilon(s.row.norm)))),
    ),
    "rotation reversed": (lambda: attending(3), RopeCacheSpec, changing(5, torch.neg)),
    "positions shifted": (lambda: attending(3), RopeCacheSpec, changing(7, lambda at: at.roll(1))),
    "mask ignored": (lambda: attending(3), AttentionSpec, changing(3, lambda _: None)),
    "first sequence's mask for all": (
        lambda: attending(3),
        AttentionSpec,
        changing(3, lambda mask: mask[:1]),
    ),
    "sinks ignored": (lambda: attending(3), AttentionSpec, changing(4, lambda _: None)),
    "cap ignored": (lambda: attending(3), AttentionSpec, with_spec(lambda spec: replace(spec, softcap=None))),
    "cache not written": (attending, RopeAttentionSpec, no_cache_write),
    "own token unseen": (attending, RopeAttentionSpec, blind_to_its_own_token),
    "query heads swapped": (attending, RopeAttentionSpec, changing(0, lambda q: q.flip(1))),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_mutants_are_caught_and_the_next_provider_runs(name):
    graph, kind, run = MUTANTS[name]
    with pytest.warns(fw.FusionWarning, match="'mutant'"):
        report = fw.explain(
            *graph(), config=fw.Config(providers=(Custom("mutant", run, kind=kind), "triton"))
        )
    assert {(site.status, site.provider) for site in report.sites} == {("fused", "triton")}
    faults = [
        item.reason
        for site in report.sites
        for item in site.rejected_providers
        if item.reason.code == "check_failed"
    ]
    assert faults
    assert not any("raised" in fault.message for fault in faults)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("normalizes", [False, True])
def test_an_output_head_that_is_cut_for_the_check_passes(tokens, normalizes, monkeypatch):
    def head(x, gain, weight):
        return F.linear(llama_norm(x, gain) if normalizes else x, weight)

    monkeypatch.setattr("fusewright.ops.gemm.inputs._LARGEST_WEIGHT", 64 * 40)
    report = fw.explain(head, randn(1, tokens, 64), randn(64), randn(96, 64), config={"providers": "triton"})
    assert [(site.status, site.check) for site in report.sites] == [("fused", "passed")] * (1 + normalizes)
    assert not any(site.rejected_providers for site in report.sites)


@pytest.mark.parametrize(
    ("depth", "asked", "joined"), [(4096, None, True), (4224, None, False), (4224, True, True)]
)
def test_a_wide_norm_joins_its_matmul_only_on_request(depth, asked, joined):
    fn, *operands = mlp(depth, 16)
    report = fw.explain(fn, *operands, config=fw.Config(providers="reference", fuse_norm_linear=asked))
    (norm,) = (site for site in report.sites if "rms_norm" in site.parts)
    assert (norm.status, "linear" in norm.parts) == ("fused", joined)


def test_a_wide_gate_is_not_refused_for_its_unluckiest_value():
    def unrounded(spec, x, residual, weight, weights, biases):
        total = x + residual
        y = replace(spec.row.norm, rounding=torch.float32).reference(total.float(), weight)
        return [spec.linear.reference(y, None, weights, (), biases)[0], total]

    config = fw.Config(providers=(Custom("right", unrounded, kind=NormLinearSpec),))
    assert {site.check for site in fw.explain(*mlp(512, 65536), config=config).sites} == {"passed"}
