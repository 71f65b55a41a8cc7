"""Copies between Transformers' cache and the runner's, so that no call writes to one that a user holds."""

from typing import Any

from transformers import DynamicCache, DynamicLayer

from fusewright.compat.cache import is_dummy, recurrent_parts
from fusewright.runtime.cache import CacheLayout, RunnerCache


def why_not_taken_over(cache: Any, layout: CacheLayout) -> str | None:
    """A `DynamicCache` that was made without a configuration has plain layers for sliding ones too."""
    if type(cache) is not DynamicCache or cache.offloading:
        return (
            f"the {'offloaded ' * getattr(cache, 'offloading', False)}{type(cache).__name__} that was given"
        )
    for index, (_, stock) in enumerate(layout):
        layer = cache.layers[index] if index < len(cache.layers) else DynamicLayer()
        is_plain = (
            type(layer) is DynamicLayer and not recurrent_parts(stock) and hasattr(stock, "sliding_window")
        )
        if not (type(layer) is type(stock) or is_plain or is_dummy(stock)) or getattr(
            layer, "record_past", False
        ):
            return f"layer {index} of the cache that was given"
    if cached_tokens(cache) == 0 and any(map(recurrent_parts, cache.layers)):
        return "a cache that does not count its tokens"
    return None


def cached_tokens(cache: DynamicCache | None) -> int:
    is_filled = cache is not None and any(getattr(layer, "is_initialized", False) for layer in cache.layers)
    return int(cache.get_seq_length()) if cache is not None and is_filled else 0


def keeps_whole_windows(cache: Any) -> bool:
    return type(cache) is DynamicCache and not any(
        getattr(layer, "is_sliding", False) for layer in cache.layers
    )


def take_over(own: RunnerCache, given: DynamicCache) -> None:
    if length := cached_tokens(given):
        for index, layer in enumerate(own.layers):
            try:
                if layer.state:
                    layer.take_over(_filled(given, index), length)
            except ValueError as error:
                raise ValueError(f"layer {index} of the cache that was given does not fit: {error}") from None
        own.cursor.length = length


def _filled(cache: DynamicCache, index: int) -> Any:
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if layer is None or getattr(layer, "keys", True) is None:
        raise ValueError("it is empty")
    return layer


def export(own: RunnerCache, config: Any, length: int, given: DynamicCache | None = None) -> DynamicCache:
    """The first `length` tokens, as Transformers' `generate` leaves them: in `given`, if there is one."""
    cache = DynamicCache(config=config)
    cache.layers = cache.layers or [DynamicLayer() for _ in own.layers]  # if the config lists none
    for index, (layer, stock) in enumerate(zip(own.layers, cache.layers, strict=False)):
        if given is not None and (index >= len(given.layers) or type(given.layers[index]) is DynamicLayer):
            stock = DynamicLayer()
        layer.export(stock, length)
        if given is not None:  # one at a time, so that the old layers' memory serves the new
            given.layers[index : index + 1] = [stock]
    return cache if given is None else given
