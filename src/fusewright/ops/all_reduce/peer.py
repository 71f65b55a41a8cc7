"""The Triton kernels' communicator."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.comm.memory import shared_zeros
from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.compat.capture import is_capturing
from fusewright.ops.all_reduce.launch import (
    MOST_RANKS,
    WIDEST_ROW,
    Peers,
    fits,
    run_all_reduce,
    workspace_bytes,
)
from fusewright.ops.all_reduce.peer_comm import PeerComm, Run
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.all_reduce.validate import sample_call
from fusewright.target import Target, detect_target

MOST_PROGRAMS = 128
_SHORTEST_TIMING = 0.02  # seconds
_TIMINGS = 3
# A CUDA graph may outlive the communicator that it recorded. These few bytes make its replay harmless.
_RECORDED: list[Peers] = []


class TritonComm(PeerComm):
    limits = f"rows of more than {WIDEST_ROW:,} bytes"

    def __init__(self, rendezvous: Rendezvous) -> None:
        """Collective."""
        group, device = rendezvous.group, rendezvous.device
        if not 2 <= group.size() <= MOST_RANKS:
            raise Refused(f"it has {group.size()} ranks, and the kernel takes 2 to {MOST_RANKS}")
        self._target, self._was_recorded = detect_target(device), False
        programs = (
            min(rendezvous.gather(min(self._target.cores, MOST_PROGRAMS))) if self._target.is_gpu else 2
        )
        addresses, self._memory = shared_zeros(rendezvous, workspace_bytes(programs))
        self._peers = rendezvous.everywhere(lambda: Peers.at(addresses, group.rank(), programs, device))
        self._polls_per_second = rendezvous.everywhere(
            lambda: polls_per_second(*sample_call(group, 1, device), self._target)
        )

    def takes(self, spec: AllReduceSpec, x: Tensor) -> bool:
        return fits(spec, x)

    def run(self, spec: AllReduceSpec, x: Tensor, *operands: Any, shots: int | None = None) -> list[Tensor]:  # type: ignore[override]
        self._was_recorded |= is_capturing()
        patience = int(spec.timeout * self._polls_per_second)
        return run_all_reduce(spec, self._target, self._peers, x, *operands, patience=patience, shots=shots)

    @property
    def ways(self) -> Sequence[Run]:
        return [functools.partial(self.run, shots=shots) for shots in (1, 2)]

    @property
    def was_kept_waiting(self) -> bool:
        return bool(self._peers.late.item())

    def close(self) -> None:
        if self._target.is_gpu:
            torch.cuda.synchronize(self._peers.epochs.device)
        self._peers.disable()
        if self._was_recorded:
            _RECORDED.append(self._peers)
        self._memory = None


def polls_per_second(spec: AllReduceSpec, operands: tuple[Any, ...], target: Target) -> float:
    """Timed in a workspace that no peer visits. A kernel counts polls, since its threads must all give up
    together and no clock is portable.
    """
    x = operands[0]

    def seconds(patience: int) -> float:
        memory = x.new_zeros(spec.ranks, workspace_bytes(1), dtype=torch.uint8)
        peers = Peers.at([own.data_ptr() for own in memory], 0, 1, x.device)
        began = time.perf_counter()
        run_all_reduce(spec, target, peers, *operands, patience=patience)
        peers.epochs.item()  # waits for the kernel
        return time.perf_counter() - began

    seconds(0)  # compiles
    return rate_of(seconds)


def rate_of(seconds: Callable[[int], float]) -> float:
    """Steps a second, given the time of so many. A stall only adds time, so the least of several counts:
    one that passed for work would cut every timeout short.
    """
    launch, steps = min(seconds(0) for _ in range(_TIMINGS)), 16
    while True:
        times = (seconds(steps) - launch for _ in range(_TIMINGS))
        long = list(itertools.takewhile(lambda taken: taken >= max(2 * launch, _SHORTEST_TIMING), times))
        if len(long) == _TIMINGS:
            return steps / min(long)
        steps *= 4
