"""Loads a model by its hub name, folder or `config.json`, with one clear message for each failure."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fusewright.compat.tensor_parallel import distributed_config, layers_built_alone
from fusewright.compat.transformers import block_scales_kept
from fusewright.errors import ModelError, first_line, is_out_of_memory
from fusewright.files import json_object, read_text
from fusewright.hf.experts.adapters import expert_modules

_WEIGHT_FILES = ("*.safetensors", "*.bin")


@contextlib.contextmanager
def _explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ModelError(f"a weights file of {name} is damaged or cut off: {first_line(error)}") from error
    except Exception as error:  # Transformers, the hub and each file format have their own
        if is_out_of_memory(error):
            raise ModelError(f"{name} does not fit in memory: {first_line(error)}") from error
        raise ModelError(f"cannot load the {what} of {name}: {first_line(error)}") from error


def has_weights(name: str) -> bool:
    path = Path(name)
    if path.is_dir():
        return any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)
    return not path.is_file()


def load_config(name: str) -> Any:
    path = Path(name)
    if name.startswith((".", "/", "~")) and not path.exists():
        raise ModelError(f"there is no model at {name}")
    if path.exists():
        with _explained(name, "configuration"), tempfile.TemporaryDirectory() as folder:
            file = path / "config.json" if path.is_dir() else path
            settings = json_object(read_text(file, "configuration"), file.name)
            if settings.get("model_type") not in CONFIG_MAPPING:
                raise ValueError(f"Transformers knows no model_type {settings.get('model_type')!r}")
            Path(folder, "config.json").write_text(json.dumps(settings))  # Transformers refuses a BOM
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = name
        return config
    try:
        with _explained(name, "configuration"):
            return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        cause = first_line(error.__cause__)
        raise ModelError(f"{name} is neither a folder nor a model that the hub gives us: {cause}") from error


def resized(config: Any, layers: int | None, vocabulary: int | None) -> Any:
    text = config.get_text_config()
    if layers:
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == text.num_hidden_layers and "layer" in name:
                setattr(text, name, list(itertools.islice(itertools.cycle(value), layers)))
        text.num_hidden_layers = layers
    if vocabulary:
        text.vocab_size = vocabulary
        text.pad_token_id = text.bos_token_id = text.eos_token_id = None
    return config


def up_to_first_experts(config: Any) -> Any:
    """Cut to the first layer that has experts, or to one layer if none has."""
    with _explained(config.name_or_path, "layers"), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    numbers = [
        int(part) for path, *_ in expert_modules(skeleton)[:1] for part in path.split(".") if part.isdigit()
    ]
    return resized(config, 1 + sum(numbers[:1]), 1024)


def check_shardable(config: Any, ranks: int) -> None:
    text = config.get_text_config()
    plan = text.base_model_tp_plan or {}
    if not plan and not text.base_model_ep_plan:
        raise ModelError(f"Transformers has no tensor-parallel plan for {text.model_type}")
    for name, projection in (("num_attention_heads", "o_proj"), ("num_key_value_heads", "k_proj")):
        heads = getattr(text, name, None)
        splits = any(
            key.endswith(projection) and style in ("colwise", "rowwise") for key, style in plan.items()
        )
        if splits and isinstance(heads, int) and heads % ranks:
            raise ModelError(f"{name} is {heads}, which {ranks} ranks cannot share equally")


def load_model(name: str, device: torch.device, dtype: str = "auto", ranks: int = 1) -> Any:
    """FP8 weights stay as they are stored, wherever their library allows it. Each rank loads its shards."""
    config = load_config(name)
    if not has_weights(name):
        raise ModelError(f"{name} holds no weights")
    if ranks > 1:
        check_shardable(config, ranks)
    alone = layers_built_alone(config) if ranks > 1 else contextlib.nullcontext()
    with _explained(name, "weights"), block_scales_kept(device), alone:
        placed = (
            {"distributed_config": distributed_config(config, ranks)} if ranks > 1 else {"device_map": device}
        )
        model, info = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **placed
        )
    if mismatched := sorted(info["mismatched_keys"]):
        key, stored, wanted = mismatched[0]
        raise ModelError(
            f"in {name}, {key} has shape {list(stored)}, but the configuration gives {list(wanted)}"
        )
    if missing := sorted(key for key in info["missing_keys"] if not key.endswith("zero_point")):
        raise ModelError(f"{name} lacks {len(missing)} weights, first {missing[0]}")
    return model.eval()


def random_model(config: Any, device: torch.device, dtype: str = "auto") -> Any:
    """The same weights at every call."""
    if getattr(config, "quantization_config", None):
        raise ModelError(
            "random weights need a configuration without quantization_config; use --quantize fp8"
        )
    chosen = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    with _explained(config.name_or_path, "layers"), torch.random.fork_rng(), device:
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=chosen).eval()


def load_tokenizer(name: str) -> Any:
    with _explained(name, "tokenizer"):
        return AutoTokenizer.from_pretrained(name, config=load_config(name))
