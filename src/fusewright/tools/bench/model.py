"""A whole model: eager, stock `torch.compile`, Fusewright and the roofline."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusewright.config import Config
from fusewright.hf.optimize import optimize, report
from fusewright.models.record import record_of
from fusewright.models.weights import WeightBytes
from fusewright.runtime.cache import UnsupportedCache, cache_layout
from fusewright.tools.bench.agreement import Truth, require_close
from fusewright.tools.bench.peers import peers_for, quantize_with_torchao
from fusewright.tools.bench.workloads import Generate, Runner, Started, Workload
from fusewright.tools.roofline import memory_bandwidth


def run(
    build: Callable[[], Any], work: Workload, config: Config, quantize: str | None, peers: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """One row for each contender. Errors are measured against the eager model without `quantize`."""
    with torch.no_grad():
        model = build()
        truth = Truth.of(model, work)
        hit = truth.experts_hit(model)
        if quantize:
            quantize_with_torchao(model)
        rows = [measure("eager", model, work, Runner(graphs=False), truth)]
        yield rows[-1]
        for peer in peers_for(peers, bool(hit), work.tokens_per_call):
            runner = Runner(True, peer.options, peer.experts)
            rows.append(measure(f"torch.compile, {peer.name}", model, work, runner, truth))
            yield rows[-1]
        del model
        release()
        model = optimize(build(), config, quantize)
        ours = measure("fusewright", model, work, Runner(), truth)
        require_close(ours, rows)
        yield ours
        if (moved := _roofline_bytes(model, work, hit)) is not None:
            yield {"name": "memory floor"} | _rates(moved / memory_bandwidth(), model, work)


def release() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _layer_count(model: Any) -> int:
    count: int = model.config.get_text_config().num_hidden_layers
    return count


def _rates(seconds: float, model: Any, work: Workload) -> dict[str, float]:
    return {
        "step_us": seconds * 1e6,
        "layer_us": seconds * 1e6 / _layer_count(model),
        "tokens_per_second": work.tokens_per_step / seconds,
    }


def measure(name: str, model: Any, work: Workload, runner: Runner, truth: Truth) -> dict[str, Any]:
    """An optimized model's row has the report of the timed run."""
    release()
    torch.cuda.reset_peak_memory_stats()
    began = time.monotonic()
    started = work.start(model, runner)
    torch.cuda.synchronize()
    first_run = time.monotonic() - began
    peak_with_compile = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    row: dict[str, Any] = {"name": name, **_rates(started.time(), model, work)}
    kernels = _kernels(started)
    peak = torch.cuda.max_memory_allocated()
    row |= {"report": report(model).to_dict()} if record_of(model) else {}
    if truth.routes and runner.options is not None:  # stock's compiled code would not notice a hook
        torch.compiler.reset()
    return row | {
        "peak_bytes": peak,
        "peak_bytes_with_compile": peak_with_compile,
        "compile_seconds": first_run if runner.graphs else None,
        "kernels_per_layer": sum(kernels.values()) / _layer_count(model) if kernels else None,
        "kernels": kernels,
        "logit_error": truth.error(model, work, runner, started.logits),
    }


def _kernels(started: Started) -> dict[str, int]:
    """How often each kernel runs in one step, copies and fills included."""
    if started.step is None:
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        started.step()
        torch.cuda.synchronize()
    return Counter(
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    )


def _roofline_bytes(model: Any, work: Workload, hit: dict[str, float]) -> int | None:
    """The layers' weights (of experts, those hit), the live cache, and for `generate()` the head."""
    try:
        layout = cache_layout(model)
    except UnsupportedCache:
        return None
    weights = WeightBytes.of([model.get_decoder()], model.config)
    if len(hit) != len(weights.experts):
        return None
    experts = sum(share * weights.experts[model.get_submodule(path)] for path, share in hit.items())
    keys = [t for _, own in layout if getattr(own, "keys", None) is not None for t in (own.keys, own.values)]
    per_token = sum(t.shape[1] * t.shape[3] * t.itemsize for t in keys)
    head = model.get_output_embeddings().weight.nbytes if isinstance(work, Generate) else 0
    return int(weights.dense + experts + head + per_token * work.cached_tokens)
