"""`packed_linear`: a GEMM on weights that stay in 4 or 8 bits."""

from torch import Tensor

from fusewright.ops.dispatch import ProviderLike
from fusewright.ops.op import Op
from fusewright.ops.packed import inputs
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.traced import Traced
from fusewright.ops.weight import QuantWeight
from fusewright.target import Target

PACKED_LINEAR = Traced(PackedLinearSpec)


def packed_linear(
    x: Tensor, weight: QuantWeight, order: Tensor | None = None, provider: ProviderLike = None
) -> Tensor:
    lists = [() if tensor is None else (tensor,) for tensor in weight.tensors]
    return PACKED_LINEAR(PackedLinearSpec(x.dtype, weight.format), (x, order, *lists), provider)[0]


def _unsupported(
    spec: PackedLinearSpec, _: Target, x: Tensor, order: Tensor, *lists: list[Tensor]
) -> str | None:
    return spec.unpack(*lists)[0].odd_groups("weight")


# The plain GEMM's matcher finds it, with its siblings and their gate.
PACKED_GEMM = Op(
    PackedLinearSpec,
    "run_packed_linear",
    inputs.packed_inputs,
    inputs.examples,
    _unsupported,
    lambda config, graph: {},
    PACKED_LINEAR,
)
