"""vLLM's quantizers, with its limit of 224 and its floor, on an MI300X. This needs no vLLM."""

import pytest
import torch

from fusewright.compat.inductor import post_grad_graph, with_symbolic_tokens
from fusewright.compiler.pipeline import fuse
from fusewright.compiler.select import Selector
from fusewright.config import Config
from fusewright.integrations.vllm.aiter_range import at_aiter_range
from tests.support.environment import DEVICE
from tests.support.graphs import llama_norm

pytestmark = pytest.mark.parametrize("aiter", ["mi300x"], indirect=True)


def norm_then_fp8(size):
    def layer(x, weight, static):
        rows = llama_norm(x, weight).reshape(-1, 256 // (size or 256), size or 256).squeeze(1).float()
        scales = (rows.abs().amax(-1, keepdim=True) / 224.0).clamp_min(1 / (224 * 512)) if size else static
        codes = (rows / scales).clamp(-224.0, 224.0).to(torch.float8_e4m3fnuz).reshape(-1, 256)
        return (codes, scales) if size else codes

    def allocate(tokens):
        x, weight = (torch.empty(s, dtype=torch.bfloat16, device=DEVICE) for s in ([tokens, 256], [256]))
        return [x, weight, torch.empty(1, device=DEVICE)]

    return post_grad_graph(layer, with_symbolic_tokens(allocate))


@pytest.mark.parametrize("size", [None, 256, 128], ids=["static", "token", "group"])
def test_aiter_takes_them_at_its_own_range(aiter, size):
    graph = norm_then_fp8(size)
    with at_aiter_range(graph):
        (site,) = fuse(graph, aiter.config, Selector(aiter.config))
    assert (site.provider, site.check, site.parts) == ("aiter", "passed", ("rms_norm", "quant"))


def test_one_that_nobody_takes_stays_as_it_was(aiter):
    graph, config = norm_then_fp8(128), Config(providers=())
    before = str(graph)
    with at_aiter_range(graph):
        assert "224" not in str(graph)
        fuse(graph, config, Selector(config))
    assert str(graph) == before
