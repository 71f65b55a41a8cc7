"""A tokenizer as llguidance reads it: the bytes of each token, and which tokens a grammar allows."""

import functools
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer

from fusewright.integrations.serve.messages import Ready


class Vocabulary:
    def __init__(self, tokenizer: Any, ready: Ready) -> None:
        self.tokenizer, self.size = tokenizer, ready.vocabulary
        ends = ready.generation_config.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.stop_tokens = tuple(dict.fromkeys(end for end in ends if end is not None and end >= 0))

    @functools.cached_property
    def guided(self) -> LLTokenizer:
        """Reading it takes about a second. Raises `ValueError`."""
        return llguidance.hf.from_tokenizer(
            self.tokenizer, max(self.size, len(self.tokenizer)), list(self.stop_tokens) or None
        )

    def matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.guided, grammar, log_level=0)

    def bytes_of(self, token: int) -> bytes:
        return self.guided.decode_bytes([token]).removeprefix(b"\xff" * self.guided.is_special_token(token))

    def text_of(self, token: int) -> str:
        """A part of a character is written as OpenAI does."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))
