"""Fusewright's own Triton kernels. Triton is imported on first use, since a CPU install may lack it."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.ops import OPS
from fusewright.ops.all_reduce.peer_comm import PeerComm
from fusewright.ops.spec import Call, Spec, TorchOp
from fusewright.providers.base import Provider
from fusewright.reporting.site import Code, Reason
from fusewright.target import detect_target


def _run(spec: Spec, first: Tensor, *others: Any) -> list[Tensor]:
    return OPS[spec.op].launch(spec, detect_target(first.device), first, *others)


_OPS = {name: Provider.define_op("triton", op.spec, _run) for name, op in OPS.items()}


@dataclass(frozen=True)
class TritonProvider(Provider):
    name = "triton"

    def fingerprint(self) -> str:
        if importlib.util.find_spec("triton") is None:
            return "absent"
        import triton

        return f"{triton.__version__} interpreted={triton.knobs.runtime.interpret}"

    def unavailable(self, device: torch.device) -> Reason | None:
        if importlib.util.find_spec("triton") is None:
            return Reason(Code.UNAVAILABLE, "Triton is not installed; a GPU build of torch includes it")
        import triton

        if not detect_target(device).is_gpu and not triton.knobs.runtime.interpret:
            return Reason(Code.UNAVAILABLE, f"the Triton kernels need a GPU, and the tensors are on {device}")
        return None

    def declines(self, call: Call) -> Reason | None:
        unsupported = OPS[call.spec.op].unsupported
        why = unsupported(call.spec, call.target, *call.operands) if unsupported else None
        return Reason(Code.UNSUPPORTED, why) if why else None

    def emit(self, call: Call) -> TorchOp:
        return _OPS[call.spec.op]

    def open_link(self, rendezvous: Rendezvous) -> PeerComm:
        if reason := next(filter(None, rendezvous.gather(self.unavailable(rendezvous.device))), None):
            raise Refused(reason.message)
        from fusewright.ops.all_reduce.peer import TritonComm

        return TritonComm(rendezvous)
