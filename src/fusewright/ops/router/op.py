"""`route`: the choice of experts."""

import torch
from torch import Tensor

from fusewright.ops.dispatch import ProviderLike
from fusewright.ops.op import Op
from fusewright.ops.router import inputs
from fusewright.ops.router.spec import RouteSpec
from fusewright.ops.traced import Traced

ROUTE = Traced(RouteSpec)


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    out_dtype: torch.dtype = torch.float32,
    provider: ProviderLike = None,
) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's `k` best experts, from `[tokens, experts]` logits.

    `scoring` is "softmax" or "sigmoid"; a softmax after top-k is `renormalize=True`. `bias` shifts the scores
    for choosing only. With `groups`, only the `top_groups` groups whose two best sum highest take part.
    """
    spec = RouteSpec(k, out_dtype, scoring, renormalize, groups, top_groups, scale)  # type: ignore[arg-type]
    return tuple(ROUTE(spec, (logits, bias), provider))


ROUTER = Op(RouteSpec, "run_route", inputs.route_inputs, inputs.examples, traced=ROUTE)
