"""Fusewright, vLLM and stock torch.compile at full depth on one GPU, and the README's chart of them.

python -m benchmarks.engines [MODEL ...] [--engine NAME ...] [--workload NAME ...]

Without options, each model has the engines and workloads of the docs' table.
Engines start side by side as memory allows, and all others are stopped while one is timed.
When all of a model's engines have run, they replace its stored figures, so that those are from one machine.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.chart import engines_chart
from benchmarks.engine import ENGINES, PACKED, WORKLOADS
from benchmarks.publish import ENGINE_CHART
from benchmarks.side_by_side import Case, Comparison, Results, run_comparisons, write_results
from benchmarks.tables import ENGINE_RESULTS
from fusewright.errors import BenchmarkError
from fusewright.files import write_atomically


class Model(NamedTuple):
    label: str
    shape: str
    precision: str
    gib: int  # while it runs
    bf16_gib: int  # its weights before they are quantized
    engines: str = "fusewright vllm"
    workloads: str = "64 512 8192"

    @property
    def file(self) -> Path:
        return Path("benchmarks", "shapes", f"{self.shape}.json")


_WITH_STOCK, _BATCHED = "fusewright vllm stock", "64 512 8192 32x512"
MODELS = {
    "30b": Model(
        "Qwen3-30B-A3B FP8", "qwen3-30b-a3b", "fp8", 40, 60, "fusewright vllm vllm-triton-experts vllm-plugin"
    ),
    "14b": Model("Qwen3-14B FP8", "qwen3-14b", "fp8", 26, 30, _WITH_STOCK, "64 512 512-sampled 8192 32x512"),
    "14b-block": Model("Qwen3-14B block FP8", "qwen3-14b", "block", 26, 0, "vllm vllm-plugin"),
    "14b-w4": Model("Qwen3-14B W4A16", "qwen3-14b", "w4a16", 19, 0, "fusewright vllm vllm-marlin", _BATCHED),
    "oss": Model("gpt-oss-20b MXFP4", "gpt-oss-20b", "mxfp4", 20, 0, workloads=_BATCHED),
    "0.6b": Model("Qwen3-0.6B bf16", "qwen3-0.6b", "bf16", 8, 2, _WITH_STOCK, "64 512 512-sampled 8192"),
    "9b": Model("Qwen3.5-9B bf16", "qwen3.5-9b", "bf16", 26, 18),
    "35b": Model("Qwen3.5-35B-A3B FP8", "qwen3.5-35b-a3b", "fp8", 42, 70),
    "glm": Model("GLM-4.7-Flash FP8", "glm-4.7-flash", "fp8", 37, 60),
    "gemma": Model("Gemma 4 E4B bf16", "gemma-4-e4b", "bf16", 21, 16),
}


# The precisions in which an engine is what its name says. The others have them all.
_PRECISIONS = {"fusewright": ("bf16", "fp8", *PACKED), "stock": ("bf16", "fp8"), "vllm-marlin": ("w4a16",)}


def _can_time(name: str, engine: str) -> bool:
    return engine not in _PRECISIONS or MODELS[name].precision in _PRECISIONS[engine]


def case_for(name: str, engine: str, workloads: Sequence[str]) -> Case:
    model, is_vllm = MODELS[name], engine.startswith("vllm")
    if not _can_time(name, engine):
        raise BenchmarkError(f"{engine} cannot be timed on {model.label}; name other models or engines")
    if not workloads:  # stock would compile for each, and vLLM's best sampler needs FlashInfer
        workloads = ["512"] if engine == "stock" else model.workloads.split()
        workloads = [own for own in workloads if not (is_vllm and own.endswith("sampled"))]
    return Case(
        f"{name}-{engine}",
        f"{engine} {model.file} {model.precision} {' '.join(workloads)}",
        model.bf16_gib + 8 if engine == "stock" else model.gib,  # torchao leaves experts in bf16
        compilers=4,
        module="benchmarks.engine",
        loading_gib=0 if is_vllm else model.bf16_gib,
    )


def comparison(
    name: str, output: Path, chart: Path, engines: Sequence[str] = (), workloads: Sequence[str] = ()
) -> Comparison:
    label, labels = MODELS[name].label, [model.label for model in MODELS.values()]
    engines = [own for own in ENGINES if own in (engines or MODELS[name].engines.split())]

    def store(gpu: str, results: Results) -> None:
        """Keeps the other models' figures, if they are from the same kind of GPU."""
        earlier = json.loads(output.read_text()) if output.exists() else {}
        runs = [run for run in earlier["runs"] if run["model"] != label] if earlier.get("gpu") == gpu else []
        for engine, result in zip(engines, results.values(), strict=True):
            runs.append({"model": label, "engine": engine} | result)
        runs.sort(key=lambda run: labels.index(run["model"]))
        write_results(output, gpu=gpu, runs=runs)
        write_atomically(chart, engines_chart({"gpu": gpu, "runs": runs}))

    return Comparison([case_for(name, engine, workloads) for engine in engines], store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--engine", action="append", choices=ENGINES)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--output", type=Path, default=ENGINE_RESULTS)
    parser.add_argument("--chart", type=Path, default=ENGINE_CHART)
    parser.add_argument("--seconds", type=float, default=3600, help="Give up after so long.")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    suited = [name for name in MODELS if all(_can_time(name, own) for own in options.engine or ())]
    try:
        comparisons = [
            comparison(name, options.output, options.chart, options.engine or (), options.workload or ())
            for name in dict.fromkeys(options.models or suited or MODELS)
        ]
    except BenchmarkError as error:
        parser.error(str(error))
    run_comparisons(comparisons, options.seconds)


if __name__ == "__main__":
    main()
