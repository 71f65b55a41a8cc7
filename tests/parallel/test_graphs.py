"""The all-reduce as a prologue of the norm, on two ranks."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial

import fusewright as fw
from fusewright.ops.all_reduce.spec import AllReduceSpec
from tests.support.environment import DEVICE
from tests.support.graphs import Rewriter, llama_norm, outcomes, per_group, per_token, rewrite, unit_rms
from tests.support.providers import Custom, run_reference
from tests.support.ranks import PEER, on_ranks, own_rows, peer_launches, rows, with_inductor

WHOLE = "all_reduce+add+rms_norm"


def summed(x, operation="sum"):
    return collectives.wait_tensor(collectives.all_reduce(x, operation, dist.group.WORLD))


def in_place(x):
    dist.all_reduce(x := x * 2)
    return x


def fused(fn, *args, parts=WHOLE, sites=1, **options):
    """Rewrites `fn` and runs it on the peer kernel. Nothing may be reduced twice."""
    fw.ops.connect(config=PEER)
    with peer_launches() as launches:
        rewriter = rewrite(fn, *args, config=PEER, **options)
    assert outcomes(rewriter.sites) == [("fused", parts)] * sites, rewriter.fusion_pass.report
    assert [(site.check, site.dropped_parts) for site in rewriter.sites] == [("passed", ())] * sites
    assert (len(launches), rewriter.count("fusewright.all_reduce")) == (sites, sites)
    assert [name for name in ("c10d", "sqrt", "amax", "constant_pad") if rewriter.count(name)] == []
    return rewriter


def dropped(fn, *args, config=PEER):
    """The reason why the norm's site lacks its all-reduce."""
    (site,) = [site for site in rewrite(fn, *args, config=config).sites if "rms_norm" in site.parts]
    assert (site.status, "all_reduce" in site.parts) == ("fused", False)
    return site.why_unfused("all_reduce")


@pytest.mark.parametrize("pattern", ["functional", "in place", "DTensor", "our op"])
@on_ranks(2)
def test_spellings_with_a_dead_residual(pattern):
    mesh = dist.init_device_mesh(DEVICE.type, (2,)) if pattern == "DTensor" else None

    def fn(x, residual, weight):
        if pattern == "our op":
            return fw.ops.all_reduce_rms_norm(x, weight, residual=residual).out
        if mesh is not None:
            return llama_norm(DTensor.from_local(x, mesh, [Partial()]).full_tensor() + residual, weight)
        return llama_norm((summed if pattern == "functional" else in_place)(x) + residual, weight)

    fused(fn, own_rows(4, 512), rows(4, 512), rows(512))


@pytest.mark.parametrize(("swapped", "eps", "dynamic"), [(False, 1e-5, False), (True, 3e-7, True)])
@on_ranks(2)
def test_through_a_view_that_changes_the_rank(swapped, eps, dynamic):
    def fn(x, residual, weight):
        viewed = summed(x).view(residual.shape)
        total = residual + viewed if swapped else viewed + residual
        return F.rms_norm(total, (512,), weight=weight, eps=eps), total

    fused(fn, own_rows(6, 512), rows(2, 3, 512), rows(512), dynamic=dynamic)


@pytest.mark.parametrize("epilogue", ["quant", "pad"])
@on_ranks(2)
def test_an_epilogue_and_a_matmul_share_the_norm(epilogue):
    def fn(x, residual, weight, matrix):
        y = llama_norm(summed(x) + residual, weight)
        return per_group(y, column_major=True) if epilogue == "quant" else F.pad(y, (0, 24)), y @ matrix

    fused(fn, own_rows(4, 7168), rows(4, 7168), rows(7168), rows(7168, 8), parts=f"{WHOLE}+{epilogue}")


@on_ranks(2)
def test_a_bias_is_added_once_and_the_sum_has_other_readers():
    def fn(x, bias, residual, weight):
        total = summed(x)
        biased = total + bias
        return per_token(llama_norm(residual + biased, weight.float() + 1)), total * 2, biased * 3

    fused(fn, own_rows(3, 96), rows(96, seed=1), rows(3, 96), rows(96), parts=f"{WHOLE}+quant")


@on_ranks(2)
def test_without_a_residual_and_into_an_input():
    def fn(x):
        dist.all_reduce(x)
        return unit_rms(x).to(x.dtype)

    fw.ops.connect(config=PEER)
    x, rewriter = (
        torch.full((4, 512), 1.0 + dist.get_rank(), dtype=torch.bfloat16, device=DEVICE),
        Rewriter(PEER),
    )
    out = torch.compile(fn, backend=rewriter)(x)
    assert outcomes(rewriter.sites) == [("fused", "all_reduce+rms_norm")]
    assert (x.unique().tolist(), out.unique().tolist()) == ([3], [1])


@on_ranks(2)
def test_routed_and_shared_experts_share_one_all_reduce():
    def fn(routed, shared, residual, weight):
        total = residual + (summed(routed).view(residual.shape) + summed(shared))
        return per_token(llama_norm(total, weight)), total

    shares = (own_rows(6, 96) * 4).round(), (own_rows(2, 3, 96, seed=1) * 4).round()  # their sums are exact
    fused(fn, *shares, rows(2, 3, 96), rows(96), parts=f"{WHOLE}+quant")


