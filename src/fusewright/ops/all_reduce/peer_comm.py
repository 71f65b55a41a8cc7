"""What a provider's own all-reduce offers to the set-up that tests it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fusewright.ops.all_reduce.spec import AllReduceSpec

Run = Callable[..., list[Tensor]]  # takes the spec, and then the operands


class PeerComm(ABC):
    """One rank's end of a group's peer memory."""

    limits: str  # the calls that it does not take, in words

    @abstractmethod
    def takes(self, spec: AllReduceSpec, x: Tensor) -> bool:
        """The answer must be the same on all ranks."""

    @abstractmethod
    def run(self, spec: AllReduceSpec, *operands: Any) -> list[Tensor]: ...

    @abstractmethod
    def close(self) -> None:
        """Free the memory. It must not communicate, since a peer may be dead."""

    @property
    def ways(self) -> Sequence[Run]:
        """Each kernel that `run` may choose, so that all are tested."""
        return (self.run,)

    def watch(self) -> None:  # noqa: B027
        """Called before the host may wait for the GPU, for kernels that cannot give up by themselves."""

    @property
    def was_kept_waiting(self) -> bool:
        """Whether a kernel has given up on a peer, as far as is known without waiting for the GPU."""
        return False
