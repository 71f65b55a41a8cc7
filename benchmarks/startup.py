"""Cold and warm starts of Fusewright, vLLM and stock torch.compile, from the end of loading weights.

python -m benchmarks.startup [--alone CASE]

They start side by side as memory allows, each with compile caches of its own.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import fusewright as fw
from benchmarks.engine import ENGINES
from benchmarks.engines import MODELS
from benchmarks.side_by_side import Case, Comparison, run_comparisons, write_results
from benchmarks.tables import STARTUP_RESULTS
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config
from fusewright.hf.loading import random_model
from fusewright.target import default_device
from fusewright.tools.bench.startup import PROMPT_TOKENS, Start, cold_and_warm, start_in_transformers

CASES = [
    Case(f"{model}-{engine}-start", f"{engine} {model}", gib, compilers=4, module="benchmarks.startup")
    for model, gib in (("0.6b", 4), ("14b", 32))
    for engine in ("fusewright", "stock", "vllm")
]


def _start_vllm(config: Any, precision: str, caches: str) -> tuple[float, Callable[[int], object]]:
    """Its engine runs in this process, where the end of its loading can be seen."""
    os.environ.update(VLLM_CACHE_ROOT=caches, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    load, loaded = BaseModelLoader.load_model, list[float]()

    def timed_load(*args: Any, **kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        loaded.append(time.monotonic())
        return model

    with mock.patch.object(BaseModelLoader, "load_model", timed_load):
        generate = ENGINES["vllm"](config, precision, Path(caches))
    return loaded[0], partial(generate, [[1] * PROMPT_TOKENS])


def work(folder: Path, engine: str, name: str) -> None:
    config, precision = load_config(str(MODELS[name].file)), MODELS[name].precision
    start: Start = partial(_start_vllm, config, precision)
    if engine != "vllm":
        build = partial(random_model, config, default_device())
        settings = fw.Config() if engine == "fusewright" else None
        start = partial(start_in_transformers, build, settings, "fp8" if precision == "fp8" else None)
    row = {"model": MODELS[name].label} | cold_and_warm(engine, start)
    write_atomically(folder / "result.json", json.dumps(row))


def comparison(output: Path) -> Comparison:
    """It must run alone, since another case's measurement would stop these while their clocks run."""
    return Comparison(CASES, lambda gpu, rows: write_results(output, gpu=gpu, rows=list(rows.values())))


def alone(case: Case) -> Comparison:
    return Comparison([case], lambda _gpu, rows: print(json.dumps(rows[case.name])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=STARTUP_RESULTS)
    cases = {case.name: case for case in CASES}
    parser.add_argument("--alone", choices=cases, help="Start only this one, and print its seconds.")
    options = parser.parse_args()
    run_comparisons([alone(cases[options.alone]) if options.alone else comparison(options.output)])


if __name__ == "__main__":
    main()
