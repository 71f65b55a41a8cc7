"""Wrong kernels are caught, and right ones are not refused."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support.graphs import llama_norm, outcomes, per_group, per_token, rewrite, static
from tests.support.numerics import ones, randn
from tests.support.providers import Custom, run_reference


def with_norm(**changes):
    return lambda spec, *operands: run_reference(replace(spec, norm=replace(spec.norm, **changes)), *operands)


def after(change):
    def run(spec, *operands):
        outputs = run_reference(spec, *operands)
        return change(outputs, operands[0]) or outputs

    return run


def uninitialized_residual(spec, x, _, *rest):
    return with_norm(sum_rounding=x.dtype)(spec, x, torch.empty_like(x), *rest)


def padded_divisor(spec, x, other, weight, *rest):
    return run_reference(spec, x, other, weight.float() * (3072 / 2880) ** 0.5, *rest)


def transposed_scales(outputs, x):
    scales = outputs[-1]
    scales.copy_(scales.T.flatten().view(scales.shape))


def truncated_codes(spec, *operands):
    (exact,) = run_reference(replace(spec, quant=None, plain=True), *operands)
    codes, scales = run_reference(spec, *operands)
    too_large = codes.float().abs() > (exact.float() / scales).abs()
    return [(codes.view(torch.uint8) - too_large.to(torch.uint8)).view(codes.dtype), scales]


def unwritten_padding(spec, x, *rest):
    (padded,) = spec.allocate(x)
    padded[:, : x.shape[-1]] = run_reference(spec, x, *rest)[0][:, : x.shape[-1]]
    return [padded]


def ignored_row_stride(spec, x, *rest):
    return run_reference(spec, x.as_strided(x.shape, (x.shape[-1], 1)), *rest)


def set_value(index, number):
    return after(lambda outputs, x: outputs[0].__setitem__(index, number))


def raises(*_):
    raise RuntimeError("out of resources")


GRAPHS = {
    "norm": lambda x, r, w, s: llama_norm(x, w),
    "sliced": lambda x, r, w, s: llama_norm(x[:, :640], w[:640]),
    "add": lambda x, r, w, s: (llama_norm(total := x + r, w), total),
    "pad": lambda x, r, w, s: F.pad(llama_norm(x, w), (0, 192)),
    "token": lambda x, r, w, s: per_token(llama_norm(x, w)),
    "group": lambda x, r, w, s: per_group(llama_norm(x, w), 64),
    "static": lambda x, r, w, s: static(llama_norm(x, w), s),
    "swiglu": lambda x, r, w, s: per_token(F.silu(x) * r),
}
MUTANTS = {
    "larger epsilon": ("norm", with_norm(eps=1e-5)),
    "smaller epsilon": ("static", with_norm(eps=3e-7)),
    "uninitialized residual": ("norm", uninitialized_residual),
    "padded divisor": ("pad", padded_divisor),
    "padded divisor behind a dynamic scale": ("token", padded_divisor),
    "padded divisor behind a static scale": ("static", padded_divisor),
    "swapped outputs": ("add", after(lambda outputs, x: outputs[::-1])),
    "transposed scales": ("group", after(transposed_scales)),
    "undeclared scale strides": (
        "group",
        after(lambda outputs, x: [outputs[0], outputs[1].T.contiguous().T]),
    ),
    "swapped gate and up": ("swiglu", lambda spec, gate, up, *rest: run_reference(spec, up, gate, *rest)),
    "weight offset": ("norm", with_norm(weight_offset=1.0)),
    "truncated codes": ("token", truncated_codes),
    "unwritten padding": ("pad", unwritten_padding),
    "tiny padding": ("pad", set_value((..., -1), 1e-20)),
    "last column lost": ("norm", set_value((..., -1), 0.0)),
    "ignored row stride": ("sliced", ignored_row_stride),
    "changed input": ("norm", after(lambda outputs, x: x.__setitem__((0, 0), 9.0))),
    "aliased output": ("add", after(lambda outputs, x: [outputs[0], x])),
    "exception": ("norm", raises),
}


def operands(tokens=4, dtype=torch.bfloat16):
    rows = randn(tokens, 2880, dtype=dtype), randn(tokens, 2880, dtype=dtype)
    return *rows, randn(2880, dtype=dtype), ones(1, dtype=torch.float32) / 99


@pytest.mark.parametrize("name", MUTANTS)
def test_mutants_are_caught(name):
    graph, run = MUTANTS[name]
    with pytest.warns(fw.FusionWarning, match="'mutant'"):
        rewriter = rewrite(GRAPHS[graph], *operands(), config=fw.Config(providers=(Custom("mutant", run),)))
    (site,) = rewriter.sites
    assert (site.status, site.check, site.reason.code) == ("declined", "failed", "check_failed")
    assert rewriter.count("fusewright") == 0


@pytest.mark.parametrize("tokens", [1, 500])
def test_a_wrong_epsilon_is_caught_at_any_token_count_and_the_next_provider_runs(tokens):
    config = fw.Config(providers=(Custom("mutant", with_norm(eps=1e-5)), "reference"))
    with pytest.warns(fw.FusionWarning, match="seed"):
        (site,) = rewrite(GRAPHS["token"], *operands(tokens), config=config).sites
    assert (site.status, site.provider, site.check) == ("fused", "reference", "passed")
    assert [(item.provider, item.reason.code) for item in site.rejected_providers] == [
        ("mutant", "check_failed")
    ]


def without_inner_rounding(spec, *operands):
    core = {
        name: replace(part, rounding=torch.float32)
        for name in ("norm", "gate")
        if (part := getattr(spec, name))
    }
    wide = replace(spec, dtype=spec.dtype if spec.plain or spec.padded else torch.float32, **core)
    return run_reference(wide, *operands)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_right_kernels_pass_wherever_they_round(graph, dtype):
    for provider in ("triton", Custom("unrounded", without_inner_rounding)):
        (site,) = rewrite(
            GRAPHS[graph], *operands(dtype=dtype), config=fw.Config(providers=(provider,))
        ).sites
        assert (site.status, site.check, site.dropped_parts) == ("fused", "passed", ())


def test_equal_layers_cost_one_check():
    def checks(layers):
        def fn(x, weights):
            for weight in weights:
                x = llama_norm(x, weight).sin()
            return x

        provider = Custom("counting")
        config = fw.Config(providers=(provider,))
        report = fw.explain(fn, randn(5, 64), [randn(64) for _ in range(layers)], config=config)
        assert outcomes(report.sites) == [("fused", "rms_norm")] * layers
        return provider.calls

    assert checks(80) == checks(1) > 0


def test_a_provider_that_declines_a_part_gets_the_rest():
    (site,) = rewrite(
        GRAPHS["token"], *operands(), config=fw.Config(providers=(Custom("basic", without="quant"),))
    ).sites
    assert (site.provider, site.parts) == ("basic", ("rms_norm",))
    assert [(item.part, item.reason.message) for item in site.dropped_parts] == [("quant", "no quant")]


def test_the_largest_region_wins_over_the_order_of_providers():
    config = fw.Config(providers=(Custom("basic", without="quant"), "reference"))
    (site,) = rewrite(GRAPHS["token"], *operands(), config=config).sites
    assert (site.provider, site.parts, site.rejected_providers[0].provider) == (
        "reference",
        ("rms_norm", "quant"),
        "basic",
    )


def test_too_little_memory_is_unchecked_and_not_committed():
    def exhausted(*_):
        raise torch.OutOfMemoryError

    with pytest.warns(fw.FusionWarning, match="memory"):
        (site,) = rewrite(
            GRAPHS["norm"], *operands(), config=fw.Config(providers=(Custom("big", exhausted),))
        ).sites
    assert (site.status, site.check, site.reason.code) == ("declined", "unchecked", "unchecked")


def test_checking_leaves_the_random_state_alone():
    inputs = operands()
    before = torch.get_rng_state()
    rewrite(GRAPHS["norm"], *inputs)
    assert torch.equal(torch.get_rng_state(), before)
