"""Test inputs for the convolution. Its region holds no reshape, so any sizes will do."""

from collections.abc import Iterator
from functools import partial

from fusewright.ops.conv.spec import ConvSpec
from fusewright.ops.inputs import CheckCase, Example, Examples, Noise, SpecAndOperands, capped_shape, laid_out
from fusewright.ops.region import Region


def conv_inputs(region: Region) -> Iterator[CheckCase]:
    x, weight, bias, state = region.operands
    limits = {x: {0: 2, 1: 37}, weight: {}, bias: {}, state: {0: 2}}
    noise = Noise(0)
    data = {node: noise.normal(capped_shape(node, own)) for node, own in limits.items() if node is not None}
    yield CheckCase.of(region, laid_out(data), 0)


def examples(make: Examples) -> dict[str, Example]:
    return {"conv, decode": partial(_example, make, 1), "conv, prefill": partial(_example, make, 37)}


def _example(make: Examples, tokens: int) -> SpecAndOperands:
    x, weight, state = (
        make.normal(2, tokens, make.width),
        make.normal(make.width, 4),
        make.normal(2, make.width, 4),
    )
    return ConvSpec(silu=True), (x, weight, make.normal(make.width), state)
