"""Test inputs for routing."""

from collections.abc import Iterator
from functools import partial

from fusewright.graph.nodes import value
from fusewright.ops.inputs import (
    FP32,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    in_layout_of,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.router.spec import RouteSpec


def route_inputs(region: Region) -> Iterator[CheckCase]:
    logits, bias = region.operands
    noise, experts = Noise(0), traced_shape(logits)[1]
    rows = noise.normal([8, experts]) * 2
    rows[1], rows[2] = rows[1].round(), 0.0  # ties
    tensors = {logits: in_layout_of(value(logits), rows)}
    if bias is not None:
        tensors[bias] = in_layout_of(value(bias), noise.normal([experts]) / 4)
    yield CheckCase.of(region, tensors, 0)


def examples(make: Examples) -> dict[str, Example]:
    return {
        "route, softmax": partial(_example, make, RouteSpec(8, renormalize=True), False),
        "route, groups": partial(_example, make, RouteSpec(8, FP32, "sigmoid", True, 8, 4), True),
    }


def _example(make: Examples, spec: RouteSpec, biased: bool) -> SpecAndOperands:
    return spec, (make.normal(make.tokens, 128), make.normal(128, dtype=FP32, spread=0.1) if biased else None)
