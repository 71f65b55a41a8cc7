"""AMD's AITER kernels. The library is optional, and is imported only to run on an AMD GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.ops.all_reduce.communicator import refusals
from fusewright.ops.all_reduce.peer_comm import PeerComm
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.experts.spec import MoeSpec
from fusewright.ops.row.spec import RowSpec
from fusewright.ops.spec import Call, TorchOp
from fusewright.providers.aiter import all_reduce, experts, library, rows
from fusewright.providers.base import Provider
from fusewright.reporting.site import Code, Reason
from fusewright.target import detect_target

_ARCHITECTURES = ("gfx942", "gfx950")
# Each of these modules has an `unsupported` and a `run`.
_ADAPTERS: dict[type, Any] = {RowSpec: rows, MoeSpec: experts, AllReduceSpec: all_reduce}


def _on_its_gpu(run: Callable[..., Any]) -> Callable[..., Any]:
    """AITER's Triton kernels launch on the current GPU, which need not be the tensors'."""

    def placed(spec: Any, first: torch.Tensor, *others: Any) -> Any:
        with torch.cuda.device(first.device if first.is_cuda else -1):
            return run(spec, first, *others)

    return placed


_OPS = {kind: Provider.define_op(library.NAME, kind, _on_its_gpu(own.run)) for kind, own in _ADAPTERS.items()}


@dataclass(frozen=True)
class AiterProvider(Provider):
    name = library.NAME

    def fingerprint(self) -> str:
        """With the groups that refused its link, or ranks might differ by the graphs in their caches."""
        return f"aiter {library.version() or 'absent'}, refused by {sorted(refusals(self.name))}"

    def unavailable(self, device: torch.device) -> Reason | None:
        if detect_target(device).vendor != "amd":
            return Reason(Code.UNAVAILABLE, f"AITER needs an AMD GPU, and the tensors are on {device}")
        unsupported = library.unsupported()
        return Reason(Code.UNAVAILABLE, unsupported) if unsupported else None

    def declines(self, call: Call) -> Reason | None:
        unsupported: str | None
        if call.target.arch not in _ARCHITECTURES:
            unsupported = f"AITER is used on {' and '.join(_ARCHITECTURES)}, not on {call.target.arch}"
        elif type(call.spec) not in _ADAPTERS:
            unsupported = f"AITER is not used for {' + '.join(call.spec.parts)}"
        else:
            unsupported = _ADAPTERS[type(call.spec)].unsupported(call.spec, call.target, *call.operands)
        return Reason(Code.UNSUPPORTED, unsupported) if unsupported else None

    def emit(self, call: Call) -> TorchOp:
        return _OPS[type(call.spec)]

    def open_link(self, rendezvous: Rendezvous) -> PeerComm | None:
        if reason := next(filter(None, rendezvous.gather(self.unavailable(rendezvous.device))), None):
            raise Refused(reason.message)
        usable = detect_target(rendezvous.device).arch in _ARCHITECTURES
        return all_reduce.AiterComm(rendezvous) if usable else None
