"""The layers of Transformers' caches, which differ between its versions."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, cache_utils
from transformers.cache_utils import LinearAttentionLayer, StaticLayer

# Those of sparse attention, whose indexer has keys of its own. Transformers 5.17 has others.
DynamicCompressedLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", None)
StaticCompressedLayer: Any = getattr(cache_utils, "StaticCompressedLayer", StaticLayer)


def self_attention_part(cache: Any) -> Any:
    """A decoder that could have an encoder may wrap its cache, though it has none."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def has_recurrent_layers(config: Any) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) for layer in DynamicCache(config=config).layers)


def is_dummy(layer: Any) -> bool:
    return type(layer) is getattr(cache_utils, "DummyLayer", None)


def scan_states(layer: Any) -> tuple[Tensor, ...]:
    states = layer.recurrent_states.values() if isinstance(layer, LinearAttentionLayer) else ()
    return tuple(state for state in states if state is not None)


def recurrent_parts(layer: Any) -> tuple[Tensor, ...]:
    """Its convolutions' inputs and its recurrent states, if it has any."""
    inputs = layer.conv_states.values() if isinstance(layer, LinearAttentionLayer) else ()
    return *(own for own in inputs if own is not None), *scan_states(layer)


def count_tokens(layer: Any, length: int) -> None:
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)
