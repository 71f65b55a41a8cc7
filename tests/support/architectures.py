"""A tiny random model of any architecture that Transformers has, from its default configuration."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from tests.support.environment import DEVICE

ARCHITECTURES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
VOCABULARY, WINDOW = 128, 8
_MOST_WEIGHTS = 100_000_000
# An indexer keeps many heads. With few, its rectified scores tie at zero, and top-k may take either key.
_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size "
    "embedding_dim lru_width text_hidden_size codebook_dim out_hidden_size projection_dim "
    "text_embed_dim attention_hidden_size d_embed input_embedding_size output_embedding_size "
    "hidden_dim",
    96: "intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "d_inner intermediate_size_mlp dense_intermediate_size dim_ff mlp_dim "
    "prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "o_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "expert_intermediate_size index_head_dim index_n_heads",
    16: "head_dim d_kv d_head kv_channels kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "dim_head linear_key_head_dim linear_value_head_dim global_head_dim "
    "hidden_size_per_layer_input mamba_d_state state_size ssm_state_size mamba_d_head "
    "mamba_head_dim chunk_size mamba_chunk_size linear_head_dim swa_head_dim",
    WINDOW: "sliding_window attention_chunk_size attention_window_size window_size rotary_dim "
    "mamba_n_heads mamba_num_heads index_topk laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads zero_expert_num "
    "swa_num_attention_heads",
    2: "num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
]
_DEPTHS += ["num_decoder_layers"]


_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_HALF_MROPE = {
    "rope_parameters": _MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
}
# What these text models need, beyond smaller sizes.
_NEEDS = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3, "num_key_value_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "emu3": {"vocabulary_map": {"<image>": 127}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 126},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 126},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "glm4v_text": _MROPE,
    "glm4v_moe_text": _HALF_MROPE,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_d_head": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mistral4": {"head_dim": 32},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "reformer": {"axial_pos_embds_dim": [16, 48]},
}


def _shrunk(config, heads_share_keys, keeps_head_size):
    """Two layers, or one of each kind."""
    old = config.to_dict()
    depth = next((old[name] for name in _DEPTHS if type(old.get(name)) is int), 0)
    per_layer = [name for name, item in old.items() if isinstance(item, list) and len(item) == depth > 4]
    kinds = [repr([old[name][index] for name in per_layer]) for index in range(depth)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    kept = kept if depth < 2 or kinds[kept[-1]] == kinds[-1] else [*kept, depth - 1]
    new = {name: _SIZES[name] for name, size in old.items() if name in _SIZES and type(size) is int}
    new |= {
        name: _SIZES[name]
        for name in ("vocab_size", "head_dim", "n_routed_experts", "num_experts_per_tok")
        if old.get(name, 0) is None
    }
    new |= {name: len(kept) for name in _DEPTHS if type(old.get(name)) is int}
    new |= {name: [old[name][index] for index in kept] for name in per_layer}
    if "num_key_value_heads" in old:
        new["num_key_value_heads"] = 1 if old["num_key_value_heads"] == 1 else 2 if heads_share_keys else 4
    if "swa_num_key_value_heads" in old:
        new["swa_num_key_value_heads"] = 2 if heads_share_keys else 4
    if "qk_head_dim" in old:
        new["qk_head_dim"] = 32
    if "attn_layer_period" in old:
        new |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "attention_types" in old:
        new |= {"attention_types": [[["global", "local"], 1]]}
    if (
        keeps_head_size
        and type(old.get("num_attention_heads")) is int
        and type(old.get("hidden_size")) is int
    ):
        size = old.get("head_dim") or old["hidden_size"] // old["num_attention_heads"]
        new |= {"hidden_size": 2 * size, "num_attention_heads": 2}
        new |= {
            name: value for name, value in (("head_dim", size), ("num_key_value_heads", 2)) if name in old
        }
    for name, token in old.items():
        if (
            name.endswith(("_token_id", "_token_index"))
            and token is not None
            and not (type(token) is int and token < 4)
        ):
            new[name] = (
                0
                if name.startswith("pad")
                else 1
                if name.startswith(("bos", "eos", "decoder"))
                else 127 - len(new) % 30
            )
    if "is_decoder" in old and not old.get("is_encoder_decoder"):
        new["is_decoder"] = True
    new |= _NEEDS.get(config.model_type, {})
    for name in config.sub_configs:
        if name not in new and isinstance(part := getattr(config, name, None), PreTrainedConfig):
            new[name] = {key: item for key, item in part.to_dict().items() if key != "per_layer_config"}
            new[name] |= _shrunk(part, heads_share_keys, keeps_head_size)
    return new


def _build(name, dtype, *variant):
    kind = CONFIG_MAPPING[name]
    config = kind(**_shrunk(kind(), *variant))
    auto = (
        AutoModelForImageTextToText
        if name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        else AutoModelForCausalLM
    )
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype)
    for key, weight in model.named_parameters():
        if (
            weight.dim() >= 2 and weight.is_floating_point()
        ):  # large enough for attention to tell tokens apart
            weight.data.normal_(
                0, 0.7 / (weight.shape[-1] if "conv" not in key else weight[0].numel()) ** 0.5
            )
    model.generation_config.update(
        eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, max_length=None
    )
    return model.to(DEVICE).eval()


def tiny_architecture(name, run, dtype=torch.float32):
    """A function that builds the model, and what `run` gave for it. Raises the first error if it cannot."""
    errors = []
    for variant in ((True, False), (False, False), (True, True)):
        try:
            return (lambda variant=variant: _build(name, dtype, *variant)), run(_build(name, dtype, *variant))
        except Exception as error:
            errors.append(error)
    raise errors[0]
