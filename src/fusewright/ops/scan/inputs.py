"""Test inputs for the scan."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.inputs import (
    BF16,
    FP32,
    CheckCase,
    Example,
    Examples,
    Noise,
    SpecAndOperands,
    capped_shape,
    laid_out,
    traced_shape,
)
from fusewright.ops.region import Region
from fusewright.ops.scan.spec import ScanOperands, ScanSpec

_TOKENS = 150  # two chunks and a part
_SLOTS = 6


def scan_inputs(region: Region) -> Iterator[CheckCase]:
    """Decay is slow, so that the first state and every token still show in the last."""
    assert isinstance(region.spec, ScanSpec)
    spec, noise = region.spec, Noise(0)
    given: Any = ScanOperands(*region.operands)
    has_history = len(traced_shape(given.state)) == 5
    slots = capped_shape(given.state, {0: _SLOTS})[:1] if has_history else []
    # A norm's region holds reshapes.
    limits = {} if spec.norm else {0: 2, 1: max(slots[0] - 1, 2) if slots else _TOKENS}

    def normal(node: Any) -> torch.Tensor:
        return noise.normal(capped_shape(node, limits))

    data = {
        node: noise.weight(traced_shape(node))
        for node in (given.dt_bias, given.skip, given.norm_weight)
        if node
    }
    data |= {node: normal(node) for node in (given.q, given.k, given.v, given.gate) if node}
    if not spec.l2_norm:
        data[given.k] = F.normalize(data[given.k], dim=-1)
    data[given.dt] = normal(given.dt) - 1 if spec.softplus else normal(given.dt).sigmoid()
    if given.rate is None:
        data[given.dt] /= -64
    else:
        logs = noise.normal(traced_shape(given.rate)) / 2 - 4
        data[given.rate] = logs if spec.log_rate else -logs.exp()
    if given.beta is not None:
        data[given.beta] = normal(given.beta) if spec.beta_logits else normal(given.beta).sigmoid()
    if given.real is not None:
        data[given.real] = torch.tensor([2 if slots else max(data[given.v].shape[1] - 7, 1)], device="cpu")
    data[given.state] = noise.normal([*slots, len(data[given.v]), *traced_shape(given.state)[-3:]]) / 4
    yield CheckCase.of(region, laid_out(data), 0)


def examples(make: Examples) -> dict[str, Example]:
    return {
        f"{name}, {phase}": partial(example, make, tokens)
        for name, example in (("gated delta rule", delta_example), ("Mamba-2", mamba_example))
        for phase, tokens in (("decode", 1), ("prefill", 70))
    } | {"gated delta rule, a draft": partial(_draft_example, make)}


def _draft_example(make: Examples) -> SpecAndOperands:
    spec, (*operands, _, state) = delta_example(make, 3)
    assert state is not None
    return spec, (*operands, torch.tensor([2], device=make.device), make.normal(4, *state.shape, dtype=FP32))


def delta_example(make: Examples, tokens: int) -> SpecAndOperands:
    heads, norm = 2 * make.heads, GatedNormSpec(1e-6, 128) if tokens == 1 else None
    spec = ScanSpec(128**-0.5, True, True, log_rate=True, beta_logits=True, norm=norm)
    q, k, v = (make.normal(1, tokens, own, 128) for own in (make.heads, make.heads, heads))
    gates = (
        make.normal(1, tokens, heads),
        make.normal(1, tokens, heads),
        make.normal(heads) - 4,
        make.normal(heads),
    )
    gating = (make.normal(1, 1, heads * 128), make.scales(128, dtype=BF16)) if norm else (None, None)
    return spec, (q, k, v, *gates, None, *gating, None, make.normal(1, heads, 128, 128, dtype=FP32))


def mamba_example(make: Examples, tokens: int) -> SpecAndOperands:
    heads, spec = 2 * make.heads, ScanSpec(softplus=True, step_min=0.1, transposed=True)
    q, k = (make.normal(1, tokens, 1, 128, spread=0.1) for _ in range(2))
    v, dt, state = (
        make.normal(1, tokens, heads, 64),
        make.normal(1, tokens, heads),
        make.normal(1, heads, 64, 128, dtype=FP32),
    )
    by_head = (-make.scales(heads, typical=0.02), make.normal(heads), make.normal(heads))
    real = torch.tensor([max(tokens - 3, 1)], device=make.device)
    return spec, (q, k, v, dt, None, *by_head, None, None, real, state)
