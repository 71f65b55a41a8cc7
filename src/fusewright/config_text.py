"""Settings as users write them, vLLM's compilation configuration included."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

from fusewright.errors import ConfigError, FusionWarning, unknown_name
from fusewright.files import json_object, read_text, set_once

_OLDER_NAMES = {
    "enable_noop": ("eliminate_noops",),
    "enable_fusion": ("fuse_norm_quant", "fuse_act_quant"),
    "enable_qk_norm_rope_fusion": ("fuse_rope",),
    "enable_fi_allreduce_fusion": ("fuse_allreduce_rms",),
}
_SECTIONS = ("pass_config", "compilation_config")
_VLLM_ONLY_NAMES = """
    backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder compile_ranges_endpoints
    compile_ranges_split_points compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs
    cudagraph_mm_encoder cudagraph_mode cudagraph_num_of_warmups cudagraph_specialize_lora custom_ops
    debug_dump_path dynamic_shapes_config fast_moe_cold_start full_cuda_graph inductor_compile_config
    inductor_passes local_cache_dir max_capture_size max_cudagraph_capture_size mode splitting_ops
    use_cudagraph use_inductor use_inductor_graph_partition
    enable_async_tp enable_attn_fusion enable_sequence_parallelism enable_sp
    fi_allreduce_fusion_max_size_mb fi_allreduce_fusion_max_token_num fuse_attn_quant fuse_gemm_comms
    fuse_minimax_qk_norm fuse_mla_dual_rms_norm fuse_rope_kvcache rope_kvcache_fusion_max_token_num
    sp_min_token_num
"""
_VLLM_ONLY = frozenset(_VLLM_ONLY_NAMES.split())
_ASSIGNMENT = re.compile(r"([\w.+-]+)\s*=(.*)", re.DOTALL)


def read_settings(source: str | PathLike[str] | Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """The settings in `source`, under the names in `known`. A current name wins over an older one."""
    current: dict[str, Any] = {}
    older: dict[str, Any] = {}
    for name, value in _flatten(_as_mapping(source)):
        if name in known:
            set_once(current, name, value)
        elif name in _OLDER_NAMES:
            older |= dict.fromkeys(_OLDER_NAMES[name], value)
        elif name.split(".")[0].rstrip("+") in _VLLM_ONLY:
            warnings.warn(
                f"{name} is a vLLM setting with no effect in Fusewright", FusionWarning, stacklevel=3
            )
        else:
            raise unknown_name("setting", name, [*known, *_OLDER_NAMES, *_SECTIONS, *_VLLM_ONLY])
    return older | current


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = str(key).replace("-", "_").lstrip("_")
        section, _, rest = name.partition(".")
        if section not in _SECTIONS:
            yield name, value
        elif rest:
            yield from _flatten({rest: value})
        elif isinstance(value, Mapping):
            yield from _flatten(value)
        elif value is not None:
            raise ConfigError(f"{section} must be a JSON object, not {value!r}")


def _as_mapping(source: object) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | PathLike):
        raise ConfigError(f"a configuration is a Config, a mapping, JSON text or a file, not {source!r}")
    if isinstance(source, str):
        text = source.strip()
        if not text or text.startswith(("{", "[")):
            return json_object(text, "the configuration")
        assignment = _ASSIGNMENT.fullmatch(text)
        if assignment:
            return {assignment[1]: _value(assignment[2].strip())}
    try:
        return json_object(read_text(source, "configuration"), str(source))
    except OSError as error:
        raise ConfigError(
            f"{str(source)!r} is not JSON, key=value or a readable file ({error.strerror})"
        ) from None


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
