"""Where no kernels are named: those that measured faster than vLLM's, on the GPUs where they did."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from fusewright.config import Config
from fusewright.integrations.vllm.engine import compiles
from fusewright.integrations.vllm.host_bound import host_bound_tokens
from fusewright.integrations.vllm.settings import Settings

# The option of vLLM's by which a user chooses among its own kernels for the same layers.
_BACKENDS = {"fp8_linear": "linear_backend", "moe": "moe_backend"}


def with_defaults(vllm_config: Any, config: Config, settings: Settings) -> Settings:
    """vLLM's configuration must be complete."""
    if settings.kernels is not None or config.require or not _is_measured(vllm_config, config):
        return settings
    chosen = vllm_config.kernel_config
    kernels = tuple(name for name, option in _BACKENDS.items() if getattr(chosen, option) == "auto")
    return replace(settings, kernels=kernels, by_default=True, host_bound=host_bound_tokens(vllm_config))


def _is_measured(vllm_config: Any, config: Config) -> bool:
    """Without CUDA graphs, every decode step would pay for our launches."""
    compilation = vllm_config.compilation_config
    has_graphs = compilation.mode.name == "VLLM_COMPILE" and compilation.max_cudagraph_capture_size
    is_plain = config.level > 0 and config.providers in (None, ("triton",)) and not envs.VLLM_BATCH_INVARIANT
    return bool(
        vllm_config.model_config and has_graphs and compiles(vllm_config) and is_plain and _is_hopper()
    )


def _is_hopper() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))
