"""The parts of `fusewright bench fusions` and `startup` that need no card."""

import pytest

import fusewright as fw
from fusewright.bench import startup
from fusewright.bench.fusions import switches_in_use
from fusewright.errors import BenchmarkError
from fusewright.reporting.site import Site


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
