"""Fusewright, vLLM and stock torch.compile at full depth on one GPU, and the README's chart of them.

python -m benchmarks.engines [MODEL ...] [--engine NAME ...] [--workload NAME ...]

Without options, each model has the engines and workloads of the docs' table.
Engines start side by side as memory allows, and all others are stopped while one is timed.
A run replaces all stored figures of its models, so that a model's engines are compared on one machine.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.chart import engines_chart
from benchmarks.engine import ENGINES, LONG_WORKLOADS, WORKLOADS
from benchmarks.publish import ENGINE_CHART
from benchmarks.side_by_side import Case, all_results
from benchmarks.tables import ENGINE_RESULTS
from fusewright.files import write_atomically

FORMAT = 1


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


def case_for(name: str, engine: str, workloads: Sequence[str] | None) -> Case:
    model = MODELS[name]
    workloads = workloads or (["512"] if engine == "stock" else model.workloads.split())  # each would compile
    gib = model.bf16_gib + 8 if engine == "stock" else model.gib  # torchao leaves experts in bf16
    if engine.startswith("vllm"):  # its cache is of a fixed size, and its best sampler needs FlashInfer
        workloads = [own for own in workloads if own not in (*LONG_WORKLOADS, "512-sampled")]
    elif LONG_WORKLOADS.keys() & set(workloads):
        gib += 48 if "32x8192" in workloads else 24
    command = f"{engine} {model.file} {model.precision} {' '.join(workloads)}"
    loading = 0 if engine.startswith("vllm") else model.bf16_gib
    return Case(
        f"{name}-{engine}", command, gib, compilers=4, module="benchmarks.engine", loading_gib=loading
    )


def with_runs(stored: dict[str, Any], gpu: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Keeps the other models' figures, if they are from the same kind of GPU."""
    measured, labels = {run["model"] for run in runs}, [model.label for model in MODELS.values()]
    kept = [run for run in stored["runs"] if run["model"] not in measured] if stored.get("gpu") == gpu else []
    ordered = sorted(
        kept + runs,
        key=lambda run: (labels.index(run["model"]), list(ENGINES).index(run["engine"])),
    )
    return {"format": FORMAT, "gpu": gpu, "runs": ordered}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--engine", action="append", choices=ENGINES)
    parser.add_argument("--workload", action="append", choices=[*WORKLOADS, *LONG_WORKLOADS])
    parser.add_argument("--output", type=Path, default=ENGINE_RESULTS)
    parser.add_argument("--chart", type=Path, default=ENGINE_CHART)
    parser.add_argument("--seconds", type=float, default=3600, help="Give up after so long.")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {min(unknown)!r}; choose from {', '.join(MODELS)}")
    cases = {
        case_for(name, engine, options.workload): (MODELS[name].label, engine)
        for name in options.models or MODELS
        for engine in options.engine or MODELS[name].engines.split()
    }
    results = all_results(list(cases), options.seconds)
    runs = [{"model": model, "engine": own} | results[case.name] for case, (model, own) in cases.items()]
    earlier = json.loads(options.output.read_text()) if options.output.exists() else {}
    stored = with_runs(earlier, torch.cuda.get_device_properties(0).name, runs)
    write_atomically(options.output, json.dumps(stored, indent=1) + "\n")
    write_atomically(options.chart, engines_chart(stored))


if __name__ == "__main__":
    main()
