"""`sample`, which the generate loop calls in place of Transformers' processors and draw."""

from collections.abc import Iterator

import torch

from fusewright.ops.inputs import BF16, Example, Examples, Noise, SpecAndOperands
from fusewright.ops.op import Op
from fusewright.ops.sample.spec import SampleSpec, Settings

_SETTINGS = (
    Settings(1.3, 0.7, 20, 0.8),
    Settings(3.0, 4.0, 3),
    Settings(1.0, 3.0, 0, 0.3),
    Settings(min_p=0.5),
)


def sample_inputs(like: torch.Tensor, *, draws: bool, penalizes: bool) -> Iterator[SpecAndOperands]:
    """For logits `like` these. Each filter changes some row's token, and ties are common."""
    noise, sizes = Noise(0), (8, like.shape[1])
    logits = (noise.normal(sizes) * 16).round().div(8).to(like)
    exponential = torch.special.log_ndtr(noise.normal(sizes)).neg().to(like.device) if draws else None
    seen = (noise.normal(sizes) > 0).to(like.device) if penalizes else None
    for settings in _SETTINGS:
        yield SampleSpec(), (logits, exponential, seen, like.new_tensor(settings, dtype=torch.float32))


def _examples(make: Examples) -> dict[str, Example]:
    like = torch.empty(0, 10 * make.width, dtype=BF16, device=make.device)
    return {"sample": lambda: next(sample_inputs(like, draws=True, penalizes=True))}


SAMPLE = Op(SampleSpec, "run_sample", None, _examples)
