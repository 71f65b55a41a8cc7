"""Runs each op through its plain-torch definition, on any device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.ops import OPS
from fusewright.ops.spec import Call, Spec, TorchOp
from fusewright.providers.base import Provider


def _run(spec: Spec, *operands: Tensor | None) -> list[Tensor]:
    """Copying gives the declared strides even to dimensions of size one, and rules out aliasing."""
    with torch.no_grad():
        results = spec.run_reference(*operands)
        return [
            output.copy_(result) for output, result in zip(spec.allocate(*operands), results, strict=True)
        ]


_OPS = {name: Provider.define_op("reference", op.spec, _run) for name, op in OPS.items()}


@dataclass(frozen=True)
class ReferenceProvider(Provider):
    name = "reference"

    def fingerprint(self) -> str:
        return torch.__version__

    def declines(self, call: Call) -> None:
        return None

    def emit(self, call: Call) -> TorchOp:
        return _OPS[call.spec.op]
