"""The interface between the compiler and a kernel library."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from fusewright.comm.rendezvous import Rendezvous
from fusewright.ops.all_reduce.peer_comm import PeerComm
from fusewright.ops.spec import Call, Spec, TorchOp, register_op
from fusewright.reporting.site import Reason


class Provider(ABC):
    """A value that answers from its arguments alone, so that two models never affect each other."""

    name: str

    @abstractmethod
    def fingerprint(self) -> str:
        """Text that changes whenever the kernels do. It goes into the compile cache's key."""

    @abstractmethod
    def declines(self, call: Call) -> Reason | None:
        """Why the provider cannot honor `call` on `call.target`, or `None` if it can."""

    @abstractmethod
    def emit(self, call: Call) -> TorchOp:
        """The op, made by `define_op`, to put in the graph. It takes the operands, then the encoded spec."""

    def unavailable(self, device: torch.device) -> Reason | None:
        """Why the provider cannot run on this machine's `device`. It may still plan for a named target."""
        return None

    def open_link(self, rendezvous: Rendezvous) -> PeerComm | None:
        """Its peer memory for a group, if it has an all-reduce of its own. Called on all ranks at once.

        Local steps go through `rendezvous.everywhere`. `fusewright.ops.connect` then tests and times it.
        """
        return None

    @staticmethod
    def define_op(name: str, kind: type[Spec], run: Callable[..., list[Tensor]]) -> TorchOp:
        """Register `run(spec, *operands)` as `torch.ops.fusewright.<kind.op>_<name>`.

        Call it at import: cached code uses the op without the pass having run.
        """
        is_list = not kind.mutated  # torch cannot functionalize an op that both mutates and returns a list
        names = f"{kind.op}_{name}", f"{kind.operands}, str spec"
        return register_op(*names, is_list, lambda *given: (kind.decode(given[-1]), given[:-1]), run)
