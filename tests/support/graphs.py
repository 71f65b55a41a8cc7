"""Patterns of norms and quantizers, and a way to run the real pass without generating code."""

import torch
from functorch.compile import make_boxed_func
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._pytree import tree_leaves

import fusewright as fw
from fusewright.compat.dynamo import specialize_kernel_constants
from tests.support.environment import DEVICE
from tests.support.numerics import FP8_TYPES, relative_error

FP8 = FP8_TYPES[0]
LIMIT = torch.finfo(FP8).max
TRITON = fw.Config(providers=("triton",))
FAST_KERNELS = fw.Config(providers=("triton" if DEVICE.type == "cuda" else "reference",))


def unit_rms(x, eps=1e-6):
    xf = x.float()
    return xf * torch.rsqrt(xf.pow(2).mean(-1, keepdim=True) + eps)


def llama_norm(x, weight, eps=1e-6):
    return weight * unit_rms(x, eps).to(x.dtype)


def per_token(x, limit=LIMIT, dtype=FP8):
    scale = (x.float().abs().amax(-1, keepdim=True) / limit).clamp_min(1e-10)
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def per_group(x, size=128, column_major=False):
    codes, scales = per_token(x.reshape(-1, x.shape[-1] // size, size))
    scales = scales.squeeze(-1)
    return codes.reshape(x.shape), scales.t().contiguous().t() if column_major else scales


def static(x, scale):
    return (x.float() / scale).clamp(-LIMIT, LIMIT).to(FP8)


def run_node_by_node(module, inputs, graph_pass, settings=None):
    """Stands in for Inductor: applies the pass to the post-grad graph, and generates no code."""

    def interpret(post_grad, *_, **__):
        view_to_reshape(post_grad)
        graph_pass(post_grad.graph)
        post_grad.graph.lint()
        post_grad.recompile()
        return make_boxed_func(post_grad)

    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        inductor_config.patch(fx_graph_cache=False, shape_padding=False),
    ):
        return compile_fx(module, inputs, inner_compile=interpret)


class Rewriter:
    """A backend that keeps the rewritten graphs, and any guards that the pass added."""

    def __init__(self, config=TRITON):
        self.fusion_pass = fw.FusionPass(config)
        self.graphs = []
        self.new_guards = []

    def __call__(self, module, inputs):
        specialize_kernel_constants(module)
        return run_node_by_node(module, inputs, self._rewrite)

    def _rewrite(self, graph):
        guards = torch._guards.TracingContext.get().fake_mode.shape_env.guards
        known = len(guards)
        self.fusion_pass(graph)
        self.new_guards += guards[known:]
        self.graphs.append(graph)

    @property
    def sites(self):
        return self.fusion_pass.report.sites

    def count(self, name):
        return sum(name in str(node.target) for graph in self.graphs for node in graph.nodes)


def assert_matches_eager(actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert all(
            a == b for size, a, b in zip(got.shape, got.stride(), wanted.stride(), strict=True) if size > 1
        )
        if wanted.float().any():
            error = relative_error(got, wanted)
            assert error <= (0.04 if got.dtype.itemsize == 1 else 2**-7), f"off by {error}"
        else:
            assert not got.float().any()


def rewrite(fn, *args, config=TRITON, dynamic=False):
    """Rewrite `fn`, compare it with eager, and return the `Rewriter`."""
    rewriter = Rewriter(config)
    actual = torch.compile(fn, backend=rewriter, fullgraph=True, dynamic=dynamic)(*args)
    assert_matches_eager(actual, fn(*args))
    assert rewriter.new_guards == []
    return rewriter


def outcomes(sites):
    return [(site.status, "+".join(site.parts)) for site in sites]


def assert_one_fused(rewriter, parts):
    assert outcomes(rewriter.sites) == [("fused", parts)], rewriter.fusion_pass.report
    assert rewriter.sites[0].check == "passed"
    assert rewriter.sites[0].dropped_parts == ()
    assert rewriter.count("fusewright.row") == 1
    assert [
        name for name in ("sqrt", "amax", "constant_pad", "aten.exp.", "sigmoid") if rewriter.count(name)
    ] == []
