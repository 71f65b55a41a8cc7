"""The verdict on one replacement, memoized so that equal layers cost one check."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node, map_arg

from fusewright.compat.inductor import real_tensors
from fusewright.compiler.check.judge import Criteria, fault_in
from fusewright.compiler.check.reproduce import write_script
from fusewright.errors import first_line
from fusewright.files import PathLike
from fusewright.graph.nodes import is_tensor, value
from fusewright.ops import OPS
from fusewright.ops.region import Region
from fusewright.providers.base import Provider
from fusewright.reporting.site import Code, Reason, Verdict


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: Reason | None = None


class Checker:
    def __init__(self, dump: PathLike | None = None) -> None:
        """A failure leaves a script in the folder `dump`."""
        self._dump = dump
        self._outcomes: dict[Hashable, Outcome] = {}

    def check(self, region: Region, replacement: Graph, provider: Provider) -> Outcome:
        original = region.original()
        key = (provider.fingerprint(), _structure(original), _structure(replacement))
        if key in self._outcomes:
            return self._outcomes[key]
        with real_tensors():
            outcome = self._run_cases(region, original, replacement, provider)
        if outcome.verdict != "unchecked":  # memory may be free next time
            self._outcomes[key] = outcome
        return outcome

    def _run_cases(self, region: Region, original: Graph, replacement: Graph, provider: Provider) -> Outcome:
        criteria = Criteria.of(region)
        try:
            for case in OPS[region.spec.op].inputs(region):
                if fault := fault_in(replacement, original, case, criteria):
                    break
            else:
                return Outcome("passed")
        except (torch.OutOfMemoryError, MemoryError):
            return Outcome(
                "unchecked", Reason(Code.UNCHECKED, "there was too little memory to run the check")
            )
        except RuntimeError as error:
            return Outcome(
                "unchecked", Reason(Code.UNCHECKED, f"the original did not run: {first_line(error)}")
            )
        if self._dump:
            script = write_script(self._dump, provider, original, replacement, case, criteria)
            fault += f"; {script} reproduces it"
        return Outcome("failed", Reason(Code.CHECK_FAILED, fault))


def _structure(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in names."""
    position = {node: index for index, node in enumerate(graph.nodes)}

    def entry(node: Node) -> Hashable:
        if node.op != "placeholder":
            return node.target, repr(
                map_arg((node.args, node.kwargs), lambda source: ("node", position[source]))
            )
        fake = value(node)
        return (fake.dtype, fake.device, str((fake.shape, fake.stride()))) if is_tensor(node) else str(fake)

    return tuple(map(entry, graph.nodes))
