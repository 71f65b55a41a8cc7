"""Wrong GEMMs on packed weights are caught, and siblings share one launch with their gate."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops.packed.op import packed_linear
from fusewright.ops.packed.spec import PackedLinearSpec
from tests.kernels.test_packed import problem
from tests.support.graphs import TRITON
from tests.support.providers import Custom, changing, run_reference


def site_of(kind, config):
    spec, (x, order, *lists), _ = problem(kind, 3, [32, 32], 256, ordered=True)
    gate, up = spec.unpack(*lists)
    report = fw.explain(
        lambda x: F.silu(packed_linear(x, gate, order)) * packed_linear(x, up, order), x, config=config
    )
    assert [site.parts for site in report.sites] == [("linear", "swiglu")] * 2
    return report.sites[0]


def each(index, change):
    return changing(index, lambda tensors: [change(tensor) for tensor in tensors])


@pytest.mark.parametrize(
    ("kind", "mutant"),
    [
        ("int4 group zero", changing(1, lambda order: None)),
        ("int4 group zero", each(2, lambda weight: weight << 4 | weight >> 4)),
        ("int4 group zero", each(3, lambda scale: scale.roll(1, 1))),
        ("int4 group zero", each(4, lambda zero: zero + 1)),
        ("nvfp4", changing(2, lambda weights: weights[::-1])),
        ("nvfp4", each(6, torch.reciprocal)),
    ],
)
def test_mutants_pass_the_site_on(kind, mutant):
    providers = [Custom(*own, kind=PackedLinearSpec) for own in (("wrong", mutant), ("right", run_reference))]
    with pytest.warns(fw.FusionWarning, match="'wrong'"):
        site = site_of(kind, fw.Config(providers=tuple(providers)))
    assert (site.provider, site.check) == ("right", "passed")
    assert "raised" not in site.rejected_providers[0].reason.message


def test_our_kernel_passes_with_the_gate_fused():
    site = site_of("int4 group zero", TRITON)
    assert (site.parts, site.provider, site.check) == (("linear", "swiglu"), "triton", "passed")
