"""What a worker does at start-up: connect its ranks before the model runs, and report afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from fusewright.compat.distributed import lend_all_reduce
from fusewright.integrations.vllm.engine import (
    EnginePass,
    compiles,
    pass_of,
    tensor_parallel_group,
    why_vllm_reduces,
)
from fusewright.integrations.vllm.norms import IR_OPS, norm_provider
from fusewright.integrations.vllm.settings import SWITCH, logger
from fusewright.ops.all_reduce.op import connect
from fusewright.reporting.journal import Journal
from fusewright.reporting.report import Report, save_report
from fusewright.reporting.site import Code, Reason, Site


def connect_ranks(vllm_config: Any) -> None:
    """Collective. It is no part of the pass, which a rank that hits the compile cache skips."""
    own, group = pass_of(vllm_config), tensor_parallel_group()
    if (
        own is None
        or group is None
        or not own.config.enabled("fuse_allreduce_rms")
        or not compiles(vllm_config)
    ):
        return
    connect(group.device_group, own.config, group.device)
    if group.use_custom_op_call:
        lend_all_reduce(group.device_group, partial(_vllm_all_reduce, group.unique_name))


def _vllm_all_reduce(group_name: str, x: Tensor) -> Tensor:
    """For messages that no peer kernel takes. On a CPU, vLLM sums in place."""
    total: Tensor = torch.ops.vllm.all_reduce(x.clone() if x.is_cpu else x, group_name)
    return total


def meet_norms(worker: Any) -> None:
    """A norm is checked at its first call, and vLLM's CPU worker warms up only what it compiles."""
    own = pass_of(worker.vllm_config)
    if own and "norm" in own.settings.offered and current_platform.is_cpu() and not own.journal.graphs:
        worker.model_runner.profile_run()


def engine_report(vllm_config: Any) -> Report:
    """All that the engine has compiled, loaded from the cache or chosen to call directly so far."""
    own = pass_of(vllm_config)
    if own is None:
        raise ValueError("Fusewright is off for this engine")
    compiled, norms = own.report, norm_provider(own.config)
    direct = list(own.direct.sites.values())
    if any(norms.name in getattr(vllm_config.kernel_config.ir_op_priority, op) for op in IR_OPS):
        direct += norms.direct.sites.values()
    prepared = Journal()
    if direct:
        prepared.add_graph("prepare", direct)
    return replace(
        compiled,
        sites=[*prepared.sites, *compiled.sites],
        graphs=[*prepared.graphs, *compiled.graphs],
        notes=[*compiled.notes, *_idle(vllm_config, own, direct)],
    )


def _idle(vllm_config: Any, own: EnginePass, direct: list[Site]) -> Iterator[Reason]:
    if not own.journal.graphs:
        compilation = vllm_config.compilation_config
        yield Reason(
            Code.SLOW_PATH,
            f"vLLM gave the pass no graph (mode {compilation.mode.name}, backend {compilation.backend!r}); "
            "`kernels` needs no compilation",
        )
    if why := why_vllm_reduces(vllm_config, own.settings):
        cure = f"{SWITCH}=fuse_allreduce_rms=true asks for ours"
        yield Reason(Code.OWN_ALL_REDUCE, f"the all-reduce is left to vLLM, since {why}; {cure}")
    if tokens := own.settings.host_bound:
        yield Reason(
            Code.SLOW_PATH,
            f"steps of {tokens.start} to {tokens[-1]} tokens keep vLLM's own kernels, which launch "
            "faster outside a CUDA graph; a larger max_cudagraph_capture_size gives them ours",
        )
    for name in () if own.settings.by_default else own.settings.offered:
        if not any(site.id.startswith(IR_OPS if name == "norm" else name) for site in direct):
            yield Reason(Code.NO_MATCH, f"the kernel {name!r} was asked for, but vLLM offered it no layer")


def announce(vllm_config: Any) -> None:
    """Log the report, write it if that was asked for, and hold it to `require`."""
    own = pass_of(vllm_config)
    if own is None:
        return
    report, parallel = engine_report(vllm_config), vllm_config.parallel_config
    rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
    logger.info("%s", report if rank == 0 else str(report).partition("\n")[0])
    if path := own.settings.report:
        path = path.with_stem(f"{path.stem}.rank{rank}") if rank else path
        save_report(report, path)
        logger.info("Fusewright's report is in %s", path)
    report.require(*own.config.require)
