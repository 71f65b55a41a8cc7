"""Transformers' continuous batching as the server's engine."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)

from fusewright.compat import serving
from fusewright.errors import ModelError, first_line
from fusewright.integrations.serve.messages import EngineOptions, Failure, Load, Token
from fusewright.integrations.serve.sampler import Row, Sampler, Sequence

Send = Callable[[list[Token | Failure]], None]
_WARM_UP_TOKENS = 32


class _KeptLogits(ContinuousBatchingLogitsProcessorList):
    """A captured step is greedy. It leaves its logits here, for the rows that need more."""

    def __init__(self, first: Any, logits: Tensor) -> None:
        """`first` are the model's own processors."""
        super().__init__(first)
        self.do_processing, self.logits = True, logits
        self.batch: list[Any] = []

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Tensor) -> Tensor:
        self.batch = [request.state for request in requests_in_batch if request.has_new_token]
        return super().prepare_tensor_args(requests_in_batch, arg_storage)

    def __call__(self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        scores = super().__call__(input_ids, scores, logits_processor_args)
        self.logits[: len(scores)] = scores
        return scores


class ContinuousEngine:
    def __init__(self, model: Any, options: EngineOptions, context: int, vocabulary: int, send: Send) -> None:
        """Compiles and captures every step that requests can need, and starts."""
        self._sequences: dict[str, Sequence] = {}
        self._sampler, self._send = Sampler(), send
        _compile(model)
        settings = copy.deepcopy(model.generation_config)
        settings.update(do_sample=False, repetition_penalty=None, num_return_sequences=None)
        batching = ContinuousBatchingConfig(
            max_requests_per_batch=options.max_requests,
            max_batch_tokens=options.max_batch_tokens,
            num_blocks=options.cache_blocks,
            max_blocks_per_request=context // ContinuousBatchingConfig.page_size
            + 2,  # a wider table recompiles
            allow_block_sharing=options.prefix_caching,
        )
        manager = self._manager = model.init_continuous_batching(settings, batching)
        logits = torch.empty(options.max_requests, vocabulary, dtype=torch.float32, device=model.device)
        self._kept = manager.logit_processor = _KeptLogits(manager.logit_processor.logits_processor, logits)
        manager.output_router.deliver_batch = self._deliver
        manager.output_router.deliver = lambda output: self._deliver([output])
        self._steps = serving.ServedSteps(manager, model, context, self._sample)
        self.context = min(context, self._steps.longest_request or math.inf)
        self._steps.capture_all()
        manager.start()

    def add(self, sequence: Sequence) -> None:
        job = sequence.job
        self._sequences[job.id] = sequence
        stops = -1 if job.scores_prompt or not job.stop_tokens else list(job.stop_tokens)
        self._manager.add_request(
            job.prompt[: job.start], job.id, job.steps, streaming=True, eos_token_id=stops
        )

    def cancel(self, job: str) -> None:
        self._sequences.pop(job, None)
        self._manager.cancel_request(job)

    def load(self) -> Load:
        """Raises what has ended the engine."""
        if (error := self._manager.background_thread_status.fatal_error) or not self._manager.is_running():
            raise ModelError(
                f"continuous batching has ended: {first_line(error) if error else 'it was stopped'}"
            )
        processor = self._manager.batch_processor
        counts = len(processor.scheduler.active_requests), len(processor.scheduler.waiting_requests)
        return Load(*counts, 1 - processor.cache.compute_free_capacity())

    def stop(self) -> None:
        self._manager.stop(hard_stop=True)

    def _sample(self, tokens: Tensor) -> None:
        found = ((self._sequences.get(state.request_id), state.position_offset) for state in self._kept.batch)
        rows: dict[int, Row] = {index: (own, position) for index, (own, position) in enumerate(found) if own}
        self._sampler.overwrite(tokens, self._kept.logits, rows)

    def _deliver(self, outputs: list[Any]) -> None:
        events: list[Token | Failure] = []
        for output in outputs:
            if sequence := self._sequences.get(job := output.request_id):
                error = output.error and Failure(job, output.error)
                events.append(event := error or self._sampler.accept(sequence, output.generated_tokens[-1]))
                if isinstance(event, Token) and not event.finish_reason:
                    continue
            self._sequences.pop(job, None)
            if not output.is_finished():  # also where a cancellation has overtaken its request
                self._manager.cancel_request(job)
        self._send(events)


def _compile(model: Any) -> None:
    """Prefill, decode and a lone sequence's decode, while the cache does not yet fill the memory."""
    tiny = ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=2 * _WARM_UP_TOKENS, use_cuda_graph=False, use_async_batching=False
    )
    settings = GenerationConfig(do_sample=False, max_new_tokens=2, eos_token_id=-1)
    for count in (2, 1):
        prompts = [[token] * _WARM_UP_TOKENS for token in range(count)]
        results = model.generate_batch(prompts, settings, tiny, progress_bar=False)
        if (errors := [result.error for result in results.values()]) != [None] * count:
            raise ModelError(f"the warm-up failed: {next(filter(None, errors), 'it gave no answer')}")
