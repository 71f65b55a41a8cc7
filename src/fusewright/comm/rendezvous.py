"""Steps of a set-up that succeed on all ranks of a group, or on none."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusewright.errors import CollectiveError, first_line

Result = TypeVar("Result")


class Refused(Exception):
    """Raised on all ranks alike, with the same words."""


@dataclass(frozen=True)
class Rendezvous:
    group: dist.ProcessGroup
    device: torch.device
    timeout: float

    def gather(self, item: Any) -> list[Any]:
        """Each rank's `item`."""
        items: list[Any] = [None] * self.group.size()
        try:  # gathering has no timeout of its own, and the group's may be hours
            present: Any = dist.all_reduce(torch.ones(1, device=self.device), group=self.group, async_op=True)
            present.wait(timedelta(seconds=self.timeout))
            dist.all_gather_object(items, item, self.group)
        except RuntimeError as error:
            raise CollectiveError(
                f"a rank of group {self.group.group_name!r} has died, or did not join its set-up within "
                f"{self.timeout:g} s: {first_line(error)}"
            ) from error
        return items

    def everywhere(self, step: Callable[[], Result]) -> Result:
        """This rank's result, if `step` raised on none. It must not use the group's collectives."""
        results, fault = [], None
        try:
            results.append(step())
        except Exception as error:  # a driver or a kernel may fail in any way
            fault = first_line(error)
        for rank, found in enumerate(self.gather(fault)):
            if found is not None:
                raise Refused(f"on rank {rank}, {found}")
        return results[0]
