"""Generated graphs of views, casts, adds and consumers round a norm, compared with eager."""

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.graphs import llama_norm, per_group, per_token, rewrite, unit_rms
from tests.support.numerics import randn

GLUE = {
    "same": lambda t: t.view(t.shape),
    "flat": lambda t: t.reshape(-1, t.shape[-1]),
    "batched": lambda t: t.reshape(2, -1, t.shape[-1]),
    "unsqueezed": lambda t: t.unsqueeze(-2),
    "cloned": lambda t: t.clone(),
    "full slice": lambda t: t[..., :],
    "widened": lambda t: t.float(),
}
NORMS = {
    "llama": llama_norm,
    "olmo": lambda x, w, eps: (w * unit_rms(x, eps)).to(x.dtype),
    "gemma": lambda x, w, eps: (unit_rms(x, eps) * (1 + w.float())).to(x.dtype),
    "functional": lambda x, w, eps: F.rms_norm(x, x.shape[-1:], w.to(x.dtype), eps),
}
CONSUMERS = {
    "plain": lambda y: y,
    "pointwise": lambda y: y * 2,
    "transposed": lambda y: y.transpose(0, -1).contiguous(),
    "last token": lambda y: y[-1:].clone(),
    "pad": lambda y: F.pad(y, (0, 40)),
    "token": per_token,
    "group": lambda y: per_group(y, 64),
}
glue = st.lists(st.sampled_from(sorted(GLUE)), max_size=3)


def through(names, tensor):
    for name in names:
        tensor = GLUE[name](tensor)
    return tensor


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    width=st.sampled_from([128, 192]),  # at 64, the two quantizers would be one
    eps=st.sampled_from([1e-6, 1e-2]),
    add=st.sampled_from([None, "left", "right"]),
    keep_sum=st.booleans(),
    before=glue,
    norm=st.sampled_from(sorted(NORMS)),
    consumers=st.lists(st.tuples(glue, st.sampled_from(sorted(CONSUMERS))), min_size=1, max_size=4),
    dynamic=st.booleans(),
)
def test_every_graph_fuses_and_matches_eager(
    dtype, width, eps, add, keep_sum, before, norm, consumers, dynamic
):
    def fn(x, residual, weight):
        total = x if add is None else residual + x if add == "left" else x + residual
        viewed = through(before, total)
        y = NORMS[norm](viewed, weight, eps)
        return [CONSUMERS[name](through(views, y)) for views, name in consumers], [
            viewed * 3
        ] if keep_sum else []

    torch.compiler.reset()
    torch.manual_seed(0)
    x, residual = randn(2, 5, width, dtype=dtype), randn(2, 5, width, dtype=dtype)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(residual, 1)
    rewriter = rewrite(fn, x, residual, randn(width, dtype=dtype), dynamic=None)

    names = {name for _, name in consumers}
    expected = {"rms_norm"} | {
        part
        for part, there in (("add", add), ("pad", "pad" in names), ("quant", names & {"token", "group"}))
        if there
    }
    assert set(rewriter.sites[0].parts) == expected
    assert [(site.status, site.check) for site in rewriter.sites] == [("fused", "passed")] * (
        1 + (names >= {"token", "group"})
    )
    assert rewriter.count("rsqrt") == rewriter.count("amax") == rewriter.count("constant_pad") == 0
