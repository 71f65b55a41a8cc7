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


DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
SHARED_EXPERT = FAMILIES["qwen3_moe"] | {"shared_expert_intermediate_size": 32}
MODERN = {
    "qwen3_5_text": DELTA | {"rope_parameters": MROPE},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT | {"rope_parameters": MROPE},
    "qwen3_next": DELTA | SHARED_EXPERT,
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "shared_intermediate_size": 32,
    },
    "glm": {"partial_rotary_factor": 0.5},
    "cohere": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWED["layer_types"],
        "sliding_window": 8,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 96,
        "hidden_size_per_layer_input": 16,
    },
}


def tiny_config(family="qwen3", **changes):
    return AutoConfig.for_model(family, **COMMON | (FAMILIES | MODERN).get(family, {}) | changes)


def tiny_model(family="qwen3", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), dtype=dtype)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state then lasts for many tokens
            weight.data.uniform_(-5, -1)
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
