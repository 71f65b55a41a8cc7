"""Which fields of a request are honored. Any other that would change the answer is refused by name."""

import json
import math
from collections.abc import Callable
from typing import Any

_MOST_STOPS, _LONGEST_STOP = 16, 1024
_TEXT_PARTS = ("text", "input_text", "output_text")

_Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, and its test


def _number(low: float, high: float) -> _Rule:
    return (
        f"a number from {low} to {high}",
        lambda value: type(value) in (int, float) and low <= value <= high,
    )


def _integer(low: float = -math.inf) -> _Rule:
    wording = "an integer" if low == -math.inf else f"an integer from {low} to 2^31"
    return wording, lambda value: type(value) is int and (low == -math.inf or low <= value < 2**31)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _are_stops(value: Any) -> bool:
    stops = _listed(value)
    return len(stops) <= _MOST_STOPS and all(
        isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops
    )


_TEXT: _Rule = "a string", lambda value: isinstance(value, str)
_FLAG: _Rule = "true or false", lambda value: isinstance(value, bool)
_OBJECT: _Rule = "an object", lambda value: isinstance(value, dict)
_SAMPLING = {"temperature": _number(0, 100), "top_p": _number(0, 1)}
_HONORED: dict[str, _Rule] = _SAMPLING | {
    "model": _TEXT,
    "prompt": ("one string that is not empty", lambda value: isinstance(value, str) and value != ""),
    "messages": ("a list of objects that is not empty", lambda value: _are_objects(value) and value != []),
    "input": ("a string or a list of objects", lambda value: isinstance(value, str) or _are_objects(value)),
    "instructions": _TEXT,
    "tools": ("a list of objects", _are_objects),
    "stream": _FLAG,
    "stream_options": _OBJECT,
    "chat_template_kwargs": _OBJECT,
    "generation_config": _TEXT,
    "seed": _integer(),
    "stop": (f"up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters", _are_stops),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), _integer(1)),
}
_HONORED_SETTINGS: dict[str, _Rule] = _SAMPLING | {
    "do_sample": _FLAG,
    "top_k": _integer(0),
    "min_p": _number(0, 1),
    "max_new_tokens": _integer(1),
    "eos_token_id": ("one or more integers", lambda value: all(map(_integer(-1)[1], _listed(value)))),
}
# The value that asks for what the server does anyway. Clients send many of these unasked.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("logprobs", "echo", "background"), False),
    "logit_bias": {},
    "suffix": "",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "modalities": ["text"],
    "include": [],
    "truncation": "disabled",
}
_NO_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("transformers_version", "_from_model_config", "bos_token_id", "pad_token_id", "use_cache"),
}


def honored(body: dict[str, Any], known: frozenset[str]) -> dict[str, Any]:
    """The request as the server acts on it, or `ValueError`. `known` are the fields that its route reads."""
    body = dict(body)
    ignores_eos = body.pop("ignore_eos", None)  # vLLM's, which load clients send
    if not isinstance(ignores_eos, bool | None):
        raise ValueError("ignore_eos must be true or false")
    if body.get("tool_choice") == "none":
        body |= {"tool_choice": None, "tools": None}
    needed = next(name for name in ("messages", "input", "prompt") if name in known)
    usable = known - ({"messages", "input", "prompt"} - {needed})
    kept = _checked(body, {name: rule for name, rule in _HONORED.items() if name in usable})
    if needed not in kept:
        raise ValueError(f"{needed} is missing")
    settings = _settings(kept.get("generation_config", "{}")) | ({"eos_token_id": -1} if ignores_eos else {})
    return kept | {"generation_config": json.dumps(settings)}


def _settings(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text)
    except ValueError:
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("generation_config must be a JSON object in a string")
    return _checked(settings, _HONORED_SETTINGS, "generation_config.")


def _checked(given: dict[str, Any], rules: dict[str, _Rule], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in given.items():
        if value is None or name in _NO_EFFECT or _is_neutral(name, value):
            continue
        if name not in rules:
            only = f"; only {json.dumps(_NEUTRAL[name])} is accepted" if name in _NEUTRAL else ""
            raise ValueError(f"{prefix}{name} is not supported{only}")
        wording, test = rules[name]
        if not test(value):
            raise ValueError(f"{prefix}{name} must be {wording}")
        kept[name] = value
    return kept


def _is_neutral(name: str, value: Any) -> bool:
    """`logprobs=0` asks for something, and `logprobs=false` does not."""
    return (
        name in _NEUTRAL
        and value == _NEUTRAL[name]
        and isinstance(value, bool) == isinstance(_NEUTRAL[name], bool)
    )


def require_text(messages: list[dict[str, Any]]) -> None:
    """For a text model, the server would drop any other part of a message."""
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if (kind := part["type"]) not in _TEXT_PARTS:
                raise ValueError(f"messages hold a part of type {kind!r}, and the model reads only text")
