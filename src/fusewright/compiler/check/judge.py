"""Judges a replacement on one test case."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph

from fusewright.compiler.check.compare import (
    FP32_NOISE,
    compare,
    compare_padding,
    excuse_boundary_scales,
    excuse_idle_scales,
)
from fusewright.compiler.check.execute import WrongResult, execute
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.dtypes import FLOAT_DTYPES
from fusewright.errors import first_line
from fusewright.graph.nodes import is_tensor, narrowest, value
from fusewright.graph.subgraph import same_strides
from fusewright.ops.inputs import CheckCase
from fusewright.ops.region import Region

_MOST_WATCHED = 2**25


@dataclass(frozen=True)
class Criteria:
    """What judging needs to know of a region."""

    names: tuple[str, ...]  # of the results
    any_strides: tuple[bool, ...]
    noise: float
    mixes: bool  # whether each value of "out" is a sum over a row
    padded: bool

    @classmethod
    def of(cls, region: Region) -> "Criteria":
        rounded = [node for node in region.members if is_tensor(node) and value(node).dtype in FLOAT_DTYPES]
        return cls(
            tuple(region.results.values()),
            tuple(node in region.any_strides for node in region.results),
            max(torch.finfo(narrowest(rounded)).eps, FP32_NOISE),
            region.spec.reduces,
            "pad" in region.spec.parts,
        )


def fault_in(replacement: Graph, original: Graph, case: CheckCase, criteria: Criteria) -> str | None:
    """What is wrong, if anything. Raises only if the original does, or memory runs out."""
    expected = [execute(original, case.inputs, case.rows, exact=exact) for exact in (False, True)]
    try:
        _judge(replacement, case, criteria, *expected)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a provider's kernel may fail in any way
        fault = str(error) if isinstance(error, WrongResult) else f"it raised {first_line(error)!r}"
        return f"{fault} (shape {list(case.inputs[0].shape)}, seed {case.seed})"
    return None


def _judge(
    replacement: Graph, case: CheckCase, criteria: Criteria, original: list[Tensor], exact: list[Tensor]
) -> None:
    tensors = [item for item in case.inputs if isinstance(item, Tensor)]
    before = [_watched_bytes(tensor).clone() for tensor in tensors]
    with PoisonedMemory():
        actual = execute(replacement, case.inputs, case.rows, rehearsal=case.rehearsal)
    if not all(map(torch.equal, map(_watched_bytes, tensors), before)):
        raise WrongResult("it changes an input")
    for excuse in (excuse_idle_scales, excuse_boundary_scales):
        actual = excuse(criteria.names, actual, original)
    results = zip(criteria.names, criteria.any_strides, actual, original, exact, strict=True)
    for name, any_strides, got, source, truth in results:
        if not (any_strides or got.shape != source.shape or same_strides(got, source)):
            raise WrongResult(f"{name} differs in strides")
        rows = case.rows.count if case.rows else source.numel() // source.shape[-1]
        compare(name, got, source, truth, rows, criteria.noise, mixes=name == "out" and criteria.mixes)
        if criteria.padded:
            compare_padding(name, got, source, rows, tensors[0].shape[-1])


def _watched_bytes(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, or an even sample of a large one."""
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[:: len(storage) // _MOST_WATCHED * 2 + 1]
