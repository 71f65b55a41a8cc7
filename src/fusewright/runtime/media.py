"""Tells the steps that hold images, video or audio from those that are text, and can share its graphs."""

from typing import Any

from fusewright.compat.transformers import MEDIA_INPUTS

_TOKEN_TYPES = "mm_token_type_ids"  # zero for text
_LAYOUT = (_TOKEN_TYPES, "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_position_ids")


def has_media(inputs: dict[str, Any]) -> bool:
    given = (inputs[name] for name in MEDIA_INPUTS if name in inputs)
    return any(any(item.values()) if isinstance(item, dict) else item is not None for item in given)


def without_media_layout(inputs: dict[str, Any]) -> dict[str, Any]:
    """`generate()` goes on passing where the media lay, though the positions already say so.

    Later tokens are text. A prompt's types are read, since its media may have come as `inputs_embeds`.
    """
    types = inputs.get(_TOKEN_TYPES)
    if inputs.get("position_ids") is None or (types is not None and types.shape[-1] > 1 and types.any()):
        return inputs
    return {name: item for name, item in inputs.items() if name not in _LAYOUT and name not in MEDIA_INPUTS}
