"""The launcher of the routing kernel."""

from typing import NamedTuple

from torch import Tensor

from fusewright.ops.launch import dense_rows, launch_options, on_device, power_of_two
from fusewright.ops.router.kernel import route_kernel
from fusewright.ops.router.spec import RouteSpec
from fusewright.target import Target


class _Op(NamedTuple):
    experts: int
    span: int
    rows: int
    k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    overlap: bool


def run_route(spec: RouteSpec, target: Target, logits: Tensor, bias: Tensor | None) -> list[Tensor]:
    outputs = spec.allocate(logits)
    tokens, experts = logits.shape
    if tokens == 0:
        return outputs
    rows = 1 if target.is_gpu else 64  # the interpreter's cost is per program
    choice = (spec.k, spec.scoring, spec.renormalize, spec.groups, spec.top_groups, float(spec.scale))
    op = _Op(experts, max(power_of_two(experts), target.wave_size), rows, *choice, target.overlaps_launches)
    logits = dense_rows(logits)
    with on_device(logits):
        route_kernel[(-(-tokens // rows),)](
            logits,
            None if bias is None else bias.contiguous(),
            *outputs,
            tokens,
            logits.stride(0),
            op,
            **launch_options(target, 1),
        )
    return outputs
