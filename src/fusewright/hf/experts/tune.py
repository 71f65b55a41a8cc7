"""Tunes the experts' kernels at a model's own shapes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fusewright.hf.experts.adapters import adapted_experts
from fusewright.target import detect_target

if TYPE_CHECKING:
    from fusewright.ops.experts.tuner import Tuned

TOKEN_COUNTS = (1, 8, 32, 128, 512, 2048)


def tune_experts(
    model: nn.Module, token_counts: Sequence[int] = TOKEN_COUNTS, *, again: bool = False
) -> Iterator[tuple[int, "Tuned"]]:
    """Each distinct layer on a GPU, at each token count. Without `again`, what is stored is not measured."""
    seen = set()
    for spec, given in adapted_experts(model):
        target = detect_target(given.x.device)
        if not target.is_gpu:
            continue
        from fusewright.ops.experts.launch import problem_of
        from fusewright.ops.experts.tuner import random_calls, tune
        from fusewright.ops.experts.tuning import stored_config

        if (layer := (problem_of(spec, given), target)) in seen:
            continue
        seen.add(layer)
        for tokens in token_counts:
            calls = random_calls(given, tokens)
            if again or stored_config(problem_of(spec, calls[0]), target) is None:
                with torch.no_grad(), torch.cuda.device(given.x.device):
                    tuned = tune(spec, target, calls)
                yield tokens, tuned
