"""A repetition penalty, temperature, top-k, top-p, min-p and the draw, as Transformers has them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.spec import Spec, on_one_device


class Settings(NamedTuple):
    """The defaults change nothing. They are an operand, so that one kernel and one graph serve all."""

    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class SampleSpec(Spec):
    """For each row of `logits`, the token with the largest probability over its exponential `noise`.

    That is `torch.multinomial`'s draw. Without `noise` it is the likeliest token. Those that were `seen` are
    penalized. Top-k keeps all that tie with the last, and top-p drops the lower ids of a tie first.
    """

    op = "sample"
    operands = "Tensor logits, Tensor? noise, Tensor? seen, Tensor settings"
    reduces = False

    def validate(self, logits: Tensor, noise: Tensor | None, seen: Tensor | None, settings: Tensor) -> None:
        on_one_device(logits=[logits], noise=[noise], seen=[seen], settings=[settings])
        if logits.dim() != 2 or logits.dtype not in FLOAT_DTYPES:
            raise ValueError(f"logits must be floats of [batch, vocabulary], not {list(logits.shape)}")
        for name, given, dtype, shape in (
            ("noise", noise, torch.float32, logits.shape),
            ("seen", seen, torch.bool, logits.shape),
            ("settings", settings, torch.float32, (len(Settings()),)),
        ):
            if given is not None and (given.dtype, given.shape) != (dtype, shape):
                raise ValueError(f"{name} must be {dtype} {list(shape)}")

    def allocate(self, logits: Tensor, *_: Any) -> list[Tensor]:
        return [logits.new_empty([logits.shape[0], 1], dtype=torch.int64)]

    def reference(
        self, logits: Tensor, noise: Tensor | None, seen: Tensor | None, settings: Tensor
    ) -> list[Tensor]:
        scores, (penalty, temperature, top_k, top_p, min_p) = logits.float(), settings.unbind()
        if seen is not None:
            scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        if noise is None:
            return [scores.argmax(1, keepdim=True)]
        rising, order = (scores / temperature).sort(dim=1, stable=True)
        last = (scores.shape[1] - top_k.long()).clamp_min(0) % scores.shape[1]
        weights = rising.masked_fill(rising < rising.index_select(1, last[None]), -math.inf).softmax(1)
        kept = (weights.cumsum(1) > 1 - top_p) & (weights >= min_p * weights[:, -1:])
        kept[:, -1].fill_(True)
        return [(weights.scatter(1, order, weights * kept) / noise).argmax(1, keepdim=True)]
