"""The launcher of the convolution kernel."""

from typing import Any

from torch import Tensor

from fusewright.ops.conv.kernel import conv_kernel
from fusewright.ops.conv.spec import ConvSpec
from fusewright.ops.launch import constants, contiguous, dense_rows, launch_options, on_device, power_of_two
from fusewright.target import Target


def run_conv(spec: ConvSpec, target: Target, x: Tensor, *operands: Any) -> list[Tensor]:
    (weight, bias, state), (out,) = operands, spec.allocate(x)
    if out.numel() == 0:
        return [out]
    (batch, count, channels), taps, length = x.shape, weight.shape[1], state.shape[2]
    tokens = 1 if count == 1 else max(16, power_of_two(taps))
    sizes = {"channels": channels, "taps": taps, "length": length, "span": power_of_two(length)}
    op = constants(**sizes, tokens=tokens, block=128, silu=spec.silu, overlap=target.overlaps_launches)
    x, grid = dense_rows(x), (batch * -(-count // tokens), -(-channels // op.block))
    tensors = (x, weight.contiguous(), contiguous(bias), state, out)
    with on_device(x):
        conv_kernel[grid](*tensors, x.stride()[:2], state.stride(), count, op, **launch_options(target, 4))
    return [out]
