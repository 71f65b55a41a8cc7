"""Drafters that read the model's hidden states: its own multi-token head, and DFlash's block diffusion.

Their code is Transformers', captured uncompiled on a static cache. How many tokens a step kept is known only
on the GPU, so each draft reads the last `_WINDOW` positions anew, whatever is in the cache already.
"""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.errors import first_line
from fusewright.models.weights import WeightBytes
from fusewright.runtime.cache import RunnerCache, UnsupportedCache
from fusewright.runtime.cache_layers import KVLayer
from fusewright.runtime.request import Request
from fusewright.runtime.shapes import MAX_DRAFT_STEP, first_capacity, grown_capacity
from fusewright.runtime.speculation.drafter import Accepted, Draft, Drafter
from fusewright.runtime.speculation.length import StepCost
from fusewright.runtime.workspace import Workspace

_WINDOW = 2 * MAX_DRAFT_STEP
_MOST_UNREAD = _WINDOW - MAX_DRAFT_STEP - 4  # leaves room for a step, and for the head's own guesses
_CHUNK = 1024  # of a prompt
_UNFUSED = 4  # an uncompiled layer has about so many times the kernels


class _HeadCache(RunnerCache):
    first_query = 0  # among a step's slots

    def get_query_offset(self, layer_idx: int = 0) -> Tensor:
        return self.cursor.slots[self.first_query].clone()


class Head(Drafter):
    """Slot `i` of its cache is for a hidden state, and for the token that was chosen from that."""

    _block = 0  # slots that a draft takes after those

    def __init__(self, parts: list[Any], hidden_size: int, space: Workspace) -> None:
        """`parts` are the modules that it runs, its own first. Raises `UnsupportedCache`."""
        self._parts, self._space, own = nn.ModuleList(parts), space, parts[0]
        ids, stock = torch.ones(1, 2, dtype=torch.int64, device=space.device), DynamicCache()
        try:
            with torch.no_grad():
                hidden = torch.ones(1, 2, hidden_size, dtype=own.dtype, device=space.device)
                self._forward(
                    ids, hidden, torch.arange(2 + self._block, device=space.device)[None], None, stock
                )
        except Exception as error:  # any model may refuse the made-up input
            raise UnsupportedCache(f"it raised {first_line(error)!r} on a call of two tokens") from error
        if not all(map(KVLayer.replaces, stock.layers)):
            raise UnsupportedCache("its cache holds more than keys and values")
        self._cache = _HeadCache([(KVLayer, layer) for layer in stock.layers], space.device)
        self._cost = StepCost(WeightBytes.of(parts, own.config), _UNFUSED * len(stock.layers), space.device)

    @abstractmethod
    def _forward(
        self, ids: Tensor, hidden: Tensor, positions: Tensor, mask: Tensor | None, cache: Any
    ) -> Tensor:
        """The draft. `positions` are those of `ids`, and of a block after them."""

    def cost(self, count: int) -> float:
        return self._cost(self._cache.batch, _WINDOW) if count else 0.0

    @contextlib.contextmanager
    def serving(
        self, request: Request, positions: Tensor | None, hidden_states: Tensor | None
    ) -> Iterator[None]:
        assert hidden_states is not None
        hidden, space = hidden_states[:, :-1].nan_to_num(), self._space
        (batch, count, size), known = hidden.shape, request.ids.shape[1]
        ids = F.pad(request.ids, (count - known, 0))
        self._uncounted, self._unread = count - known, _MOST_UNREAD
        self._longest = self._uncounted + request.config.max_length + 2 * _WINDOW
        self._cache.allocate(batch, first_capacity(batch, count + 1, self._longest - count))
        self._weights = list(self._parts.parameters())
        self._shift = space.holding("shift", ids.new_zeros(1, 1) if positions is None else positions - count)
        self._end = space.buffer("end", 1)
        for start in range(0, count, _CHUNK):
            own = slice(start, min(start + _CHUNK, count))
            self._run(ids[:, own], hidden[:, own], self._end.fill_(own.stop), self._shift)
        self._ids = space.holding("ids", F.pad(ids, (_WINDOW - count, 0)))
        self._hidden = space.holding("hidden", F.pad(hidden, (0, 0, _WINDOW - count, 0)))
        self._new = space.buffer("new", batch, MAX_DRAFT_STEP, size, dtype=hidden.dtype).zero_()
        self._end.fill_(count)
        yield

    def draft(self, accepted: Accepted, count: int) -> Draft | None:
        assert accepted.hidden_states is not None
        self._new[:, : accepted.width] = accepted.hidden_states
        self._space.call(
            _slide, self._ids, self._hidden, accepted.tokens, self._new, accepted.kept, self._end
        )
        self._unread += accepted.width
        known, cache = self._uncounted + accepted.before.shape[1], self._cache
        if known + 1 < _WINDOW or (count == 0 and self._unread < _MOST_UNREAD):
            return None
        if (needed := known + accepted.width + self._block) > cache.capacity:
            cache.grow(grown_capacity(cache.capacity, needed, self._longest))
        self._unread = 0
        held = (cache.cursor.slots.resize_(_WINDOW + self._block), *cache.state, *self._weights)
        (tokens,) = self._space.call(self._run, self._ids, self._hidden, self._end, self._shift, *held)
        return Draft(tokens[:, : self.most])

    def _run(self, ids: Tensor, hidden: Tensor, end: Tensor, shift: Tensor, *_held: Tensor) -> list[Tensor]:
        """For the slots that end at `end`. A CUDA graph needs to know `_held`, which the modules use."""
        cache, count, steps = self._cache, ids.shape[1], functools.partial(torch.arange, device=ids.device)
        cache.cursor.in_step, cache.first_query = True, count if self._block else 0
        slots = torch.add(
            steps(-count, self._block), end, out=cache.cursor.slots.resize_(count + self._block)
        )
        mask = (steps(cache.capacity) < end + self._block).expand(len(ids), -1)
        return [self._forward(ids, hidden, (shift + slots).clamp_min(0), mask, cache)]