@on_ranks(2)
def test_one_sum_before_two_norms_is_reduced_once():
    def fn(x, residual, weight):
        total = summed(x)
        return llama_norm(total + residual, weight), llama_norm(total, weight, 1e-3)

    rewriter = rewrite(fn, own_rows(3, 64), rows(3, 64), rows(64), config=PEER)
    assert outcomes(rewriter.sites) == [("fused", WHOLE), ("fused", "rms_norm")]
    assert (rewriter.count("fusewright.all_reduce"), rewriter.count("c10d")) == (1, 0)


@on_ranks(2)
def test_independent_collectives_keep_their_order():
    """The norms come in the opposite order, and a collective of torch's stands between."""

    def fn(a, b, c, weight):
        first, second, third = summed(a), summed(b, "max"), summed(c)
        return llama_norm(third, weight), second, llama_norm(first, weight)

    fw.ops.connect(config=PEER)
    inputs = own_rows(2, 64), own_rows(3, 64), own_rows(4, 64), rows(64)
    rewriter = rewrite(fn, *inputs, config=PEER)
    names = [
        node.name for node in rewriter.graphs[0].nodes if "all_reduce" in node.name or "after" in node.name
    ]
    assert [name.split("_")[0] for name in names] == ["all", "after", "all", "after", "all"]
    with with_inductor(), peer_launches() as launches:
        torch.compile(fn, backend=fw.Backend(PEER))(*inputs)
    assert launches == [(2, 64), (4, 64)]


def _maximum(x, y, weight):
    return llama_norm(summed(x, "max") + y, weight)


def _later_residual(x, y, weight):
    total = summed(x)
    return llama_norm(total + summed(y).sin(), weight)


def _own_residual(x, y, weight):
    total = summed(x)
    return llama_norm(total + total.sin(), weight)


def _needed_alone(x, y, weight):
    first = summed(x)
    return llama_norm((first + summed(y)) + weight.expand_as(x).sin(), weight), first


def _split_pair(x, y, weight):
    first, between, second = summed(x), summed(weight, "max"), summed(y)
    return llama_norm((first + second) + x.new_ones(3, 64), weight), between


@pytest.mark.parametrize(
    ("fn", "code"),
    [
        (_maximum, "unsupported"),
        (_later_residual, "collective_order"),
        (_own_residual, "cycle"),
        (_needed_alone, "intermediate_used"),
        (_split_pair, "collective_order"),
    ],
)
@on_ranks(2)
def test_what_cannot_be_fused_says_why(fn, code):
    assert dropped(fn, own_rows(3, 64), own_rows(3, 64, seed=1), rows(64)).code == code


@pytest.mark.parametrize(
    "settings", [{"fuse_allreduce_rms": False}, {"level": 1}, {"eliminate_noops": False}]
)
@on_ranks(2)
def test_switches(settings):
    def fn(x, residual, weight):
        return llama_norm(summed(x).view(1, 3, 64) + residual, weight)

    config = fw.Config(providers=("triton",), **settings)
    assert dropped(fn, own_rows(3, 64), rows(1, 3, 64), rows(64), config=config).code == "disabled"


@on_ranks(2)
def test_a_sum_that_reaches_no_norm_is_a_site_too():
    def fn(x, residual, weight):
        return llama_norm(summed(x) * 0.25 + residual, weight)

    rewriter = rewrite(fn, own_rows(3, 64), rows(3, 64), rows(64), config=PEER)
    assert outcomes(rewriter.sites) == [("fused", "add+rms_norm"), ("declined", "all_reduce")]
    with pytest.raises(fw.FusionError, match="reaches no RMSNorm"):
        rewriter.fusion_pass.report.require("all_reduce")


def _residual_on_every_rank(spec, x, second, bias, residual, *constants):
    return run_reference(spec, x, second, bias, residual * spec.ranks, *constants)


def _own_share_for_all(spec, x, *others):
    return run_reference(replace(spec, ranks=1), x * spec.ranks, *others)


def _bias_before_the_sum(spec, x, second, bias, *others):
    return run_reference(spec, x + bias, second, None, *others)


@pytest.mark.parametrize("run", [_residual_on_every_rank, _own_share_for_all, _bias_before_the_sum])
@on_ranks(2)
def test_a_wrong_collective_raises_and_the_pass_never_communicates(run):
    def fn(x, bias, residual, weight):
        return llama_norm(summed(x) + bias + residual, weight)

    if dist.get_rank() == 0:  # the other rank never joins in
        config = fw.Config(providers=(Custom("wrong", run, kind=AllReduceSpec), "triton"))
        with pytest.raises(fw.FusionError, match=r"'wrong' cannot be used for all_reduce .* wrong value"):
            torch.compile(fn, backend=fw.Backend(config))(rows(3, 64), rows(64), rows(3, 64), rows(64))
