"""Whether a contender's logits are near enough to eager's for its time to count."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.bench.workloads import Runner, Workload
from fusewright.definitions.base import relative_error
from fusewright.errors import BenchmarkError


def rounding_error(model: Any, work: Workload, truth: Tensor) -> float:
    """How far the eager model's own logits move when each embedded value moves by one step of its type.

    With random weights, one flipped route flips others in later layers, so this grows with depth.
    """

    def nudged(_module: Any, _args: Any, embedded: Tensor) -> Tensor:
        return torch.nextafter(embedded, embedded.flip(-1))

    with model.get_input_embeddings().register_forward_hook(nudged):
        return relative_error(work.start(model, Runner(graphs=False)).logits, truth)


def require_close(
    ours: dict[str, Any], others: Sequence[dict[str, Any]], *, routes: bool, rounding: float = 0.0
) -> None:
    """`rounding` is the yardstick where the others give none: in `generate()`, their prefill is eager's."""
    slack = 0.3 if routes else 0.02  # rounding may send a token to another expert
    if not ours["logit_error"] <= max(rounding, *(2 * row["logit_error"] for row in others)) + slack:
        raise BenchmarkError(f"the optimised model's logits are off by {ours['logit_error']:.1%}")
