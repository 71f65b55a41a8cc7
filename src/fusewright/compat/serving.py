"""What a server needs from inside Transformers' continuous batching, and from its own server."""

import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.response import ResponseHandler, _ResponseStreamBuilder, compute_usage
from transformers.cli.serving.utils import ReasoningText, ToolCall
from transformers.generation.continuous_batching.requests import RequestStatus
from transformers.generation.continuous_batching.utils import stream_context


class ServedSteps:
    """Pads the manager's steps to few shapes, lets `sample` change their tokens, and mends cancellation."""

    def __init__(self, manager: Any, model: Any, context: int, sample: Callable[[Tensor], None]) -> None:
        processor = manager.batch_processor = manager._get_batch_processor()
        self._model, self._context, self._sample = model, context, sample
        self._runner, self._io, self._scheduler = (
            processor.model_runner,
            processor.inputs_and_outputs,
            processor.scheduler,
        )
        self._cache, self._config = processor.cache, processor.cb_config
        self._least = 0  # tokens that a step is padded to, while capturing
        self._compute, self._runner.compute_batch = self._runner.compute_batch, self._compute_batch
        self._pad, self._runner.maybe_pad_inputs = self._runner.maybe_pad_inputs, self._padded_sizes
        self._clear, self._scheduler.clear_cancelled_requests = (
            self._scheduler.clear_cancelled_requests,
            self._clear_cancelled,
        )

    @property
    def longest_request(self) -> int | None:
        return (
            None
            if self._cache.can_hold_request(self._context)
            else int(self._cache.max_single_request_tokens)
        )

    @torch.no_grad()
    def capture_all(self) -> None:
        """The largest first, in whose memory the others fit. With asynchronous batching, each twice."""
        runner, most = self._runner, self._config.max_requests_per_batch
        prefills = sorted({self._bucket(count) for count in range(1, self._cache.max_batch_tokens + 1)})
        decodes = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        steps = [
            (size, RequestStatus.PREFILLING, 2)
            for size in prefills[::-1]
            if runner.use_cuda_graph_varlen and size > 1
        ]
        steps += [(size, RequestStatus.DECODING, 1) for size in decodes[::-1] if runner.use_cuda_graph_decode]
        for self._least, status, tokens in steps:
            for _ in getattr(self._io, "io_pairs", [None]):
                has_table = tokens == 1 and self._cache.max_block_table_length > 0
                with runner._fake_requests(1, status, tokens, 1) as states:
                    sizes = self._padded_sizes(tokens, 1, 1, has_table)
                    self._io.prepare_batch_tensors(
                        states, runner.logit_processor, has_table, *sizes, use_padding=True
                    )
                    self._compute_batch(self._model, self._io.get_model_kwargs(use_padding=True))
                    self._io.retrieve_device_outputs()
                    torch.get_device_module(self._model.device).synchronize()
        self._least = 0
        self._cache.reset()

    def _bucket(self, tokens: int) -> int:
        """Multiples of 64, and from 512 on, eight sizes to each doubling."""
        step = 1 << max((tokens - 1).bit_length() - 4, 6)
        return int(min(-(-tokens // step) * step, self._cache.max_batch_tokens))

    def _padded_sizes(self, tokens: int, keys: int, requests: int, has_table: bool) -> tuple[int, int]:
        padded, keys = self._pad(tokens, keys, requests, has_table)
        is_prefill = self._runner.pad_inputs and tokens != requests
        return max(self._bucket(tokens) if is_prefill else padded, self._least), keys

    def _compute_batch(self, model: Any, batch: dict[str, Any]) -> None:
        pairs = getattr(self._io, "io_pairs", None)
        held = pairs[self._io.current_pair].device_io if pairs else self._io
        if self._runner.pad_inputs and not held.use_block_table:  # each bound would have graphs of its own
            held.max_length_k = dict.fromkeys(held.max_length_k, self._context)
            batch["max_length_k"] = dict(held.max_length_k)
        self._compute(model, batch)
        with stream_context(self._io.compute_stream):
            self._sample(held.output_ids[0])

    def _clear_cancelled(self) -> list[Any]:
        """A step in flight must skip them, and those that waited for their memory must go on."""
        states: list[Any] = self._clear()
        for state in states:
            state.status, self._scheduler.block_new_requests = RequestStatus.FINISHED, False
        return states


class ResponseEvents:
    """The server-sent events of one answer of the Responses API."""

    messages = staticmethod(ResponseHandler._normalize_input)

    def __init__(self, name: str, model: str) -> None:
        head = {"id": f"resp_{name}", "created_at": time.time(), "model": model, "object": "response"}
        tools = {"tools": [], "parallel_tool_calls": True, "tool_choice": "auto"}
        self._builder = _ResponseStreamBuilder(request_id=name, response_defaults=head | tools)
        self._first = list(self._builder.start_response())

    def of(self, pieces: list[Any]) -> Iterator[str]:
        builder, first, self._first = self._builder, self._first, []
        yield from first
        for piece in pieces:
            if builder.reasoning_open and not isinstance(piece, ReasoningText):
                yield from builder.finish_reasoning()
            if isinstance(piece, ToolCall):
                yield from self._closed_message()
                yield from builder.tool_call(f"call_{uuid.uuid4().hex[:24]}", piece.name, piece.arguments)
            elif isinstance(piece, ReasoningText):
                yield from () if builder.reasoning_open else builder.start_reasoning()
                yield from builder.reasoning_delta(piece)
            else:
                yield from () if builder.message_open else builder.start_message()
                yield from builder.text_delta(piece)

    def last(self, prompt_tokens: int, new_tokens: int) -> Iterator[str]:
        builder = self._builder
        yield from builder.finish_reasoning() if builder.reasoning_open else ()
        yield from self._closed_message()
        yield from builder.completed(compute_usage(prompt_tokens, new_tokens))

    def _closed_message(self) -> Iterator[str]:
        """The builder needs one, even if it is empty."""
        builder = self._builder
        yield from () if builder.message_open or builder.message_item else builder.start_message()
        yield from builder.finish_message() if builder.message_open else ()
