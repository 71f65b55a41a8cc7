"""The launcher of the sampling kernels."""

import torch
from torch import Tensor

from fusewright.ops.launch import ASSERTING, constants, contiguous, launch_options, on_device, power_of_two
from fusewright.ops.sample.kernel import lanes_kernel, sample_kernel
from fusewright.ops.sample.spec import SampleSpec
from fusewright.target import Target

_MOST_LANES, _TILE = 4096, 4096


def run_sample(
    spec: SampleSpec,
    target: Target,
    logits: Tensor,
    noise: Tensor | None,
    seen: Tensor | None,
    settings: Tensor,
) -> list[Tensor]:
    (out,), (batch, vocabulary) = spec.allocate(logits), logits.shape
    depth = power_of_two(-(-vocabulary // _MOST_LANES))
    lanes = -(-vocabulary // depth)
    span = power_of_two(lanes)
    # The interpreter's cost is per step.
    block = min(span, max(_TILE // depth, 1) if target.is_gpu else span // 4 or 1)
    sizes = {"vocabulary": vocabulary, "depth": depth, "lanes": lanes, "span": span, "block": block}
    op = constants(**sizes, overlap=target.overlaps_launches)
    given = [
        contiguous(own) for own in (logits, noise, None if seen is None else seen.view(torch.uint8), settings)
    ]
    given += [
        logits.new_empty(batch, rows, span, dtype=own) for rows, own in ((3, torch.float32), (2, torch.int32))
    ]
    with on_device(logits):
        lanes_kernel[batch, span // block](*given, op, **launch_options(target, 512 // target.wave_size))
        sample_kernel[(batch,)](
            *given, out, op, **ASSERTING | launch_options(target, 512 // target.wave_size)
        )
    return [out]
