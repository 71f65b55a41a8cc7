"""The verdict on one replacement, memoized so that equal layers cost one check."""

from collections.abc import Hashable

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
from fusewright.reporting.site import Code, Reason


class Checker:
    def __init__(self, dump: PathLike | None = None) -> None:
        """A failure leaves a script in the folder `dump`."""
        self._dump = dump
        self._faults: dict[Hashable, Reason | None] = {}

    def check(self, region: Region, replacement: Graph, provider: Provider) -> Reason | None:
        """Why the replacement must not be used: it has failed, or could not be checked."""
        original = region.original()
        key = (provider.fingerprint(), _structure(original), _structure(replacement))
        try:  # what could not be checked is not memoized, since memory may be free next time
            if key not in self._faults:
                with real_tensors():
                    self._faults[key] = self._first_fault(region, original, replacement, provider)
        except (torch.OutOfMemoryError, MemoryError):
            return Reason(Code.UNCHECKED, "there was too little memory to run the check")
        except RuntimeError as error:
            return Reason(Code.UNCHECKED, f"the original did not run: {first_line(error)}")
        return self._faults[key]

    def _first_fault(self, region: Region, original: Graph, new: Graph, provider: Provider) -> Reason | None:
        criteria, inputs = Criteria.of(region), OPS[region.spec.op].inputs
        assert inputs is not None
        for case in inputs(region):
            if fault := fault_in(new, original, case, criteria):
                if self._dump:
                    script = write_script(self._dump, provider, original, new, case, criteria)
                    fault += f"; {script} reproduces it"
                return Reason(Code.CHECK_FAILED, fault)
        return None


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
