"""The launcher of the gated norm's kernel."""

from torch import Tensor

from fusewright.ops.gated_norm.kernel import gated_norm_kernel
from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.launch import constants, dense_rows, launch_options, on_device, power_of_two
from fusewright.target import Target

_TILE = 2048  # values in a program, unless one group has more


def run_gated_norm(
    spec: GatedNormSpec, target: Target, x: Tensor, gate: Tensor, weight: Tensor
) -> list[Tensor]:
    (out,), count, span = spec.allocate(x), x.numel() // spec.group, power_of_two(spec.group)
    if count == 0:
        return [out]
    gate = dense_rows(gate.reshape(-1, gate.shape[-1]))
    groups = {"gate_groups": gate.shape[1] // spec.group, "weight_groups": len(weight) // spec.group}
    op = constants(**groups, span=span, rows=max(_TILE // span, 1), overlap=target.overlaps_launches)
    tensors, options = (
        (x.contiguous(), gate, weight.contiguous(), out),
        launch_options(target, 4 if span <= _TILE else 8),
    )
    with on_device(x):
        gated_norm_kernel[(-(-count // op.rows),)](
            *tensors, gate.stride(0), count, op, constants(**vars(spec)), **options
        )
    return [out]
