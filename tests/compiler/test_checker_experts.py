"""Wrong experts and routers are caught, and our own pass in every format."""

from dataclasses import replace

import pytest
import torch

import fusewright as fw
from fusewright.ops.experts.spec import MoeSpec
from fusewright.ops.router.spec import RouteSpec
from tests.support.environment import DEVICE
from tests.support.experts import Layer
from tests.support.graphs import TRITON
from tests.support.numerics import randn
from tests.support.providers import Custom, changing, run_reference, with_spec


def experts(kind="float", tokens=3):
    layer = Layer(kind, 4, 256, 128, bias=True)
    table = torch.tensor([-1, 0, 1, 2, 3, -1], device=DEVICE)
    options = layer.options | {"activation": "swigluoai", "expert_map": table}
    return lambda x, shares, ids: fw.ops.moe(x, *layer.weights, shares, ids, **options), *layer.inputs(tokens)


def routing():
    options = {"scoring": "sigmoid", "renormalize": True, "groups": 4, "top_groups": 2, "scale": 2.5}
    return lambda logits, bias: fw.ops.route(logits, 4, bias=bias, **options), randn(3, 32), randn(32)


def site_of(case, config):
    (site,) = [site for site in fw.explain(*case, config=config).sites if {"moe", "route"} & set(site.parts)]
    return site


@pytest.mark.parametrize(
    ("case", "kind", "mutant"),
    [
        (experts, MoeSpec, with_spec(lambda spec: replace(spec, interleaved=True))),
        (experts, MoeSpec, with_spec(lambda spec: replace(spec, weight_on_input=True))),
        (experts, MoeSpec, with_spec(lambda spec: replace(spec, gate=replace(spec.gate, limit=None)))),
        (experts, MoeSpec, changing(3, lambda ids: ids.clamp(0, 4))),
        (experts, MoeSpec, changing(4, lambda table: (table >= 0).int())),
        (experts, MoeSpec, changing(14, lambda bias: None)),
        (lambda: experts("fp8 block"), MoeSpec, changing(7, lambda scale: scale.mT)),
        (lambda: experts("int4 group zero"), MoeSpec, changing(8, lambda zero: None)),
        (lambda: experts("mxfp4"), MoeSpec, changing(11, lambda packed: packed << 4 | packed >> 4)),
        (routing, RouteSpec, changing(1, lambda bias: None)),
        (routing, RouteSpec, with_spec(lambda spec: replace(spec, top_groups=4))),
        (routing, RouteSpec, with_spec(lambda spec: replace(spec, renormalize=False))),
    ],
)
def test_mutants_pass_the_site_on(case, kind, mutant):
    providers = Custom("wrong", mutant, kind=kind), Custom("right", run_reference, kind=kind)
    with pytest.warns(fw.FusionWarning, match="'wrong'"):
        site = site_of(case(), fw.Config(providers=providers))
    assert (site.provider, site.check) == ("right", "passed")
    (rejected,) = site.rejected_providers
    assert rejected.reason.code == "check_failed" and "raised" not in rejected.reason.message


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("fp8 block", 3), ("fp8 tensor", 1), ("w8a8 channel", 3), ("int4 group zero", 1), ("mxfp4", 3)],
)
def test_our_kernels_pass(kind, tokens):
    site = site_of(experts(kind, tokens), TRITON)
    assert (site.provider, site.check) == ("triton", "passed")


def test_a_gpu_without_fp8_declines_and_names_the_argument():
    site = site_of(experts("fp8 channel"), {"target": "a100"})
    assert site.status == "declined"
    assert site.rejected_providers[0].reason.message.startswith("w_gate_up is float8")
