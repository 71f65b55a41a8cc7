"""A router's choice of experts, from its logits."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.spec import Spec, on_one_device, working_dtype


@dataclass(frozen=True)
class RouteSpec(Spec):
    """The `k` best experts of each token, best first, and their scores times `scale`, computed in fp32.

    `bias` is added to the scores for choosing only. With `groups`, experts are chosen from the `top_groups`
    groups whose two best sum highest. A tie goes to the lower index, and NaN counts as the worst score.
    A renormalized softmax equals a softmax after top-k.
    """

    op = "route"
    operands = "Tensor logits, Tensor? bias"

    k: int
    dtype: torch.dtype = torch.float32
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("weights", "ids")

    def validate(self, logits: Tensor, bias: Tensor | None) -> None:
        on_one_device(logits=[logits], bias=[bias])
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"scoring must be 'softmax' or 'sigmoid', not {self.scoring!r}")
        if logits.dim() != 2 or logits.dtype not in FLOAT_DTYPES or self.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"logits is {logits.dtype} {list(logits.shape)}, not floats of [tokens, experts]"
            )
        experts = logits.shape[1]
        if bias is not None and bias.shape != (experts,):
            raise ValueError(f"bias has shape {list(bias.shape)}, but there are {experts} experts")
        if not 0 < self.top_groups <= self.groups or experts % self.groups or 1 < experts == self.groups:
            raise ValueError(f"{experts} experts cannot give {self.top_groups} of {self.groups} equal groups")
        if not 0 < self.k <= experts // self.groups * self.top_groups:
            raise ValueError(
                f"k is {self.k}, but {experts // self.groups * self.top_groups} experts can be chosen"
            )

    def allocate(self, logits: Tensor, *_: Tensor | None) -> list[Tensor]:
        return [
            logits.new_empty([logits.shape[0], self.k], dtype=dtype) for dtype in (self.dtype, torch.int64)
        ]

    def reference(self, logits: Tensor, bias: Tensor | None) -> list[Tensor]:
        wide, dtype = working_dtype(logits, self.dtype)
        logits = logits.to(wide)
        scores = logits.softmax(1) if self.scoring == "softmax" else logits.sigmoid()
        merit = scores if bias is None else scores + bias
        if self.top_groups < self.groups:
            grouped = _finite(merit).unflatten(1, (self.groups, -1))
            kept = _best(_finite(grouped.topk(2).values.sum(2)), self.top_groups)
            allowed = torch.zeros_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, kept, True)
            merit = grouped.masked_fill(~allowed[:, :, None], -torch.inf).flatten(1)
        else:  # scores may saturate where logits still differ
            merit = _finite(logits if bias is None else merit)
        ids = _best(merit, self.k)
        weights = scores.gather(1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return [(weights * self.scale).to(dtype), ids]


def _finite(merit: Tensor) -> Tensor:
    return merit.nan_to_num(-1e38).clamp(-1e38, 1e38)


def _best(merit: Tensor, count: int) -> Tensor:
    return merit.sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()
