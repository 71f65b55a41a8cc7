"""The parts of `fusewright bench model`, `fusions` and `startup` that need no GPU."""

import contextlib
import math
from functools import partial

import pytest

import fusewright as fw
from fusewright.compiler.fusion_pass import switches_in_use
from fusewright.errors import BenchmarkError
from fusewright.reporting.site import Site
from fusewright.tools.bench import startup
from fusewright.tools.bench.agreement import Truth, require_close
from fusewright.tools.bench.workloads import WORKLOADS, Runner
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_model


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.parametrize("name", WORKLOADS)
def test_experts_are_held_to_the_dense_bound_on_eager_s_routes(name):
    def error(change):
        model = fw.optimize(tiny_model("qwen3_moe", num_hidden_layers=1), FAST_KERNELS)
        change(model.model.layers[0].mlp)
        with contextlib.nullcontext() if name == "prefill" else model.forward.uncompiled():
            return {"logit_error": truth.error(model, work, Runner(), truth.logits)}

    work, eager = WORKLOADS[name](2, 8, 2), [{"logit_error": 0.0}]
    truth = Truth.of(tiny_model("qwen3_moe", num_hidden_layers=1), work)
    require_close(error(lambda mlp: mlp.gate.weight.neg_()), eager)
    wrong = error(lambda mlp: mlp.experts.down_proj.mul_(1.2))
    assert wrong["logit_error"] < 0.3
    for row in (wrong, {"logit_error": math.nan}):
        with pytest.raises(BenchmarkError, match="logits are off"):
            require_close(row, eager)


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


@pytest.mark.slow
def test_a_start_is_timed_to_the_first_token_and_to_decoding():
    for row in startup.run(partial(tiny_model, max_position_embeddings=1024), fw.Config(), None):
        for start in ("cold", "warm"):
            assert 0 < row[f"{start}_first_token_seconds"] < row[f"{start}_seconds"]
