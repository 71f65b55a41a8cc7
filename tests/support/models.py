"""Tiny random models of many families."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fusewright.models.probe import generate_options
from tests.support.environment import DEVICE

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": WINDOWED,
    "olmo2": {},
    "phi3": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "gpt_oss": EXPERTS | WINDOWED,
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
    "granitemoe": EXPERTS,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "qwen2": {},
    "granite": {"residual_multiplier": 0.25},
}


def tiny_config(family="qwen3", **changes):
    return AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)


def tiny_model(family="qwen3", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=dtype)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name or "sinks" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.to(DEVICE).eval()


def deep_model(family="qwen3", depth=5, **changes):
    """From five layers, those that repeat are compiled once."""
    if kinds := FAMILIES[family].get("layer_types"):
        changes["layer_types"] = (kinds * depth)[:depth]
    return tiny_model(family, num_hidden_layers=depth, **changes)


def tokens(batch=1, length=7):
    return torch.randint(2, 96, (batch, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def left_padded(batch=2, length=7):
    ids = tokens(batch, length)
    mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None] % length).long().to(DEVICE)
    return {"input_ids": ids * mask, "attention_mask": mask}


def generated_logits(model, inputs, steps=3, **options):
    """The logits of prefill and of each decode step, along fixed tokens."""
    settings = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, **generate_options(steps), **settings, **options)
    return torch.stack(output.logits, 1)


def in_fp32(model):
    return copy.deepcopy(model).float()


def sites_with(report, part, graph=None):
    return [site for site in report.sites if part in site.parts and graph in (None, site.graph)]
