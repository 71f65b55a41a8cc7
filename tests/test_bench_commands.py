"""The parts of `fusewright bench model`, `fusions` and `startup` that need no card."""

import math

import pytest
import torch

import fusewright as fw
from fusewright.bench import startup
from fusewright.bench.agreement import require_close, rounding_error
from fusewright.bench.fusions import switches_in_use
from fusewright.bench.workloads import WORKLOADS, Runner
from fusewright.errors import BenchmarkError
from fusewright.reporting.site import Site
from tests.support.models import tiny_model


@pytest.mark.parametrize("name", WORKLOADS)
@torch.no_grad()
def test_the_rounding_error_is_of_the_types_size_and_leaves_the_model_as_it_was(name):
    model, work = tiny_model("gpt_oss", dtype=torch.float32), WORKLOADS[name](2, 8, 2)
    truth = work.start(model, Runner(graphs=False)).logits
    assert 0 < rounding_error(model, work, truth) < 1e-4
    assert torch.equal(work.start(model, Runner(graphs=False)).logits, truth)


def test_a_routed_model_may_differ_as_its_own_rounding_does_but_not_as_unrelated_logits_do():
    eager = [{"logit_error": 0.0}]
    require_close({"logit_error": 0.6}, eager, routes=True, rounding=0.5)
    for error, rounding in [(0.6, 0.01), (1.0, 0.5), (math.sqrt(2), 0.5), (math.nan, 0.5)]:
        with pytest.raises(BenchmarkError, match="logits are off"):
            require_close({"logit_error": error}, eager, routes=True, rounding=rounding)


def test_only_the_switches_that_fused_something_are_tried():
    def site(status, *parts):
        return Site(id="/".join(parts), graph="decode", status=status, parts=parts)

    sites = [site("fused", "add", "rms_norm"), site("fused", "merge"), site("declined", "attention")]
    assert switches_in_use(fw.Report("h100", {}, sites)) == [
        "fuse_norm",
        "fuse_add_norm",
        "merge_projections",
    ]


@pytest.mark.slow
def test_a_start_that_fails_is_an_error_and_no_time():
    with pytest.raises(BenchmarkError, match=r"torch\.compile failed"):
        next(startup.run(object, fw.Config(), None))
