"""Greedy and sampled decoding in which the GPU never waits for the host.

Transformers' loop reads each token before it starts the next step. This one starts the step first. Only
that last `forward` can be in vain: processors, criteria and streamers see exactly the calls they did before.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from fusewright.compat.capture import DRAWING
from fusewright.compat.transformers import CACHE_ARGUMENT, Generation, max_positions
from fusewright.runtime.runner import ModelRunner

_Kept = tuple[Tensor, ...] | None  # one for each step, if the caller wants them


def generate_with(generate: Callable[..., Any], kwargs: dict[str, Any], runner: ModelRunner) -> Any:
    """Transformers' `generate` prepares the call."""

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        callbacks = (logits_processor, stopping_criteria, kwargs.get("streamer"))
        return _sample(model, input_ids, *callbacks, generation_config, runner, model_kwargs)

    return generate(**kwargs | {"custom_generate": loop})


def _sample(
    model: PreTrainedModel,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    streamer: Any,
    config: Any,
    runner: ModelRunner,
    model_kwargs: dict[str, Any],
) -> Any:
    """`model.forward` is a `ShapedForward`."""
    steps, device, batch = Generation(model), input_ids.device, len(input_ids)
    embeds = model_kwargs.get("inputs_embeds")
    length = (input_ids if embeds is None else embeds).shape[1]  # of all tokens so far
    longest = length + config.max_length - input_ids.shape[1]
    cache = model_kwargs[CACHE_ARGUMENT] = runner.cache
    if model_kwargs.get("attention_mask") is None:
        model_kwargs["attention_mask"] = input_ids.new_ones(batch, length)
    pad = steps.pad_token(config) if any(hasattr(item, "eos_token_id") for item in criteria) else None
    # A step past a table of positions would fail, where stopping first would not have.
    safe = min(longest, max_positions(model))
    running = torch.ones(batch, dtype=torch.bool, device=device)
    scores: _Kept = () if config.return_dict_in_generate and config.output_scores else None
    logits: _Kept = () if config.return_dict_in_generate and config.output_logits else None

    def forward() -> Any:
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
        return model(**inputs, return_dict=True)

    # A hook would see the step that is run in vain, and so would a recurrent state that is returned.
    keeps_last_step = config.return_dict_in_generate and not cache.can_repeat(1)
    runs_ahead = input_ids.is_cuda and not (model.forward.has_users_hooks() or keeps_last_step)
    callbacks = [*processors, *criteria, *([] if streamer is None else [streamer])]
    with runner.serving(batch, length, longest, callbacks), contextlib.ExitStack() as modes:
        outputs = steps.prefill(input_ids, config, model_kwargs)
        modes.enter_context(steps.decoding())
        while True:
            model_kwargs = steps.advance(outputs, model_kwargs)
            raw = outputs.logits[:, -1].to(device, torch.float32, copy=True)
            processed = processors(input_ids, raw)
            scores = None if scores is None else (*scores, processed)
            logits = None if logits is None else (*logits, raw)
            tokens = draw(processed) if config.do_sample else processed.argmax(-1)
            if pad is not None:
                tokens = torch.where(running, tokens, pad)
            input_ids, length = torch.cat([input_ids, tokens[:, None]], -1), length + 1
            running = running & ~criteria(input_ids, scores)
            on_host = _start_copy(tokens, running)
            outputs = forward() if runs_ahead and length < safe else None
            host_tokens, host_running = on_host()
            model.forward.check_ranks(wait=False)  # no token that lacks a rank's share gets out
            if streamer is not None:
                streamer.put(host_tokens)
            if not host_running.any():
                break
            outputs = forward() if outputs is None else outputs
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    final = model_kwargs[CACHE_ARGUMENT]
    returned = {CACHE_ARGUMENT: cache.export(model.config, length - 1) if final is cache else final}
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=logits, **returned)


def draw(scores: Tensor) -> Tensor:
    with DRAWING:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def _start_copy(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """The result waits for these copies alone, and not for the work that is queued after them."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu() for tensor in tensors]
    copies, done = [tensor.to("cpu", non_blocking=True) for tensor in tensors], torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensors[0].device))

    def finish() -> list[Tensor]:
        done.synchronize()
        return [copy.clone() for copy in copies]  # out of pinned memory, since a streamer may keep them

    return finish
