"""Transformers: its configurations, caches and the steps of its generation loop."""

import contextlib
import copy
import inspect
import logging
import math
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import StaticLayer
from transformers.generation import GenerationConfig, GenerationMixin

from fusewright.compat.private import moved, private

get_model_conversion_mapping: Any = private("conversion_mapping:get_model_conversion_mapping")
revert_weight_conversion: Any = private("core_model_loading:revert_weight_conversion")
MEDIA_INPUTS: Any = private("generation.utils:MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL")
MtpModel: Any = private("modeling_layers:MtpModel")
MODULES_TO_PATCH_FOR_QUANTIZATION: Any = private("quantizers.base:MODULES_TO_PATCH_FOR_QUANTIZATION")
FineGrainedFP8HfQuantizer: Any = private("quantizers.quantizer_finegrained_fp8:FineGrainedFP8HfQuantizer")
maybe_install_capturing_hooks: Any = private("utils.output_capturing:maybe_install_capturing_hooks")
# Renamed during 5.x.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
_BACKENDS = ("sdpa", "flash_attn", "attention_backend")
_STEPS = (
    "_prepare_generation_config",
    "_prefill",
    "_prepare_position_ids_for_generation",
    "_supports_logits_to_keep",
    "_update_model_kwargs_for_generation",
)
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # as `generate` takes it


def given_cache(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in CACHE_ARGUMENTS if kwargs.get(name) is not None), None)


def allow_hidden_states(model: PreTrainedModel) -> None:
    """Transformers would install its hooks in the first call that asks for them, under a lock."""
    maybe_install_capturing_hooks(model.get_decoder())


def load_mtp_head(model: PreTrainedModel) -> Any:
    """From the checkpoint that the model came from."""
    if getattr(model.config.get_text_config(), "num_mtp_layers", None) is None:
        raise ValueError(
            "use_mtp needs a model with a multi-token head, and its config has no num_mtp_layers"
        )
    return MtpModel.from_pretrained(model, device_map={"": model.device}).eval()


def configs_of(model: nn.Module) -> list[Any]:
    """Each configuration that one of its modules holds."""
    found = [vars(module).get("config") for module in model.modules()]
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


def give_own_config(model: PreTrainedModel) -> None:
    """Models built from one configuration object share it, so it is copied before it is changed."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for holder in (*model.modules(), getattr(model, "hf_quantizer", None)):
        if id(config := getattr(holder, "config", None)) in copies and config is not None:
            holder.config = copies[id(config)]  # type: ignore[union-attr]


def attention_implementation(model: PreTrainedModel) -> str | None:
    return implementation_of(model.config.get_text_config())


def implementation_of(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def takes_any_attention(model: PreTrainedModel) -> bool:
    """Whether the model's attention goes through the hook, with the options that other backends need."""
    sdpa, flash, any_backend = (getattr(model, f"_supports_{kind}", False) for kind in _BACKENDS)
    is_decoder = sdpa and flash and not model.config.is_encoder_decoder
    return bool((any_backend or is_decoder) and getattr(model, "_can_set_attn_implementation", bool)())


def use_attention(model: PreTrainedModel, name: str | None) -> None:
    """Also for layers that were copied from the model's, and so have a configuration of their own."""
    give_own_config(model)
    text = model.config.get_text_config()
    before = text._attn_implementation
    parts = [key for key in model.config.sub_configs if getattr(model.config, key) is text]
    model.set_attn_implementation(dict.fromkeys(parts, name) if parts else name)
    for module in model.modules():
        config = vars(module).get("config")
        if type(config) is type(text) and config._attn_implementation == before != name:
            module.config = copy.deepcopy(config)
            module.config._attn_implementation = name


def loads_as_separate_experts(module: Any) -> bool:
    """Whether, for a compressed-tensors checkpoint, Transformers replaces these experts by a list of MLPs."""
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    return patch is not None and "compressed-tensors" in patch["quantization_methods"]


