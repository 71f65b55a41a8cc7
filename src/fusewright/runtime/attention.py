"""Our attention op behind Transformers' attention and mask hooks."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from fusewright import ops
from fusewright.compat.dispatch import autocast_dtype
from fusewright.compat.transformers import attention_implementation, takes_any_attention
from fusewright.ops.attn.spec import AttentionSpec
from fusewright.ops.dispatch import needs_gradients
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import latent
from fusewright.runtime.cache_layers import Ring

NAME = "fusewright"
PAGED = "fusewright_paged"  # the option under which a paged step gives a layer its attention


def unpadded_mask(batch: int, tokens: int, device: torch.device) -> Tensor:
    """A mask of ones whose strides show a compiled graph that it holds no padding."""
    return torch.ones((), dtype=torch.bool, device=device).expand(batch, tokens)


def _on_ring(options: dict[str, Any]) -> dict[str, Any]:
    """The same mask, for the keys in the order in which a `WindowLayer` gives them."""
    (start, positions), sees, padding = (
        options["q_offset"],
        options["mask_function"],
        options.get("attention_mask"),
    )
    known, held = positions.clamp_min(0), (positions >= 0).expand(options["batch_size"], -1)
    held = held if padding is None else held & padding.index_select(1, known.clamp_max(padding.shape[1] - 1))
    return options | {
        "q_offset": start,
        "kv_length": positions.shape[0],
        "mask_function": lambda batch, head, query, slot: sees(batch, head, query, known[slot]),
        "attention_mask": held,
        "allow_is_causal_skip": False,
    }


def _mask(**options: Any) -> Tensor | None:
    if isinstance(options.get("q_offset"), Ring):
        options = _on_ring(options)
    padding, tokens = options.get("attention_mask"), options["q_length"]
    unpadded = padding is not None and padding.stride(-1) == 0 and tokens > 1 and padding.shape[-1] == tokens
    if unpadded and options.get("allow_is_causal_skip", True):
        if options.get("mask_function") is causal_mask_function:
            return None
        options |= {"attention_mask": None, "allow_is_causal_skip": False}
    mask: Tensor | None = sdpa_mask(**options)
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """As for SDPA, no mask means causal attention among the first keys."""
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if (dtype := autocast_dtype(query.device)) is not None:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    wants_weights = options.get(
        "output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)
    )
    if getattr(module, latent.DEFERS, False):
        extras = (softcap, sinks, options.get(PAGED), options.get("position_bias"))
        is_plain = all(extra is None for extra in extras) and not (wants_weights or options.get("dropout"))
        if is_plain and query.shape[2] == 1 and not latent.is_watched(module):
            return latent.attend_absorbed(module, query, key, value, attention_mask, scale), None
        key, value = latent.expanded(module, key, value)
    if (paged := options.get(PAGED)) is not None:  # torch 2.11 cannot trace the truth of a partial
        if not is_causal or attention_mask is not None or options.get("position_bias") is not None:
            raise ValueError("paged attention is causal, and takes no mask or position bias")
        return paged(query, key, value, scale=scale, softcap=softcap, sinks=sinks), None
    if "write_index" in options:
        raise ValueError(
            "start continuous batching with model.init_continuous_batching() or generate_batch()"
        )
    trains = options.get("dropout") or needs_gradients((query, key, value))
    if options.get("position_bias") is not None or (trains and softcap is None and sinks is None):
        result: tuple[Tensor, None] = sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, **options
        )
        return result
    if options.get("dropout"):
        raise ValueError("attention dropout needs model.set_attn_implementation('eager'), or model.eval()")
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    out = ops.attention(
        query, key, value, attention_mask, causal=causal, scale=scale, softcap=softcap, sinks=sinks
    )
    if not wants_weights:
        return out, None
    return out, AttentionSpec(scale, causal, softcap).probabilities(query, key, attention_mask, sinks).to(
        out.dtype
    )


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)


def why_not_swapped(model: PreTrainedModel) -> Reason | None:
    current = attention_implementation(model)
    if current not in (NAME, "sdpa", "eager"):
        return Reason(
            Code.SKIPPED, f"attention stays with {current}; load the model with attn_implementation='sdpa'"
        )
    if not takes_any_attention(model):
        return Reason(
            Code.SKIPPED, "attention stays as it is, since the model does not support attention backends"
        )
    return None
