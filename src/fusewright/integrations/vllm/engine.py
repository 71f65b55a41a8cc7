"""The pass of one vLLM engine, which also holds that engine's settings and report."""

import contextlib
import hashlib
from dataclasses import replace
from typing import Any

from torch.fx import Graph
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import parallel_state
from vllm.platforms import current_platform

from fusewright.compiler.fusion_pass import FusionPass
from fusewright.compiler.pipeline import fuse, prune
from fusewright.config import Config
from fusewright.integrations.vllm.aiter_range import at_aiter_range
from fusewright.integrations.vllm.direct import DirectKernels
from fusewright.integrations.vllm.host_bound import is_compiling_for, keep_one_way
from fusewright.integrations.vllm.opaque import opaque_quantizers
from fusewright.integrations.vllm.settings import Settings
from fusewright.integrations.vllm.unfold import Unfolder, fold
from fusewright.providers.aiter import AiterProvider
from fusewright.providers.resolve import providers_for
from fusewright.reporting.site import Site
from fusewright.target import default_device, target_for

# Inductor runs this hook before the one that vLLM's pass manager takes.
HOOK = "post_grad_custom_pre_pass"


class EnginePass(FusionPass):
    """It travels in the engine's Inductor configuration, where vLLM's cache keys read its `uuid`."""

    def __init__(self, config: Config, settings: Settings) -> None:
        super().__init__(config)
        self.settings = settings
        self.direct = DirectKernels(config, settings.by_default, settings.host_bound)
        self._unfolder = Unfolder()

    def __repr__(self) -> str:
        return f"Fusewright({self.config.to_dict()}, kernels={list(self.settings.offered)})"

    def uuid(self) -> str:
        """With torch's name for the group, by which compiled code calls it."""
        group = tensor_parallel_group()
        settings = replace(self.settings, overrides={}, report=None)
        facts = (super().uuid(), settings, group and group.device_group.group_name)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _rewrite(self, graph: Graph) -> list[Site]:
        is_left = is_compiling_for(self.settings.host_bound)
        keep_one_way(graph, theirs=is_left)
        if is_left:
            return []
        prune(graph, self.config)
        unfolded, declined = self._unfolder.unfold(graph)
        with at_aiter_range(graph) if self._prefers_aiter() else contextlib.nullcontext():
            sites = fuse(graph, self.config, self._selector)
        fold(graph, unfolded)
        return [*sites, *declined, *opaque_quantizers(graph)]

    def _prefers_aiter(self) -> bool:
        providers = providers_for(self.config.providers, target_for(self.config.target, default_device()))
        return bool(providers) and isinstance(providers[0], AiterProvider)


def pass_of(vllm_config: Any) -> EnginePass | None:
    found = vllm_config and vllm_config.compilation_config.inductor_compile_config.get(HOOK)
    return found if isinstance(found, EnginePass) else None


def kernels_for(name: str) -> DirectKernels | None:
    """Those of the engine whose model is being built, if it has asked for this kernel."""
    own = pass_of(get_current_vllm_config_or_none())
    return own.direct if own and name in own.settings.offered else None


def compiles(vllm_config: Any) -> bool:
    compilation = vllm_config.compilation_config
    return (
        compilation.mode.name in ("VLLM_COMPILE", "DYNAMO_TRACE_ONCE") and compilation.backend == "inductor"
    )


def tensor_parallel_group() -> Any:
    """vLLM's coordinator, if there is more than one rank."""
    group = parallel_state.get_tp_group() if parallel_state.model_parallel_is_initialized() else None
    return group if group and group.world_size > 1 else None


def why_vllm_reduces(vllm_config: Any, settings: Settings) -> str | None:
    """Why the all-reduce is left to vLLM, whose configuration must be complete."""
    if "fuse_allreduce_rms" in settings.overrides or vllm_config.parallel_config.tensor_parallel_size == 1:
        return None
    if vllm_config.parallel_config.disable_custom_all_reduce:
        return "disable_custom_all_reduce is set"
    has_fusion = current_platform.is_cuda() or (current_platform.is_rocm() and envs.VLLM_ROCM_USE_AITER)
    is_on = has_fusion and vllm_config.compilation_config.pass_config.fuse_allreduce_rms
    return "its own fusion is on" if is_on else None
