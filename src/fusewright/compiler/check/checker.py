"""The verdict on one replacement, memoised so that equal layers cost one check."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fusewright.compat.inductor import real_tensors
from fusewright.compiler.check.compare import FP32_NOISE, compare, compare_padding
from fusewright.compiler.check.execute import Rows, WrongResult, execute, traced_shape
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.compiler.check.samples import ROW_KINDS, sample_inputs
from fusewright.compiler.graph.nodes import is_tensor, narrowest, shape, static_size, value
from fusewright.compiler.plan.region import Region
from fusewright.definitions.base import FLOAT_DTYPES
from fusewright.errors import first_line
from fusewright.reporting.site import Code, Reason, Verdict

# Compiling may happen after a KV cache has filled the card, so a check stays small.
_MOST_ROWS = 64
_MOST_ELEMENTS = 2**19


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


def _trials(x: Node) -> Iterator[tuple[Rows, int]]:
    """Row counts, each with the kind of its first row, such that every kind of row is tried."""
    *leading, width = traced_shape(x)
    traced = math.prod(leading)
    if 0 < traced <= _MOST_ROWS and (traced * width <= _MOST_ELEMENTS or traced <= ROW_KINDS):
        yield from ((Rows(traced, traced), kind) for kind in range(0, ROW_KINDS, traced))
    else:
        yield Rows(traced, 7), 0
    if any(static_size(size) is None for size in shape(x)[:-1]):
        yield Rows(traced, 1), 0
        yield Rows(traced, 11), 1


def _run_trials(region: Region, original: Graph, replacement: Graph) -> Outcome:
    for rows, first_kind in _trials(region.inputs[0]):
        try:
            inputs = sample_inputs(region, rows, first_kind)
            expected = execute(original, inputs, rows), execute(original, inputs, rows, exact=True)
        except (RuntimeError, MemoryError) as error:
            return Outcome(
                "unchecked", Reason(Code.UNCHECKED, f"the original did not run: {first_line(error)}")
            )
        try:
            _judge(region, replacement, inputs, rows, *expected)
        except (torch.OutOfMemoryError, MemoryError):
            return Outcome(
                "unchecked", Reason(Code.UNCHECKED, "there was too little memory to run the check")
            )
        except Exception as error:  # a provider's kernel may fail in any way
            fault = str(error) if isinstance(error, WrongResult) else f"it raised {first_line(error)!r}"
            where = f"shape {list(inputs[0].shape)}, seed {first_kind}"
            return Outcome("failed", Reason(Code.CHECK_FAILED, f"{fault} ({where})"))
    return Outcome("passed")


def _judge(
    region: Region,
    replacement: Graph,
    inputs: list[Any],
    rows: Rows,
    original: list[Tensor],
    exact: list[Tensor],
) -> None:
    storages = [_bytes(item) for item in inputs if isinstance(item, Tensor)]
    before = [storage.clone() for storage in storages]
    with PoisonedMemory():
        actual = execute(replacement, inputs, rows)
    if not all(map(torch.equal, storages, before)):
        raise WrongResult("it changes an input")
    rounded = [node for node in region.members if is_tensor(node) and value(node).dtype in FLOAT_DTYPES]
    noise = max(torch.finfo(narrowest(rounded)).eps, FP32_NOISE)
    for name, got, source, truth in zip(region.results.values(), actual, original, exact, strict=True):
        compare(name, got, source, truth, rows.count, noise)
        compare_padding(name, got, source, rows.count, inputs[0].shape[-1])


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
