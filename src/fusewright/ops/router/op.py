"""`route`: the choice of experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ops.dispatch import ProviderLike, dispatch, is_traced, needs_gradients
from fusewright.ops.op import Op
from fusewright.ops.router import inputs
from fusewright.ops.router.spec import RouteSpec
from fusewright.ops.traced import Traced


def route_call(*arguments: Any) -> tuple[RouteSpec, tuple[Any, ...]]:
    return RouteSpec(*arguments[2:]), arguments[:2]


TRACED = Traced(
    "route",
    f"({RouteSpec.operands}, int k, ScalarType dtype, str scoring, bool renormalize, "
    "int groups, int top_groups, float scale) -> Tensor[]",
    route_call,
    lambda spec, _, *operands: spec.reference(*operands),
)
ROUTE = TRACED.op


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
    return run_route(spec, logits, bias, provider)


def run_route(
    spec: RouteSpec, logits: Tensor, bias: Tensor | None, provider: ProviderLike = None
) -> tuple[Tensor, Tensor]:
    if is_traced() and not needs_gradients((logits, bias)):
        choice = (spec.scoring, spec.renormalize, spec.groups, spec.top_groups, spec.scale)
        weights, ids = ROUTE(logits, bias, spec.k, spec.dtype, *choice)
    else:
        weights, ids = dispatch(spec, (logits, bias), provider)
    return weights, ids


ROUTER = Op(
    RouteSpec,
    "fusewright.ops.router.launch:run_route",
    inputs.route_inputs,
    inputs.examples,
    matchers=lambda config, _: {30: partial(TRACED.match, config)},
    traced=TRACED,
)
