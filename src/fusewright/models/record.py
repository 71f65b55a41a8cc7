"""What Fusewright remembers about a model. It lives on the model, so that two never affect each other."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fusewright.config import Config
from fusewright.errors import FusionWarning
from fusewright.reporting.site import Code, Reason, RejectedProvider, Site

_ATTRIBUTE = "_fusewright"


@dataclass
class Record:
    config: Config
    sites: dict[str, Site] = field(default_factory=dict)  # what `prepare` did, by id
    notes: list[Reason] = field(default_factory=list)
    verdicts: dict[str, Reason] = field(default_factory=dict)  # why a swap is not in use, by its name
    replaced_attention: str | None = None
    example_inputs: Sequence[Any] | None = None
    weightless: bool = False  # a skeleton on the meta device, which is planned for and never run
    skipped_layers: Sequence[int] = ()  # of such a skeleton, those that are not traced

    def enter(
        self,
        part: str,
        module: str,
        reason: Reason | None = None,
        rejected: tuple[RejectedProvider, ...] = (),
    ) -> None:
        """A step that was taken has been compared with the weights that it replaced."""
        name = f"prepare/{module}/{part}"
        self.sites[name] = Site(
            id=name,
            graph="prepare",
            status="fused" if not reason else "delegated" if reason.code == Code.NO_PROVIDER else "declined",
            parts=(part,),
            check="unchecked" if reason or self.weightless else "passed",
            reason=reason,
            rejected_providers=rejected,
            module=module,
        )

    def forget(self, part: str, module: str) -> None:
        self.sites.pop(f"prepare/{module}/{part}", None)

    def set_verdict(self, swap: str, fault: Reason | None, cost: str) -> None:
        before = self.verdicts.pop(swap, None)
        if fault:
            self.verdicts[swap] = Reason(fault.code, f"{cost}: {fault.message}")
            if fault.code != Code.UNSUPPORTED and self.verdicts[swap] != before:
                warnings.warn(self.verdicts[swap].message, FusionWarning, stacklevel=4)

    def note(self, reason: Reason, *, warn: bool = False) -> None:
        if reason not in self.notes:
            self.notes.append(reason)
            if warn:
                warnings.warn(reason.message, FusionWarning, stacklevel=4)


def record_of(model: nn.Module) -> Record | None:
    record: Record | None = vars(model).get(_ATTRIBUTE)
    return record


def open_record(model: nn.Module, config: Config) -> Record:
    record: Record = vars(model).setdefault(_ATTRIBUTE, Record(config))
    record.config = config
    return record
