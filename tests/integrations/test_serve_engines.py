"""The engines without HTTP. On a CPU, CUDA graphs and asynchronous batching are simulated."""

import contextlib
import queue
import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.servers import chat_model, chat_tokenizer, eventually

# isort: split
from transformers.generation.continuous_batching import continuous_api, input_outputs, model_runner

import fusewright as fw
from fusewright.hf.managers import PagedManager
from fusewright.integrations.serve import grammars, worker
from fusewright.integrations.serve.messages import EngineOptions, Job, Sampling, Token
from fusewright.integrations.serve.protocol import ResponseFormat
from fusewright.integrations.serve.sampler import Sequence
from fusewright.integrations.serve.vocabulary import Vocabulary
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.reports import notes


@pytest.fixture
def captures(monkeypatch):
    """The shapes that were captured. A simulated graph runs its step again, on the same tensors."""
    found, capture = [], model_runner.ModelRunner._capture_graph

    def simulated(runner, forward, _, *args):
        forward(*args)
        runner.inputs_and_outputs.set_graph(
            SimpleNamespace(replay=lambda: forward(*args), reset=lambda: None)
        )

    def noted(runner, *given):
        found.append(given[3]["input_ids"].shape[1])
        (simulated if DEVICE.type == "cpu" else capture)(runner, *given)

    monkeypatch.setattr(model_runner.ModelRunner, "_capture_graph", noted)
    if DEVICE.type == "cpu":
        start = PagedManager.__init__

        def as_on_a_gpu(manager, *args, **settings):
            start(manager, *args, **settings)
            if settings["continuous_batching_config"].use_cuda_graph is None:
                own = manager.continuous_batching_config
                own.use_cuda_graph, own.use_async_batching = (True, True), True

        monkeypatch.setattr(PagedManager, "__init__", as_on_a_gpu)
        monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ("cpu",))
        monkeypatch.setattr(
            input_outputs,
            "create_device_stream",
            lambda _: mock.Mock(spec=["record_event", "wait_event", "synchronize"]),
        )
        monkeypatch.setattr(torch, "Event", lambda *_, **__: SimpleNamespace(synchronize=lambda: None))
        monkeypatch.setattr(model_runner, "get_memory_pools", lambda: (None, None))
        for module in (input_outputs, model_runner, continuous_api):
            monkeypatch.setattr(module, "stream_context", contextlib.nullcontext)
        monkeypatch.setattr("fusewright.compat.serving.stream_context", contextlib.nullcontext)
    return found


class Running:
    def __init__(self, model, **options):
        fw.optimize(model, {"providers": "reference"} if DEVICE.type == "cpu" else None)
        model.forward._compiles = DEVICE.type != "cpu"
        self.model, self.events = model, queue.SimpleQueue()
        self.engine, ready = worker.start_engine(model, EngineOptions("", **options), self.events.put)
        self.vocabulary, self.context = Vocabulary(chat_tokenizer(), ready), ready.context

    def answers(self, jobs, cancelled_after=()):
        """The tokens of each job that is not cancelled after so many."""
        found, limits = defaultdict(list), dict(cancelled_after)
        running = {job.id for job in jobs}
        for job in jobs:
            self.engine.add(Sequence(job, self.vocabulary))
        while running:
            for event in (own for own in self.events.get(timeout=120) if own.job in running):
                assert isinstance(event, Token), event
                found[event.job].append((event.id, event.logprobs and event.logprobs.own))
                if len(found[event.job]) == limits.get(event.job):
                    self.engine.cancel(event.job)
                    running.remove(event.job)
                elif event.finish_reason:
                    running.remove(event.job)
        return {name: own for name, own in found.items() if name not in limits}


def mixed_jobs(vocabulary, count, lengths):
    grammar, chance = grammars.for_format(ResponseFormat(type="json_object"), vocabulary), random.Random(0)
    kinds = [
        {},
        {"sampling": Sampling(1.5, seed="a"), "logprobs": 1},
        {"sampling": Sampling(repetition_penalty=1.5, frequency_penalty=1)},
        {"sampling": Sampling(2.0, seed="b"), "grammar": grammar, "stop_tokens": vocabulary.stop_tokens},
    ]
    jobs = [
        Job(chance.choices(range(1, 256), k=chance.choice(lengths)), 14, **kinds[index % 4], id=str(index))
        for index in range(count)
    ]
    return [*jobs, Job(jobs[0].prompt[:9], 2, logprobs=0, scores_prompt=True, id="scored")]


def assert_as_alone(running, jobs, cancelled):
    together = running.answers(jobs, cancelled)
    assert len(together) == len(jobs) - len(cancelled)
    for job in (own for own in jobs if own.id in together):
        (alone,) = running.answers([replace(job, id=f"{job.id} alone")]).values()
        assert together[job.id] == [(token, own and pytest.approx(own, abs=1e-3)) for token, own in alone]
    eventually(lambda: running.engine.load()[:2] == (0, 0))
    return together


def assert_as_stock(stock, job, answer):
    ids = torch.tensor([job.prompt], device=DEVICE)
    expected = stock.generate(
        ids, max_new_tokens=14, eos_token_id=None, repetition_penalty=job.sampling.repetition_penalty
    )
    assert [token for token, _ in answer] == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("family", ["qwen3", slow("gemma3_text")])
def test_asynchronous_steps_with_preemption_and_cancellation(family, captures):
    options = {"cache_blocks": 5, "max_batch_tokens": 192, "max_requests": 6, "max_model_len": 1200}
    running = Running(chat_model(family), **options)
    assert captures == [size for size in (192, 128, 64, 6, 4, 2, 1) for _ in range(2)]
    jobs = mixed_jobs(running.vocabulary, 12, (1, 70, 250, 254))
    restarted = mock.patch.object(
        continuous_api.RequestState,
        "create_equivalent_initial_request",
        autospec=True,
        side_effect=continuous_api.RequestState.create_equivalent_initial_request,
    )
    try:
        with restarted as restarts:
            answers = assert_as_alone(running, jobs, {"4": 1, "5": 2, "6": 5})
        assert restarts.called or family != "qwen3"
        assert_as_stock(chat_model(family), jobs[0], answers["0"])
        for length in range(249, 257):  # one of them is cancelled in the step that fills a block
            running.answers([Job([length % 7 + 1] * length, 14, id=f"full {length}")], {f"full {length}": 1})
        assert len(running.answers([Job([9] * min(1100, running.context - 14), 14, id="last")])["last"]) == 14
    finally:
        running.engine.stop()
    assert len(captures) == 14


def test_a_small_cache_bounds_the_context():
    running = Running(chat_model(), cache_blocks=2, max_batch_tokens=128, max_requests=2)
    try:
        assert running.context <= 512
        assert len(running.answers([Job([5] * (running.context - 3), 3, id="a")])["a"]) == 3
    finally:
        running.engine.stop()


def test_a_recurrent_model_is_answered_a_batch_at_a_time():
    running = Running(chat_model("qwen3_5_text"))
    jobs = mixed_jobs(running.vocabulary, 5, (4, 9, 12))
    with mock.patch.object(running.model, "generate", wraps=running.model.generate) as generate:
        answers = assert_as_alone(running, jobs, {"4": 2})
    running.engine.stop()
    assert max(len(call.args[0]) for call in generate.call_args_list) > 1
    assert_as_stock(chat_model("qwen3_5_text"), jobs[0], answers["0"])
    assert "one batch at a time" in notes(running.model)
