"""One set-up for each process group. Compiled code finds it by the group's name, and holds nothing of it."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.comm.rendezvous import Refused, Rendezvous
from fusewright.compat.capture import is_capturing
from fusewright.compat.distributed import named_group
from fusewright.errors import CollectiveError, FusionWarning
from fusewright.ops.all_reduce.peer_comm import PeerComm, Run
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.all_reduce.validate import hold_to_the_group, size_limit
from fusewright.reporting.site import Code, Reason


@dataclass
class _Route:
    comm: PeerComm | None = None  # only one that has passed its test on all ranks
    refusal: str | None = None
    limit: int | None = None  # None until it is measured


class Communicator:
    """Made by `fusewright.ops.connect`. Close it on all ranks alike."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.device = device
        self._group = weakref.ref(group)
        self._name = group.group_name
        self._routes: dict[str, _Route] = {}  # by provider
        self._agreed: set[str] = set()

    @contextlib.contextmanager
    def _rendezvous(self, timeout: float) -> Iterator[Rendezvous]:
        gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        with gpu, torch.inference_mode(False), torch.no_grad():
            yield Rendezvous(named_group(self._name), self.device, timeout)

    def agree(self, settings: str, timeout: float) -> None:
        """Raise unless all ranks have these settings. Collective, unless they have agreed on them before."""
        if settings not in self._agreed:
            with self._rendezvous(timeout) as rendezvous:
                found = rendezvous.gather(settings)
            for rank, other in enumerate(found):
                if other != found[0]:
                    raise CollectiveError(f"rank 0 has {found[0]}, but rank {rank} has {other}")
            self._agreed.add(settings)

    def set_up(
        self,
        provider: str,
        open_link: Callable[[Rendezvous], PeerComm | None],
        op: Run | None,
        timeout: float,
    ) -> None:
        """With the provider's `op`, also measure the size limit. Collective, unless all is done already."""
        route = self._routes.get(provider, _Route())
        try:
            with self._rendezvous(timeout) as rendezvous:
                if route.comm is None and route.refusal is None:
                    route.comm = open_link(rendezvous)
                    if route.comm is None:
                        return
                    hold_to_the_group(rendezvous, route.comm)
                if route.comm and op and route.limit is None:
                    route.limit = size_limit(rendezvous, route.comm, op)
        except Refused as refusal:
            if route.comm:
                route.comm.close()
            route = _Route(refusal=str(refusal))
            warnings.warn(self._refused(provider, route), FusionWarning, stacklevel=3)
        self._routes[provider] = route

    @property
    def has_peer_kernel(self) -> bool:
        """Whether a peer kernel has passed its test."""
        return any(route.comm for route in self._routes.values())

    def comm_for(self, provider: str, spec: AllReduceSpec, x: Tensor) -> PeerComm | None:
        self.check(wait=False)
        route = self._routes.get(provider)
        if route is None or route.comm is None or x.device != self.device:
            return None
        limit = (route.limit or 0) if spec.max_bytes is None else spec.max_bytes
        return route.comm if x.nbytes <= limit and route.comm.takes(spec, x) else None

    def check(self, *, wait: bool = True) -> None:
        """Raise `CollectiveError` if a kernel has given up on a rank. `wait` lets the GPU finish first."""
        for route in self._routes.values():
            if route.comm:
                route.comm.watch()
        if wait and self.device.type == "cuda" and not is_capturing():
            torch.cuda.current_stream(self.device).synchronize()
        if any(route.comm and route.comm.was_kept_waiting for route in self._routes.values()):
            raise CollectiveError(
                f"a rank of group {self._name!r} did not reach an all-reduce within collective_timeout, "
                "and the results since then are NaN"
            )

    def notes(self, max_bytes: int | None) -> Iterator[str]:
        for provider, route in self._routes.items():
            limit = (route.limit or 0) if max_bytes is None else max_bytes
            if route.comm is None:
                yield self._refused(provider, route)
            else:
                origin = "as measured" if max_bytes is None else "as configured"
                yield (
                    f"{provider}'s peer kernel passed its test on all ranks of group {self._name!r}; "
                    f"messages of more than {limit:,} bytes ({origin}) and {route.comm.limits} "
                    "use the group's own all-reduce"
                )

    def _refused(self, provider: str, route: _Route) -> str:
        return f"group {self._name!r} uses its own all-reduce, not {provider}'s peer kernel: {route.refusal}"

    def close(self) -> None:
        """Free the peer memory. Compiled code goes on, with the group's own all-reduce."""
        while self._routes:
            if comm := self._routes.popitem()[1].comm:
                comm.close()
        if (group := self._group()) is not None and _OPEN.get(group) is self:
            del _OPEN[group]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# By the group itself, since a name is given out again once its group is destroyed.
_OPEN: weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator] = weakref.WeakKeyDictionary()


def open_communicator(group: dist.ProcessGroup, device: torch.device) -> Communicator:
    communicator = _OPEN.setdefault(group, Communicator(group, device))
    if communicator.device != device:
        raise ValueError(f"group {group.group_name!r} is set up for {communicator.device}, not {device}")
    return communicator


def communicators(groups: Iterable[str]) -> list[Communicator]:
    """Those that are open."""
    return [communicator for group, communicator in list(_OPEN.items()) if group.group_name in groups]


def comm_for(provider: str, spec: AllReduceSpec, x: Tensor) -> PeerComm | None:
    """`None` stands for the group's own all-reduce. All ranks get the same answer."""
    communicator = _OPEN.get(named_group(spec.group))
    return communicator.comm_for(provider, spec, x) if communicator else None


def refusals(provider: str) -> dict[str, str]:
    """By group, why the provider's communicator is not used. All ranks of a group get the same answer."""
    routes = {group.group_name: own._routes.get(provider) for group, own in list(_OPEN.items())}
    return {name: route.refusal for name, route in routes.items() if route and route.refusal}


def fallback_notes(group: str, max_bytes: int | None) -> list[Reason]:
    """Which of a group's fused all-reduces run as its own, and why."""
    notes = [note for communicator in communicators([group]) for note in communicator.notes(max_bytes)]
    absent = f"group {group!r} uses its own all-reduce: no peer kernel is set up; see fusewright.ops.connect"
    return [Reason(Code.OWN_ALL_REDUCE, note) for note in notes or [absent]]
