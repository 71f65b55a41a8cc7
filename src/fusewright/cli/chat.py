"""A conversation with a model, whose cache lasts from turn to turn."""

import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from fusewright.cli.options import progress
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.errors import ModelError


class Chat:
    def __init__(self, model: Any, tokenizer: Any, *, keeps_cache: bool) -> None:
        self._model, self._tokenizer, self._keeps_cache = model, tokenizer, keeps_cache
        self._messages: list[dict[str, str]] = []
        self._ids = torch.empty(0, dtype=torch.int64, device=model.device)  # all but the last are cached
        self._cache: Any = None

    def prompt(self, text: str) -> Tensor:
        """The whole conversation, with this message."""
        if self._tokenizer.chat_template:
            messages = [*self._messages, {"role": "user", "content": text}]
            ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
            return self._ids.new_tensor(ids["input_ids"])
        is_first = len(self._ids) == 0
        new = self._tokenizer(text if is_first else f"\n{text}", add_special_tokens=is_first)["input_ids"]
        if not new:
            raise ModelError("the prompt holds no tokens")
        return torch.cat([self._ids, self._ids.new_tensor(new)])

    def answer(self, text: str, ids: Tensor, **options: Any) -> None:
        """To the `prompt` of `text`."""
        if self._keeps_cache:
            options |= {CACHE_ARGUMENT: self._cache_for(ids), "return_dict_in_generate": True}
        output = self._model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **options)
        self._ids = (output.sequences if self._keeps_cache else output)[0]
        self._cache = output.get(CACHE_ARGUMENT) if self._keeps_cache else None
        answer = self._tokenizer.decode(self._ids[len(ids) :], skip_special_tokens=True)
        self._messages += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    def _cache_for(self, ids: Tensor) -> Any:
        """A template may drop the reasoning from earlier turns. Only full layers can be cropped."""
        cached, cache = len(self._ids) - 1, self._cache
        if type(cache) is not DynamicCache:
            return None
        both = min(cached, len(ids) - 1)
        if (same := int((self._ids[:both] == ids[:both]).cumprod(0).sum())) == cached:
            return cache
        if same == 0 or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return None
        cache.crop(same - cached)
        return cache


def messages() -> Iterator[str]:
    """The lines of the first rank's input. A user may take longer than any collective should."""
    group: Any = None
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
    while True:
        line = [""]
        if group is None or dist.get_rank() == 0:
            if sys.stdin.isatty():
                progress.print("> ", end="")
            line = [sys.stdin.readline()]
        if group is not None:
            dist.broadcast_object_list(line, 0, group)
        if not line[0]:
            return
        if text := line[0].strip():
            yield text
