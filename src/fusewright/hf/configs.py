"""A model's configuration by its hub name, folder or `config.json`, and what follows from it."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from fusewright.compat.loader import optional_file
from fusewright.errors import ModelError, first_line, is_out_of_memory
from fusewright.files import json_object, read_text
from fusewright.hf.experts.adapters import expert_modules

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


@contextlib.contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ModelError(
            f"a weights file of {name} is damaged or cut off: {_cut_off(name) or first_line(error)}"
        ) from error
    except Exception as error:  # Transformers, the hub and each file format have their own
        if is_out_of_memory(error):
            raise ModelError(f"{name} does not fit in memory: {first_line(error)}") from error
        raise ModelError(f"cannot load the {what} of {name}: {first_line(error)}") from error


def _cut_off(name: str) -> str | None:
    """safetensors does not say which tensor is the first to end past its file."""
    for path in sorted(Path(name).glob("*.safetensors")):
        with (
            contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, OSError),
            path.open("rb") as file,
        ):
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            ends = {
                key: own["data_offsets"][1]
                for key, own in json.loads(file.read(min(length, size))).items()
                if key != "__metadata__"
            }
            if lost := [key for key in ends if 8 + length + ends[key] > size]:
                return f"{path.name} ends in {min(lost, key=ends.__getitem__)}"
    return None


def load_config(name: str, **options: Any) -> Any:
    """`options` are the hub's. An adapter has the configuration of its base model."""
    name = adapter_base(name, options) or name
    path = Path(name)
    if name.startswith((".", "/", "~")) and not path.exists():
        raise ModelError(f"there is no model at {name}")
    if path.exists() and not options.get("trust_remote_code"):
        with explained(name, "configuration"), tempfile.TemporaryDirectory() as folder:
            file = path / options.get("subfolder", "") / "config.json" if path.is_dir() else path
            settings = json_object(read_text(file, "configuration"), file.name)
            if settings.get("model_type") not in CONFIG_MAPPING:
                raise ValueError(f"Transformers knows no model_type {settings.get('model_type')!r}")
            Path(folder, "config.json").write_text(json.dumps(settings))  # Transformers refuses a BOM
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = name
        return _with_side_file(config, name, options)
    try:
        with explained(name, "configuration"):
            config = AutoConfig.from_pretrained(name, **{"trust_remote_code": False} | options)
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        cause = first_line(error.__cause__)
        raise ModelError(f"{name} is neither a folder nor a model that the hub gives us: {cause}") from error
    return _with_side_file(config, name, options)


def json_beside(name: str, file: str, options: dict[str, Any]) -> dict[str, Any] | None:
    if Path(name).is_file():
        return None
    path = optional_file(name, file, options)
    with explained(name, "configuration"):
        return json_object(read_text(Path(path), "configuration"), file) if path else None


def adapter_base(name: str, options: dict[str, Any]) -> str | None:
    """The model that a folder of PEFT adapters, without a model of its own, belongs to."""
    settings = json_beside(name, "adapter_config.json", options)
    if settings is None or json_beside(name, "config.json", options) is not None:
        return None
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or base in ("", name):
        raise ModelError(f"adapter_config.json of {name} names no base model")
    if json_beside(base, "adapter_config.json", {}) and not json_beside(base, "config.json", {}):
        raise ModelError(f"the base of {name} is {base}, which is an adapter too")
    return base


def _with_side_file(config: Any, name: str, options: dict[str, Any]) -> Any:
    """Older checkpoints describe their quantization in a file of their library's."""
    for file, method in () if quantization_of(config) else _SIDE_FILES.items():
        if (settings := json_beside(name, file, options)) is not None:
            config.quantization_config = settings | {"quant_method": method}
    return config


def quantization_of(config: Any) -> dict[str, Any] | None:
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return stored if stored is None or isinstance(stored, dict) else stored.to_dict()


def model_class(config: Any) -> Any:
    """A checkpoint that was saved with a vision tower is loaded with it."""
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if wrapper and (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or wrapper.__name__ in (config.architectures or ())
    ):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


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
    with explained(config.name_or_path, "layers"), torch.device("meta"):
        skeleton = model_class(config).from_config(config)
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
