import pytest
import torch

import fusewright as fw
from tests.support import smollm
from tests.support.graphs import TRITON
from tests.support.marks import slow
from tests.support.models import sites_with
from tests.support.numerics import relative_error


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.parametrize("cut", [{"num_hidden_layers": 2}, slow({})], ids=["two layers", "full depth"])
def test_logits_are_as_accurate_as_the_unmodified_model_s(cut):
    ids = smollm.encode("Tom has 3 apples and buys 4 more. How many does he have?")
    exact, model = smollm.load(torch.float32, **cut)(ids).logits, smollm.load(**cut)
    unmodified = relative_error(model(ids).logits, exact)
    optimized = relative_error(fw.optimize(model, TRITON)(ids, use_cache=False).logits, exact)
    print(f"error against fp32: unmodified {unmodified:.5f}, optimized {optimized:.5f}")

    report, layers = fw.report(model), model.config.num_hidden_layers
    for part, count in {
        "rms_norm": 2 * layers + 1,
        "linear": 7 * layers + 1,
        "rope": layers,
        "attention": layers,
    }.items():
        outcomes = [(site.status, site.provider, site.check) for site in sites_with(report, part)]
        assert outcomes == [("fused", "triton", "passed")] * count
    assert optimized <= 1.5 * unmodified