def checkpoint_names(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """These tensors as `save_pretrained` would name them."""
    reverted: dict[str, Tensor] = revert_weight_conversion(model, dict(state))
    return reverted


def save_experts_plainly(model: PreTrainedModel) -> None:
    """The conversions by which a quantizer has expanded a checkpoint's experts cannot be reversed."""
    if isinstance(model.config.quantization_config, dict):  # ours, which expands none
        return
    quantizer = model.hf_quantizer
    own = quantizer.get_weight_conversions() if getattr(quantizer, "use_fp8_kernel", False) else None
    model._weight_conversions = own and [*get_model_conversion_mapping(model, add_legacy=False), *own]


def saves_only_adapters(model: PreTrainedModel) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def use_experts(module: Any, name: str | None) -> None:
    """For a whole model, or for one layer's experts. `None` changes nothing."""
    if name is not None:
        module.config.get_text_config()._experts_implementation = name


@contextlib.contextmanager
def block_scales_kept(needed: bool) -> Iterator[None]:
    """Transformers would expand a block-scaled checkpoint wherever it has no kernel for one."""
    if not needed:
        yield
        return
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        yield


@contextlib.contextmanager
def without_kernel_advice() -> Iterator[None]:
    """Transformers would tell the user to install kernels for code that only a probe runs."""
    logger, own = logging.getLogger("transformers.integrations.hub_kernels"), threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != own

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)


def max_positions(model: PreTrainedModel) -> float:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf


def static_length(cache: Cache | None) -> int | None:
    """The length of a cache whose tensors never move."""
    layers = getattr(cache, "layers", None)
    if not layers or getattr(cache, "offloading", False):
        return None
    if not all(isinstance(layer, StaticLayer) and layer.is_initialized for layer in layers):
        return None
    return max(int(layer.max_cache_len) for layer in layers)


class Generation:
    """The private steps of `generate`, so that a model's own overrides of them still apply."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    @staticmethod
    def unavailable(model: PreTrainedModel) -> str | None:
        lacking = (f"this Transformers has no {name}" for name in _STEPS if not hasattr(model, name))
        return next(lacking, moved(MEDIA_INPUTS))

    def settings(self, given: Any, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The merged generation configuration, and the arguments that are left for the model."""
        config, _ = self._model._prepare_generation_config(given or GenerationConfig())  # None is slower
        return config, config.update(**overrides)

    def prefill(self, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
        return self._model._prefill(input_ids, config, model_kwargs, is_first_iteration=True)

    def text_inputs(self, input_ids: Tensor, mask: Tensor) -> dict[str, Any]:
        """The `model_kwargs` that `generate` would make for a prompt."""
        kwargs: dict[str, Any] = {"attention_mask": mask}
        if "position_ids" in inspect.signature(self._model.forward).parameters:
            kwargs["position_ids"] = self._model._prepare_position_ids_for_generation(input_ids, kwargs)
        return (
            kwargs
            | ({"logits_to_keep": 1} if self._model._supports_logits_to_keep() else {})
            | {"use_cache": True}
        )

    def advance(self, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        updated: dict[str, Any] = self._model._update_model_kwargs_for_generation(
            outputs, model_kwargs, is_encoder_decoder=False
        )
        return updated

    def overridden(self) -> str | None:
        """Which of the steps between two tokens is not Transformers' usual one."""
        for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
            if getattr(getattr(self._model, name), "__func__", None) is not getattr(GenerationMixin, name):
                return f"the model's own {name}"
        return None

    def decoding(self) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any]
        context = getattr(self._model, "_optimize_model_for_decode", contextlib.nullcontext)()
        return context

    @staticmethod
    def mask_length(config: Any, mask: Tensor | None) -> int | None:
        """`generate` drops a mask of ones."""
        return getattr(config, "_mask_length", None) if mask is None else mask.shape[1]

    @staticmethod
    def pad_token(config: Any) -> Tensor | None:
        token: Tensor | None = config._pad_token_tensor
        return token
