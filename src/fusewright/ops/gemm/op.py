"""`linear`: a GEMM in 16 or 32 bits, or in FP8."""

import torch
from torch import Tensor

from fusewright.dtypes import PLAIN_DTYPES
from fusewright.ops.dispatch import ProviderLike
from fusewright.ops.gemm import inputs
from fusewright.ops.gemm.library import LINEAR
from fusewright.ops.gemm.match import LinearPlanner
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.op import Op, missing_fp8_cast


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    blocks: bool = False,
    out_dtype: torch.dtype | None = None,
    provider: ProviderLike = None,
) -> Tensor:
    """`x @ weight.T + bias`. FP8 `x` and `weight` come with their scales, and give bf16 by default.

    `x_scale` is one number or one per token, and `weight_scale` one number or one per output channel.
    With `blocks` they are one per 128 columns of a token, and one per 128 x 128 block of the weight.
    """
    dtype = out_dtype or (x.dtype if x.dtype in PLAIN_DTYPES else torch.bfloat16)
    listed = [() if operand is None else (operand,) for operand in (weight, weight_scale, bias)]
    spec = LinearSpec(dtype, blocks, fast_accum=x_scale is not None and not blocks)
    return LINEAR(spec, (x, x_scale, *listed), provider)[0]


GEMM = Op(
    LinearSpec,
    "launch_linear",
    inputs.linear_inputs,
    inputs.examples,
    lambda spec, target, x, *_: missing_fp8_cast("x", x.dtype, target),
    lambda config, graph: LinearPlanner(config, graph).rounds(),
    LINEAR,
)
NORM_GEMM = Op(NormLinearSpec, "run_norm_linear", inputs.norm_linear_inputs)
