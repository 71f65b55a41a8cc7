"""Checkpoints of random weights in the published formats, at a real model's size."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from fusewright.dtypes import is_fp8
from fusewright.hf.loading import random_model
from fusewright.hf.plan import described_headers
from fusewright.quant.schemes import FP8_DYNAMIC, Description, Scheme, compressed_tensors_config

_IGNORED = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]
DESCRIPTIONS = {
    "fp8": compressed_tensors_config(FP8_DYNAMIC, _IGNORED),
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "w4a16": compressed_tensors_config(Scheme("pack-quantized", "int4", 128), _IGNORED),
    "mxfp4": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}


def _filled(key: str, like: Tensor, device: torch.device) -> Tensor:
    """Weights come out with a deviation of about 0.02."""
    tensor = torch.empty_like(like, device=device)
    if is_fp8(like.dtype):
        return torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, 5).to(like.dtype)
    if key.endswith("_scales"):
        return tensor.fill_(120)
    if not tensor.is_floating_point():
        return tensor.view(torch.uint8).random_().view(like.dtype)
    return (
        tensor.fill_(1)
        if "norm" in key
        else tensor.uniform_(0.003, 0.005)
        if "scale" in key
        else tensor.normal_(0, 0.02)
    )


def write_packed(config: Any, precision: str, folder: Path, device: torch.device) -> int:
    """The same at every call. Returns its size in bytes."""
    skeleton = random_model(config, torch.device("meta"))
    packed = described_headers(skeleton, Description.of(DESCRIPTIONS[precision]))
    layers = {key.removesuffix(suffix) for key in packed for suffix in (".weight_packed", "_blocks")}
    plain = {
        key: own for key, own in skeleton.state_dict().items() if key.removesuffix(".weight") not in layers
    }
    torch.manual_seed(0)
    state = {
        key: _filled(key, own, device).cpu() if own.is_meta else own for key, own in (plain | packed).items()
    }
    skeleton.config.quantization_config = DESCRIPTIONS[precision]
    skeleton.config.architectures = [type(skeleton).__name__]
    skeleton.config.save_pretrained(folder)
    save_torch_state_dict(state, folder)
    return sum(tensor.nbytes for tensor in state.values())


def write_tokenizer(vocabulary: int, folder: Path) -> None:
    """The bytes, and then made-up words, so that a server has text to send for every token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(f"\u0120w{index}" for index in range(len(alphabet), vocabulary - 1)), "<|end|>"]
    own = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=own, eos_token=words[-1]).save_pretrained(folder)
