"""Test inputs for the gated norm."""

import math
from collections.abc import Iterator
from functools import partial

from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.inputs import (
    BF16,
    ROW_KINDS,
    CheckCase,
    Example,
    Examples,
    Noise,
    Rows,
    SpecAndOperands,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region


def gated_norm_inputs(region: Region) -> Iterator[CheckCase]:
    assert isinstance(region.spec, GatedNormSpec)
    (x, gate, weight), noise = region.operands, Noise(0)
    tokens = min(math.prod(traced_shape(node)[:-1]) for node in (x, gate))
    rows = Rows(tokens, min(tokens, 2 * ROW_KINDS))
    data = {
        x: noise.hard_rows(rows.resize(traced_shape(x)), math.sqrt(region.spec.eps), 0),
        gate: noise.normal(rows.resize(traced_shape(gate))) * 2,
        weight: noise.weight(traced_shape(weight)),
    }
    yield CheckCase.of(region, laid_out(data), 0, rows)


def examples(make: Examples) -> dict[str, Example]:
    return {
        "gated norm, by head": partial(_example, make, GatedNormSpec(1e-6, 128)),
        "gated norm, gate first": partial(_example, make, GatedNormSpec(1e-5, make.width, True)),
    }


def _example(make: Examples, spec: GatedNormSpec) -> SpecAndOperands:
    x, gate = (make.normal(make.tokens, make.width) for _ in range(2))
    return spec, (x, gate, make.scales(make.width, dtype=BF16))
