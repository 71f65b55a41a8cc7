"""Loads a model by its hub name or folder, with one clear message for each failure."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoTokenizer,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from fusewright.compat.loader import load_adapter
from fusewright.compat.tensor_parallel import distributed_config, layers_built_alone
from fusewright.compat.transformers import block_scales_kept
from fusewright.errors import ModelError
from fusewright.hf.configs import (
    adapter_base,
    check_shardable,
    explained,
    json_beside,
    load_config,
    model_class,
    quantization_of,
)
from fusewright.hf.quantizer import PackedConfig
from fusewright.quant.schemes import METHODS, Description
from fusewright.target import default_device, detect_target

_WEIGHT_FILES = ("*.safetensors", "*.bin")
_SCALES = (".weight_scale", ".weight_scale_inv")
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def has_weights(name: str) -> bool:
    path = Path(name)
    if path.is_dir():
        return any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)
    return not path.is_file()


def load_model(
    name: str, device: torch.device | None = None, dtype: Any = "auto", ranks: int = 1, **options: Any
) -> Any:
    """Quantized weights stay as they are stored. Each rank loads its shards. `options` are Transformers'."""
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if base := adapter_base(name, hub):
        shared = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
        model = load_model(base, device, dtype, ranks, **shared, **options)
        with explained(name, "adapter"):
            load_adapter(model, name, hub)
        return model.eval()
    config, device = load_config(name, **hub), device or default_device()
    if not has_weights(str(Path(name, hub.get("subfolder", "")))):
        raise ModelError(f"{name} holds no weights")
    for key in [
        key for key in options if hasattr(config, key) and key not in ("quantization_config", "torch_dtype")
    ]:
        setattr(config, key, options.pop(key))
    if ranks > 1:
        check_shardable(config, ranks)
        options["distributed_config"] = distributed_config(config, ranks)
    elif not options.keys() & {"distributed_config", "tp_plan"}:
        options.setdefault("device_map", device)
    alone = layers_built_alone(config) if ranks > 1 else contextlib.nullcontext()
    lacks_kernel = device.type == "cpu" or detect_target(device).fp8_dtype is None
    with explained(name, "weights"), block_scales_kept(lacks_kernel), alone:
        _choose_quantizer(config, "quantization_config" in options)
        options |= hub | {
            "dtype": options.pop("torch_dtype", dtype),
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
        }
        model, info = model_class(config).from_pretrained(name, config=config, **options)
    if mismatched := sorted(info["mismatched_keys"]):
        key, stored, wanted = mismatched[0]
        raise ModelError(
            f"in {name}, {key} has shape {list(stored)}, but the configuration gives {list(wanted)}"
        )
    if quantization_of(model.config) is None and (
        scales := sorted(key for key in info["unexpected_keys"] if key.endswith(_SCALES))
    ):
        raise ModelError(
            f"{name} has {scales[0]}, but no quantization_config says how its weights are quantized"
        )
    if missing := sorted(key for key in info["missing_keys"] if not key.endswith("zero_point")):
        raise ModelError(f"{name} lacks {len(missing)} weights, first {missing[0]}")
    return model.eval()


def _choose_quantizer(config: Any, is_given: bool) -> None:
    """Transformers would take the weights of a method that it does not know for plain ones."""
    if (stored := quantization_of(config)) is None or is_given:
        return
    method = stored.get("quant_method")
    if method in METHODS:
        Description.of(stored)
        config.quantization_config = PackedConfig(stored).to_dict()
    elif not (stored.get("load_in_4bit") or stored.get("load_in_8bit") or method in AUTO_QUANTIZER_MAPPING):
        raise ModelError(f"neither Fusewright nor Transformers knows its quant_method {method!r}")


def random_model(config: Any, device: torch.device, dtype: str = "auto") -> Any:
    """The same weights at every call."""
    if quantization_of(config):
        raise ModelError(
            "random weights need a configuration without quantization_config; use --quantize fp8"
        )
    chosen = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    with explained(config.name_or_path, "layers"), torch.random.fork_rng(), device:
        torch.manual_seed(0)
        return model_class(config).from_config(config, dtype=chosen).eval()


def load_tokenizer(name: str) -> Any:
    with explained(name, "tokenizer"):
        has_own = json_beside(name, "tokenizer_config.json", {}) is not None
        return AutoTokenizer.from_pretrained(
            name if has_own else adapter_base(name, {}) or name, config=load_config(name)
        )
