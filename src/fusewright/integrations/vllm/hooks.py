"""The places where the plug-in enters vLLM, which has no hook for a configuration or a worker's start."""

import copyreg
import functools
import importlib
import os
from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.config import PassConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fusewright.config import Config
from fusewright.errors import ConfigError, first_line
from fusewright.integrations.vllm.defaults import with_defaults
from fusewright.integrations.vllm.engine import HOOK, EnginePass, pass_of, why_vllm_reduces
from fusewright.integrations.vllm.host_bound import compile_apart
from fusewright.integrations.vllm.norms import IR_OPS, norm_provider
from fusewright.integrations.vllm.settings import SHARED_FLAGS, Settings, logger
from fusewright.integrations.vllm.worker import announce, connect_ranks, meet_norms

_KERNEL_MODULES = {"fp8_linear": ["linear"], "packed_linear": ["packed"], "moe": ["experts", "router"]}


def install(settings: Settings) -> None:
    """Kernels are only registered here. Each asks the engine at hand whether it is wanted."""
    norm_provider(settings.config())
    _wrap_once()
    for name in settings.offered:
        for module in _KERNEL_MODULES.get(name, ()):
            _offer(name, module)


@functools.cache
def _offer(name: str, module: str) -> None:
    try:
        importlib.import_module(f"{__package__}.{module}").offer()
    except (ImportError, AttributeError) as error:
        message = "Fusewright's kernel %r is off for %s layers, since this vLLM lacks their hook: %s"
        logger.warning(message, name, module, first_line(error))


def _in_another_process(config: Config, settings: Settings) -> EnginePass:
    """A worker starts with an empty report, and gets the hooks even if its machine lacks the switch."""
    install(settings)
    return EnginePass(config, settings)


copyreg.pickle(EnginePass, lambda own: (_in_another_process, (own.config, own.settings)))


@functools.cache
def _wrap_once() -> None:
    finish_flags, finish_config = PassConfig.__post_init__, VllmConfig.__post_init__
    init_device, unset = WorkerWrapperBase.init_device, PassConfig().fuse_act_padding

    def keep_padding(flags: Any) -> None:
        """vLLM turns this flag off on all but ROCm, where that would read as the user's wish."""
        if flags.fuse_act_padding and not current_platform.is_rocm():
            flags.fuse_act_padding = unset
            flags.fusewright_pads = True
        finish_flags(flags)

    def configure(vllm_config: Any) -> None:
        """First, before vLLM fills in the flags that the user has not set."""
        settings = Settings.from_environment()
        if settings and pass_of(vllm_config) is None:  # a draft model's configuration is a copy
            _attach(vllm_config, settings)
        finish_config(vllm_config)
        _settle(vllm_config)

    def start(wrapper: Any) -> None:
        init_device(wrapper)
        connect_ranks(wrapper.vllm_config)

    def warm_up(wrapper: Any) -> Any:
        times = wrapper.worker.compile_or_warm_up_model()
        meet_norms(wrapper.worker)
        announce(wrapper.vllm_config)
        return times

    PassConfig.__post_init__, VllmConfig.__post_init__ = keep_padding, configure
    WorkerWrapperBase.init_device, WorkerWrapperBase.compile_or_warm_up_model = start, warm_up


def _attach(vllm_config: Any, settings: Settings) -> None:
    inductor = vllm_config.compilation_config.inductor_compile_config
    if inductor.get(HOOK) is not None:
        raise ConfigError(f"Fusewright needs Inductor's {HOOK}; move your pass to post_grad_custom_post_pass")
    config = settings.config(level=int(vllm_config.optimization_level), **_flags(vllm_config))
    inductor[HOOK] = EnginePass(config, settings)
    install(settings)
    if "norm" in settings.offered:
        name, priorities = norm_provider(config).name, vllm_config.kernel_config.ir_op_priority
        for op in IR_OPS:
            setattr(priorities, op, list(dict.fromkeys([name, *getattr(priorities, op)])))


def _settle(vllm_config: Any) -> None:
    """Decides what depends on vLLM's finished configuration."""
    if (own := pass_of(vllm_config)) is None:
        return
    config = own.config
    if config.enabled("fuse_allreduce_rms") and why_vllm_reduces(vllm_config, own.settings):
        config = replace(config, fuse_allreduce_rms=False)
    settings = with_defaults(vllm_config, config, own.settings)
    if (config, settings) != (own.config, own.settings):
        vllm_config.compilation_config.inductor_compile_config[HOOK] = EnginePass(config, settings)
        install(settings)
    compile_apart(vllm_config, settings.host_bound)


def _flags(vllm_config: Any) -> dict[str, Any]:
    given = vllm_config.compilation_config.pass_config
    flags: dict[str, Any] = {
        name: on for name in SHARED_FLAGS if isinstance(on := getattr(given, name), bool)
    }
    if getattr(given, "fusewright_pads", False):
        flags["fuse_act_padding"] = True
    if not given.eliminate_noops:
        flags["eliminate_noops"] = False
    if envs.VLLM_BATCH_INVARIANT:  # these choose their kernel by the number of tokens
        flags |= {"fuse_allreduce_rms": False, "fuse_linear": False, "fuse_moe": False}
    if current_platform.is_rocm() and "VLLM_ROCM_USE_AITER" in os.environ and not envs.VLLM_ROCM_USE_AITER:
        flags["providers"] = ("triton",)
    return flags
