"""The verdict on one replacement, memoised so that equal layers cost one check."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusewright.compat.inductor import real_tensors
from fusewright.compiler.check.compare import FP32_NOISE, compare, compare_padding, excuse_idle_scales
from fusewright.compiler.check.execute import WrongResult, execute
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.compiler.check.trials import TRIALS
from fusewright.compiler.check.trials.base import Trial
from fusewright.compiler.graph.nodes import is_tensor, narrowest, value
from fusewright.compiler.graph.subgraph import same_strides
from fusewright.compiler.plan.region import Region
from fusewright.definitions.base import FLOAT_DTYPES
from fusewright.errors import first_line
from fusewright.reporting.site import Code, Reason, Verdict

_MOST_WATCHED = 2**25
_ROW_OPS = ("row", "all_reduce")


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: Reason | None = None


class Checker:
    def __init__(self) -> None:
        self._outcomes: dict[Hashable, Outcome] = {}

    def check(self, region: Region, replacement: Graph, fingerprint: str) -> Outcome:
        original = region.original()
        key = (fingerprint, _structure(original), _structure(replacement))
        if key in self._outcomes:
            return self._outcomes[key]
        with real_tensors():
            outcome = _run_trials(region, original, replacement)
        if outcome.verdict != "unchecked":  # memory may be free next time
            self._outcomes[key] = outcome
        return outcome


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


def _run_trials(region: Region, original: Graph, replacement: Graph) -> Outcome:
    try:
        for trial in TRIALS[region.spec.op](region):
            inputs, rows = trial.inputs, trial.rows
            expected = execute(original, inputs, rows), execute(original, inputs, rows, exact=True)
            if fault := _fault(region, replacement, trial, *expected):
                where = f"shape {list(inputs[0].shape)}, seed {trial.seed}"
                return Outcome("failed", Reason(Code.CHECK_FAILED, f"{fault} ({where})"))
    except (torch.OutOfMemoryError, MemoryError):
        return Outcome("unchecked", Reason(Code.UNCHECKED, "there was too little memory to run the check"))
    except RuntimeError as error:
        return Outcome("unchecked", Reason(Code.UNCHECKED, f"the original did not run: {first_line(error)}"))
    return Outcome("passed")


def _fault(
    region: Region, replacement: Graph, trial: Trial, original: list[Tensor], exact: list[Tensor]
) -> str | None:
    try:
        _judge(region, replacement, trial, original, exact)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a provider's kernel may fail in any way
        return str(error) if isinstance(error, WrongResult) else f"it raised {first_line(error)!r}"
    return None


def _judge(
    region: Region, replacement: Graph, trial: Trial, original: list[Tensor], exact: list[Tensor]
) -> None:
    tensors = [item for item in trial.inputs if isinstance(item, Tensor)]
    before = [_watched_bytes(tensor).clone() for tensor in tensors]
    with PoisonedMemory():
        actual = execute(replacement, trial.inputs, trial.rows, rehearsal=trial.rehearsal)
    if not all(map(torch.equal, map(_watched_bytes, tensors), before)):
        raise WrongResult("it changes an input")
    rounded = [node for node in region.members if is_tensor(node) and value(node).dtype in FLOAT_DTYPES]
    noise = max(torch.finfo(narrowest(rounded)).eps, FP32_NOISE)
    actual = excuse_idle_scales(list(region.results.values()), actual, original)
    for (node, name), got, source, truth in zip(region.results.items(), actual, original, exact, strict=True):
        if not (node in region.any_strides or got.shape != source.shape or same_strides(got, source)):
            raise WrongResult(f"{name} differs in strides")
        rows = trial.rows.count if trial.rows else source.numel() // source.shape[-1]
        compare(name, got, source, truth, rows, noise, mixes=name == "out" and region.spec.op not in _ROW_OPS)
        if "pad" in region.spec.parts:
            compare_padding(name, got, source, rows, tensors[0].shape[-1])


def _watched_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, or an even sample of a large one."""
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[:: len(storage) // _MOST_WATCHED * 2 + 1]
