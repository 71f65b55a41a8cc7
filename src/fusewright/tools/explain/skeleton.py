"""A model without weights, built from its configuration as Transformers would load it."""

import copy
from typing import Any

import torch
from transformers.quantizers import AutoHfQuantizer

from fusewright.errors import ModelError, first_line
from fusewright.hf.configs import model_class, quantization_of
from fusewright.hf.quantizer import PackedConfig
from fusewright.quant.schemes import METHODS
from fusewright.reporting.site import Code, Reason


def build_skeleton(config: Any, dtype: str = "auto") -> tuple[Any, list[Reason]]:
    """On the meta device. The notes say where a real load may differ."""
    config, notes = copy.deepcopy(config), []
    stored = quantization_of(config)
    vars(config).pop("quantization_config", None)
    chosen = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    try:
        with torch.device("meta"):
            model = model_class(config).from_config(config, dtype=chosen, trust_remote_code=False)
            if stored and stored.get("quant_method") in ("fp8", *METHODS):
                _quantize_as_stored(model, stored)
            elif stored:
                message = (
                    f"the checkpoint's {stored.get('quant_method')} weights are planned as {model.dtype}; "
                    "layers that its library keeps quantized stay with that library"
                )
                notes.append(Reason(Code.ASSUMED, message))
    except Exception as error:  # each model checks its sizes in its own way
        name = config.name_or_path or config.model_type
        raise ModelError(f"cannot build the layers of {name}: {first_line(error)}") from error
    return model.eval(), notes


def _quantize_as_stored(model: Any, stored: dict[str, Any]) -> None:
    is_ours = stored["quant_method"] in METHODS
    quantizer = AutoHfQuantizer.from_config(PackedConfig(stored) if is_ours else stored, pre_quantized=True)
    default = torch.get_default_dtype()
    torch.set_default_dtype(model.dtype)  # as during a load
    try:
        quantizer.preprocess_model(model)
    finally:
        torch.set_default_dtype(default)
    model.hf_quantizer, model.config.quantization_config = (
        quantizer,
        stored if is_ours else quantizer.quantization_config,
    )
