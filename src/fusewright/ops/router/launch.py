"""The launcher of the routing kernel."""

from torch import Tensor

from fusewright.ops.launch import constants, contiguous, dense_rows, launch_options, on_device, power_of_two
from fusewright.ops.router.kernel import route_kernel
from fusewright.ops.router.spec import RouteSpec
from fusewright.target import Target


def run_route(spec: RouteSpec, target: Target, logits: Tensor, bias: Tensor | None) -> list[Tensor]:
    outputs = spec.allocate(logits)
    tokens, experts = logits.shape
    if tokens == 0:
        return outputs
    rows = 1 if target.is_gpu else 64  # the interpreter's cost is per program
    span = max(power_of_two(experts), target.wave_size)
    choice = vars(spec) | {"scale": float(spec.scale)}
    op = constants(experts=experts, span=span, rows=rows, overlap=target.overlaps_launches, **choice)
    logits, options = dense_rows(logits), launch_options(target, 1)
    grid = (-(-tokens // rows),)
    with on_device(logits):
        route_kernel[grid](logits, contiguous(bias), *outputs, tokens, logits.stride(0), op, **options)
    return outputs