def _slide(
    ids: Tensor, hidden: Tensor, new_ids: Tensor, new_hidden: Tensor, count: Tensor, end: Tensor
) -> tuple[()]:
    kept = count + torch.arange(_WINDOW, device=ids.device)
    for window, new in ((ids, new_ids), (hidden, new_hidden)):
        torch.index_select(torch.cat([window, new], 1), 1, kept, out=window)
    end += count
    return ()


class MultiTokenHead(Head):
    """One token for each of its layers."""

    hidden_layers = (-1,)

    def __init__(self, head: Any, space: Workspace) -> None:
        self._head, self.most = head, min(head.num_mtp_layers, MAX_DRAFT_STEP - 1)
        super().__init__([head], head.config.hidden_size, space)

    def _forward(
        self, ids: Tensor, hidden: Tensor, positions: Tensor, mask: Tensor | None, cache: Any
    ) -> Tensor:
        tokens: Tensor = self._head(ids, hidden, torch.ones_like(ids), positions, cache)[0]
        return tokens


class DFlash(Head):
    """A whole block at once, from the last token and masks."""

    def __init__(self, drafter: Any, model: Any, space: Workspace) -> None:
        config = drafter.config
        self.drafter, self._block, self.most = (
            drafter,
            config.block_size,
            min(config.block_size, MAX_DRAFT_STEP) - 1,
        )
        self._embed, self._output = model.get_input_embeddings(), model.get_output_embeddings()
        self.hidden_layers = tuple(index + 1 for index in config.target_layer_ids)
        size = len(self.hidden_layers) * model.config.get_text_config().hidden_size
        super().__init__([drafter, self._embed, self._output], size, space)

    def _forward(
        self, ids: Tensor, hidden: Tensor, positions: Tensor, mask: Tensor | None, cache: Any
    ) -> Tensor:
        noise = F.pad(ids[:, -1:], (0, self._block - 1), value=self.drafter.config.mask_token_id)
        has_norm = hasattr(self._embed, "embed_norm")  # which the drafter was trained without
        outputs = self.drafter(
            noise_embeds=F.embedding(noise, self._embed.weight) if has_norm else self._embed(noise),
            context_hidden_states=hidden,
            position_ids=(positions[0] if positions.dim() == 3 else positions) - 1,
            attention_mask=mask,
            **{CACHE_ARGUMENT: cache},
        )
        tokens: Tensor = self._output(outputs.last_hidden_state[:, 1:]).argmax(-1)
        return tokens
