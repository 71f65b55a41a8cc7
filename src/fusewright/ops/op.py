"""What an op registers. `fusewright.ops.OPS` lists them all."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusewright.config import Config
from fusewright.dtypes import FP8_DTYPES, dtype_name
from fusewright.ops.inputs import CheckCase, Example, Examples
from fusewright.ops.region import Plan, Region
from fusewright.ops.spec import Spec
from fusewright.ops.traced import Traced
from fusewright.reporting.site import Neighbor
from fusewright.target import Target

Matcher = Callable[[Node], Plan | None]


@dataclass(frozen=True)
class Op:
    spec: type[Spec]
    launcher: str  # in `launch.py`, of `(spec, target, *operands)`; by name, since that imports Triton
    # On which a region's replacement is checked. An op that no graph holds is checked by its caller.
    inputs: Callable[[Region], Iterator[CheckCase]] | None
    examples: Callable[[Examples], dict[str, Example]] | None = None  # for `doctor`, one for each kernel
    unsupported: Callable[..., str | None] | None = None  # why the launcher cannot take its arguments
    # For one graph, by round. Each round sees every node, and what the earlier ones have replaced.
    matchers: Callable[[Config, Graph], Mapping[int, Matcher]] | None = None
    traced: Traced | None = None
    neighbors: Callable[[Node], Iterable[Neighbor]] | None = None  # of a node that may anchor a site

    @functools.cached_property
    def launch(self) -> Callable[..., list[Tensor]]:
        return pkgutil.resolve_name(f"{self.spec.__module__.rpartition('.')[0]}.launch:{self.launcher}")

    def rounds(self, config: Config, graph: Graph) -> Mapping[int, Matcher]:
        """Without `matchers`, a traced node is matched alone, after RoPE has had its round."""
        if self.matchers:
            return self.matchers(config, graph)
        return {20: functools.partial(self.traced.match, config)} if self.traced else {}


def strided_cache(*caches: Tensor) -> str | None:
    dense = all(cache.stride(-1) == 1 for cache in caches)
    return None if dense else "a cache's last dimension is not contiguous"


def missing_fp8_cast(name: str, dtype: torch.dtype, target: Target) -> str | None:
    if dtype not in FP8_DTYPES or dtype_name(dtype) in target.fp8_casts:
        return None
    usable = " or ".join(target.fp8_casts) or "no FP8 type"
    return f"{name} is {dtype_name(dtype)}, but {target.name} has {usable}"


def unsupported_cache(target: Target, k_cache: Tensor, v_cache: Tensor) -> str | None:
    return strided_cache(k_cache, v_cache) or missing_fp8_cast("the cache", k_cache.dtype, target)
