"""Prometheus metrics, under vLLM's names."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fusewright.integrations.serve.client import EngineClient
from fusewright.integrations.serve.messages import Job

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, model: str, engine: EngineClient) -> None:
        self.registry, self._model = CollectorRegistry(), model
        ProcessCollector(registry=self.registry)

        def metric(kind: type, name: str, meaning: str, **options: Any) -> Any:
            return kind(f"vllm:{name}", meaning, ["model_name"], registry=self.registry, **options).labels(
                model
            )

        metric(Gauge, "num_requests_running", "Sequences in the batch.").set_function(
            lambda: engine.load.running
        )
        metric(Gauge, "num_requests_waiting", "Sequences that wait for it.").set_function(
            lambda: engine.load.waiting
        )
        metric(Gauge, "kv_cache_usage_perc", "The share of the cache in use.").set_function(
            lambda: engine.load.cache_usage
        )
        self.prompt_tokens = metric(Counter, "prompt_tokens", "Tokens of prompts.")
        self.new_tokens = metric(Counter, "generation_tokens", "Tokens that were generated.")
        self.first = metric(Histogram, "time_to_first_token_seconds", "From arrival.", buckets=_SECONDS)
        self.between = metric(Histogram, "inter_token_latency_seconds", "Between tokens.", buckets=_SECONDS)
        self.whole = metric(Histogram, "e2e_request_latency_seconds", "To the last token.", buckets=_SECONDS)
        self.prompts = metric(Histogram, "request_prompt_tokens", "Lengths of prompts.", buckets=_TOKENS)
        self.answers = metric(Histogram, "request_generation_tokens", "Lengths of answers.", buckets=_TOKENS)
        labels = ["model_name", "finished_reason"]
        self._finished = Counter(
            "vllm:request_success", "Sequences that ended.", labels, registry=self.registry
        )

    def timer(self, job: Job, arrival: float) -> "Timer":
        return Timer(self, len(job.prompt), arrival)

    def finished(self, reason: str) -> None:
        self._finished.labels(self._model, "length" if reason == "length" else "stop").inc()


class Timer:
    """For one sequence."""

    def __init__(self, metrics: Metrics, prompt: int, arrival: float) -> None:
        self._metrics, self._prompt, self._arrival, self._last = metrics, prompt, arrival, arrival

    def note(self, generated: int, finish_reason: str | None) -> None:
        """After each new token."""
        metrics, now = self._metrics, time.monotonic()
        (metrics.between if generated > 1 else metrics.first).observe(now - self._last)
        metrics.prompt_tokens.inc(self._prompt * (generated <= 1))
        metrics.new_tokens.inc(min(generated, 1))
        self._last = now
        if finish_reason:
            metrics.finished(finish_reason)
            metrics.whole.observe(now - self._arrival)
            metrics.prompts.observe(self._prompt)
            metrics.answers.observe(generated)
