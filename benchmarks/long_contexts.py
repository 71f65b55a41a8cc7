"""A decode step and the memory in use after a long prompt, with a 16-bit and an FP8 cache. Random weights.

python -m benchmarks.long_contexts

Their prefill takes seconds, so each workload is one call.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import fusewright as fw
from benchmarks.engine import in_transformers, optimized, versions
from benchmarks.engines import MODELS
from benchmarks.side_by_side import Case, Comparison, run_comparisons, write_results
from benchmarks.tables import LONG_RESULTS
from fusewright import timing
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config
from fusewright.runtime.request import Request

WORKLOADS = {"32768": [32768], "131072": [131072], "32x8192": [8192] * 32}  # the prompts' lengths
_ENGINES = {"fusewright": {}, "fusewright-fp8-cache": {"kv_cache_dtype": "fp8"}}
_RUNS = (  # with the GiB that each needs
    ("14b", "fusewright", "32768 131072 32x8192", 74),
    ("14b", "fusewright-fp8-cache", "32x8192", 50),
    ("30b", "fusewright", "32768 131072", 62),
    ("0.6b", "fusewright", "32768 131072", 22),
)
_STEPS = 64


def measure(model: Any, workload: str) -> dict[str, Any]:
    """The median time between the tokens of one call, its cache's bytes, and the GPU's at the peak."""
    lengths, times, publish = WORKLOADS[workload], list[float](), Request.publish
    generate = in_transformers(model)
    for first in (3, 0):  # the later chunks of a long prompt have a mask, as padding has
        generate([[first, *range(3, 66)]] * len(lengths), 2)
    prompts = [random.choices(range(3, model.config.vocab_size), k=length) for length in lengths]

    def noted(request: Request, tokens: torch.Tensor) -> None:
        times.append(time.perf_counter())
        publish(request, tokens)

    torch.cuda.reset_peak_memory_stats()
    with mock.patch.object(Request, "publish", noted):
        timing.wall_seconds(lambda: generate(prompts, _STEPS))
    memory = {"bytes": model.generate.cache_bytes(), "peak_bytes": torch.cuda.max_memory_allocated()}
    return {"workload": workload, "step_ms": float(np.median(np.diff(times))) * 1e3} | memory


@torch.no_grad()
def work(folder: Path, name: str, engine: str, *workloads: str) -> None:
    config, rows = load_config(str(MODELS[name].file)), []
    longest = max(WORKLOADS[own][0] for own in workloads) + _STEPS
    if longest > config.max_position_embeddings:
        config.max_position_embeddings = 2 * longest  # as YaRN would, which changes no kernel
    model = optimized(config, MODELS[name].precision, folder, **_ENGINES[engine])
    torch.cuda.empty_cache()
    for workload in workloads:
        rows.append(measure(model, workload))
        print(rows[-1], file=sys.stderr, flush=True)
    notes = [note.message for note in fw.report(model).notes]
    run = {"model": MODELS[name].label, "engine": engine, "rows": rows, "notes": notes}
    write_atomically(folder / "result.json", json.dumps(run | {"versions": versions(engine)}))


def comparison(output: Path) -> Comparison:
    own = {"compilers": 4, "module": "benchmarks.long_contexts"}
    cases = [
        Case(f"{name}-{engine}-long", f"{name} {engine} {workloads}", gib, **own)
        for name, engine, workloads, gib in _RUNS
    ]
    return Comparison(cases, lambda gpu, runs: write_results(output, gpu=gpu, runs=list(runs.values())))


if __name__ == "__main__":
    run_comparisons([comparison(LONG_RESULTS)])
