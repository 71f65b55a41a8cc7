"""Consumers, views, switches and symbolic sizes."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support.graphs import (
    TRITON,
    Rewriter,
    assert_matches_eager,
    assert_one_fused,
    llama_norm,
    outcomes,
    per_group,
    per_token,
    rewrite,
    static,
)
from tests.support.numerics import ones, randn


def test_extra_consumers_do_not_stop_the_pad():
    def fn(x, residual, weight, router):
        y = llama_norm(x + residual, weight)
        return F.pad(y, (0, 192)), y @ router, y.tanh()

    operands = randn(7, 2880), randn(7, 2880), randn(2880), randn(2880, 8)
    assert_one_fused(rewrite(fn, *operands), "add+rms_norm+pad")
    padded, _, third = torch.compile(fn, backend=Rewriter())(*operands)
    assert (padded[:, 2880:] == 0).all()
    assert third.shape == (7, 2880)


def outputs_of(rewriter):
    (op,) = [node for node in rewriter.graphs[0].nodes if "fusewright" in str(node.target)]
    return len(op.meta["val"])


def test_nothing_is_written_that_nobody_reads():
    rewriter = rewrite(
        lambda x, r, w: F.pad(llama_norm(x + r, w), (0, 64)), randn(4, 512), randn(4, 512), randn(512)
    )
    assert_one_fused(rewriter, "add+rms_norm+pad")
    assert outputs_of(rewriter) == 1


def everything(x, residual, weight):
    total = residual + x
    y = llama_norm(total, weight)
    return per_group(y), y @ y.T, torch.cat([y, y.new_zeros(y.shape[0], 64)], -1), total


def test_quant_pad_and_matmul_share_one_site():
    rewriter = rewrite(everything, randn(4, 7168), randn(4, 7168), randn(7168))
    assert_one_fused(rewriter, "add+rms_norm+quant+pad")
    assert outputs_of(rewriter) == 5


def test_pad_then_quantize():
    rewriter = rewrite(lambda x, w: per_group(F.pad(llama_norm(x, w), (0, 56))), randn(3, 200), randn(200))
    assert_one_fused(rewriter, "rms_norm+quant+pad")


@pytest.mark.parametrize(
    "pad", [lambda y: F.pad(y, (4, 0)), lambda y: F.pad(y, (0, 4), value=1), lambda y: F.pad(y, (0, 4, 0, 1))]
)
def test_other_padding_stays_outside(pad):
    assert outcomes(rewrite(lambda x, w: pad(llama_norm(x, w)), randn(3, 64), randn(64)).sites) == [
        ("fused", "rms_norm")
    ]


@pytest.mark.parametrize("eps", [1e-5, 1e-6, 3e-7])
@pytest.mark.parametrize("swap", [False, True])
def test_views_that_change_rank(eps, swap):
    def fn(x, residual, weight):
        x = x.view(2, 3, 512)
        total = residual + x if swap else x + residual
        return llama_norm(total.view(6, 512), weight, eps).view(3, 2, 512), total

    assert_one_fused(rewrite(fn, randn(6, 512) * 1e-3, randn(2, 3, 512) * 1e-3, randn(512)), "add+rms_norm")


def test_an_add_that_feeds_two_norms_has_one_owner():
    def fn(x, residual, a, b):
        total = x + residual
        return llama_norm(total, a), llama_norm(total, b, 1e-3)

    operands = randn(3, 64), randn(3, 64), randn(64), randn(64)
    assert outcomes(rewrite(fn, *operands).sites) == [("fused", "add+rms_norm"), ("fused", "rms_norm")]


def test_a_reader_of_the_sum_may_come_before_the_weight():
    def fn(x, residual, weight):
        total = x + residual
        return total.cos(), llama_norm(total, weight.exp())

    assert outcomes(rewrite(fn, randn(3, 64), randn(3, 64), randn(64)).sites) == [("fused", "add+rms_norm")]


@pytest.mark.parametrize(
    ("fn", "kept", "dropped"),
    [
        (lambda x, r, w: static(y := llama_norm(x + r, w), y.float().std() / 99), "add+rms_norm", "quant"),
        (lambda x, r, w: llama_norm(total := x + r, total.mean(0)), "rms_norm", "add"),
    ],
)
def test_a_path_that_leaves_the_region_and_returns_drops_that_part(fn, kept, dropped):
    (site,) = rewrite(fn, randn(3, 64), randn(3, 64), randn(64)).sites
    assert outcomes([site]) == [("fused", kept)]
    assert [(item.part, item.reason.code) for item in site.dropped_parts] == [(dropped, "cycle")]


@pytest.mark.parametrize(
    ("switch", "dropped"),
    [
        ("fuse_add_norm", "add"),
        ("fuse_norm_quant", "quant"),
        ("fuse_act_padding", "pad"),
        ("eliminate_noops", "quant"),
    ],
)
def test_each_switch_drops_its_part(switch, dropped):
    config = fw.Config(providers=("triton",), **{switch: False})
    (site,) = rewrite(everything, randn(4, 256), randn(4, 256), randn(256), config=config).sites
    assert (site.status, set(site.parts)) == ("fused", {"add", "rms_norm", "quant", "pad"} - {dropped})
    assert [(item.part, item.reason.code) for item in site.dropped_parts] == [(dropped, "disabled")]
    assert switch in site.dropped_parts[0].reason.message


def test_level_0_changes_nothing_unless_asked():
    operands = randn(4, 256), randn(4, 256), randn(256)
    rewriter = rewrite(everything, *operands, config=fw.Config(0, ("triton",)))
    assert ([site.reason.code for site in rewriter.sites], rewriter.count("fusewright")) == (["disabled"], 0)
    asked = rewrite(everything, *operands, config=fw.Config(0, ("triton",), fuse_norm_quant=True))
    assert outcomes(asked.sites) == [("fused", "add+rms_norm+quant")]


class Block(torch.nn.Module):
    def __init__(self, quantize):
        super().__init__()
        self.weight, self.eps, self.quantize = torch.nn.Parameter(randn(256)), 1e-5, quantize

    def forward(self, x, residual):
        total = x.view(residual.shape) + residual
        return self.quantize(llama_norm(total.flatten(0, 1), self.weight, self.eps).view(total.shape)), total


@pytest.mark.parametrize("quantize", [per_token, per_group, lambda y: per_group(y, column_major=True)])
def test_symbolic_token_counts_compile_once(quantize):
    block, rewriter = Block(quantize), Rewriter()
    compiled = torch.compile(block, backend=rewriter, dynamic=True)
    for batch, length in ((3, 4), (4, 5), (5, 3)):
        operands = randn(batch * length, 256), randn(batch, length, 256)
        assert_matches_eager(compiled(*operands), block(*operands))
    assert_one_fused(rewriter, "add+rms_norm+quant")
    assert rewriter.new_guards == []


@pytest.mark.parametrize("quantize", [per_token, lambda y: per_token(y.unflatten(-1, (-1, 128)))])
def test_a_symbolic_width(quantize):
    rewriter = rewrite(lambda x, w: quantize(llama_norm(x, w)), randn(3, 256), randn(256), dynamic=True)
    assert_one_fused(rewriter, "rms_norm+quant")


def test_a_token_count_that_depends_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rewriter = rewrite(lambda x, w: llama_norm(x[x[:, 0] > 0], w), randn(9, 64), randn(64))
    assert_one_fused(rewriter, "rms_norm")


def test_training_graphs_are_left_alone():
    weight, rewriter = ones(64).requires_grad_(), Rewriter(TRITON)
    with torch.enable_grad():
        torch.compile(llama_norm, backend=rewriter)(randn(3, 64), weight).sum().backward()
    assert [(site.status, site.reason.code) for site in rewriter.sites] == [("declined", "training")]
    assert rewriter.count("fusewright") == 0
    assert weight.grad.any()
