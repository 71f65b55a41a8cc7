"""Greedy and sampled decoding in which the GPU never waits for the host.

Transformers' loop reads each token before it starts the next step. This one starts the step first. Only
that last `forward` can be in vain: processors, criteria and streamers see exactly the calls they did before.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from fusewright.compat.transformers import CACHE_ARGUMENT, given_cache
from fusewright.runtime import conversation
from fusewright.runtime.in_place import decode_in_place
from fusewright.runtime.request import Request, can_run_ahead, draw, start_copy
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.sampling import Choice, Sampler
from fusewright.runtime.speculation.loop import Speculation


def generate_with(
    generate: Callable[..., Any],
    kwargs: dict[str, Any],
    runner: ModelRunner,
    speculation: Speculation | None = None,
    sampler: Sampler | None = None,
) -> Any:
    """Transformers' `generate` prepares the call."""
    given = given_cache(kwargs)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        callbacks = (logits_processor, stopping_criteria, kwargs.get("streamer"))
        cached = conversation.cached_tokens(given)
        request = Request(model, input_ids, *callbacks, generation_config, model_kwargs, cached)
        return _serve(request, runner, given, speculation, sampler)

    return generate(**kwargs | {"custom_generate": loop})


def _serve(
    request: Request,
    runner: ModelRunner,
    given: Any,
    speculation: Speculation | None,
    sampler: Sampler | None,
) -> Any:
    model, config, cache = request.model, request.config, runner.cache
    request.model_kwargs[CACHE_ARGUMENT] = cache
    exports = config.return_dict_in_generate or given is not None
    # A hook would see the step that is run in vain, and so would a recurrent state that is returned.
    is_seen = model.forward.has_users_hooks() or (exports and not cache.can_repeat(1))
    request.runs_ahead = can_run_ahead(request.ids.device) and not is_seen
    sizes = (len(request.ids), request.length, request.max_length + (speculation.slack if speculation else 0))
    with runner.serving(*sizes, request.callbacks, continues=given is not None):
        if given is not None:
            conversation.take_over(cache, given)
        runner.hidden_layers = speculation.drafter.hidden_layers if speculation else ()
        outputs = request.steps.prefill(request.ids, config, request.model_kwargs)
        with request.steps.decoding():
            request.model_kwargs = request.steps.advance(outputs, request.model_kwargs)
            if not (speculation and speculation.decode(request, outputs)):
                runner.hidden_layers = ()
                logits = outputs.logits[:, -1]
                choice = sampler.for_call(request, logits) if sampler else None
                if not decode_in_place(request, runner, logits, choice):
                    _decode(request, outputs, choice)
    final = request.model_kwargs[CACHE_ARGUMENT]
    if exports and final is cache:
        final = conversation.export(cache, model.config, request.length - 1, given)
    if request.streamer is not None:
        request.streamer.end()
    if not config.return_dict_in_generate:
        return request.ids
    kept = {"scores": request.scores, "logits": request.logits, CACHE_ARGUMENT: final}
    return GenerateDecoderOnlyOutput(sequences=request.ids, **kept)


def _decode(request: Request, outputs: Any, sample: Choice | None) -> None:
    # A step past a table of positions would fail, where stopping first would not have.
    safe = min(request.max_length, request.max_positions)
    for index in itertools.count():
        raw = scores = outputs.logits[:, -1]
        if sample:
            tokens = sample(raw)
        else:
            raw = raw.to(request.ids.device, torch.float32, copy=True)
            scores = request.processors(request.ids, raw)
            tokens = draw(scores.softmax(-1)) if request.config.do_sample else scores.argmax(-1)
        if request.pad is not None:
            tokens = torch.where(request.running, tokens, request.pad)
        request.append(tokens, raw, scores)
        request.running = request.running & ~request.criteria(request.ids, request.scores)
        on_host = start_copy(tokens, request.running)
        is_early = request.starts_early(index == 0) and request.length < safe
        outputs = request.model(**request.decode_inputs(request.ids)) if is_early else None
        host_tokens, host_running = on_host()
        request.publish(host_tokens[:, None])
        if not host_running.any():
            return
        outputs = request.model(**request.decode_inputs(request.ids)) if outputs is None else outputs
        request.model_kwargs = request.steps.advance(outputs, request.model_kwargs)
