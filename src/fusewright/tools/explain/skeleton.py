"""A model without weights, built from its configuration as Transformers would load it."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer

from fusewright.errors import ModelError, first_line
from fusewright.reporting.site import Code, Reason

_KEPT_QUANTIZED = ("fp8", "compressed-tensors")


def build_skeleton(config: Any, dtype: str = "auto") -> tuple[Any, list[Reason]]:
    """On the meta device. The notes say where a real load may differ."""
    config, notes = copy.deepcopy(config), []
    stored = vars(config).pop("quantization_config", None)
    stored = stored if stored is None or isinstance(stored, dict) else stored.to_dict()
    chosen = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=chosen, trust_remote_code=False)
            if stored and stored.get("quant_method") in _KEPT_QUANTIZED:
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
    quantizer = AutoHfQuantizer.from_config(stored, pre_quantized=True)
    if stored["quant_method"] == "compressed-tensors":  # FP8's would expand the weights for want of a GPU
        quantizer.validate_environment()
    default = torch.get_default_dtype()
    torch.set_default_dtype(model.dtype)  # as during a load
    try:
        quantizer.preprocess_model(model)
    finally:
        torch.set_default_dtype(default)
    model.hf_quantizer, model.config.quantization_config = quantizer, quantizer.quantization_config
