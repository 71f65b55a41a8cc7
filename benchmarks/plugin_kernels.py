"""The plug-in's kernels beside vLLM's, on the MLP of one of vLLM's own layers. They decide its defaults.

python -m benchmarks.plugin_kernels
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.engine import vllm_engine
from benchmarks.side_by_side import Case, Comparison, run_comparisons, write_results
from benchmarks.tables import PLUGIN_RESULTS
from fusewright import timing
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config

_TRITON = {"moe_backend": "triton"}
# A shape, a precision, and vLLM's options for the peer that stands beside its default.
LAYERS = {
    "Qwen3-14B FP8": ("qwen3-14b", "fp8", None),
    "Qwen3-14B block FP8": ("qwen3-14b", "block", None),
    "Qwen3-14B W4A16": ("qwen3-14b", "w4a16", {"linear_backend": "marlin"}),
    "Qwen3-30B-A3B bf16": ("qwen3-30b-a3b", "bf16", None),
    "Qwen3-30B-A3B FP8": ("qwen3-30b-a3b", "fp8", _TRITON),
    "Qwen3-30B-A3B block FP8": ("qwen3-30b-a3b", "block", None),
    "gpt-oss-20b MXFP4": ("gpt-oss-20b", "mxfp4", None),
}
_TOKENS = (1, 8, 32, 64, 128, 512, 2048, 8192)
_REPLAYS = 5


def _microseconds(vllm_config: Any, model: Any) -> dict[int, float]:
    """Under CUDA graphs. Few tokens take turns, so that their experts outgrow L2."""
    from vllm.forward_context import set_forward_context

    def call(x: torch.Tensor) -> None:
        with set_forward_context(None, vllm_config, num_tokens=len(x)):
            model.model.layers[0].mlp(x.clone())

    def timed() -> None:
        for tokens, (replay, inputs) in graphs.items():
            samples = []
            for _ in range(3):
                began = time.perf_counter()
                for _ in range(_REPLAYS):
                    replay()
                torch.cuda.synchronize()
                samples.append((time.perf_counter() - began) * 1e6 / _REPLAYS / len(inputs))
            times[tokens] = sorted(samples)[1]

    width, graphs, times = vllm_config.model_config.get_hidden_size(), {}, dict[int, float]()
    torch.manual_seed(0)
    for tokens in reversed(_TOKENS):
        inputs = torch.randn(32 if tokens <= 64 else 4, tokens, width, device="cuda", dtype=torch.bfloat16)
        call(inputs[0])
        graphs[tokens] = timing.captured(partial(list, map(call, inputs))), inputs
    timing.wall_seconds(timed)
    return times


@torch.inference_mode()
def _measure(shape: str, precision: str, folder: Path, switch: str, **options: Any) -> dict[int, float]:
    config = load_config(f"benchmarks/shapes/{shape}.json")
    config.num_hidden_layers, config.vocab_size, config.layer_types = 1, 1024, ["full_attention"]
    engine = vllm_engine(
        config, precision, folder, {"FUSEWRIGHT_VLLM": switch}, cache_gib=0.25, enforce_eager=True, **options
    )
    (times,) = engine.apply_model(partial(_microseconds, engine.llm_engine.vllm_config))
    print(switch, options, times, file=sys.stderr, flush=True)
    torch.cuda.empty_cache()
    return dict(times)


def work(folder: Path, name: str) -> None:
    """Ours first, since vLLM loads its plug-ins once."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    shape, precision, other = LAYERS[name]
    measure = partial(_measure, shape, precision, folder)
    times = {"fusewright": measure("kernels=fp8_linear,packed_linear,moe"), "vllm": measure("0")}
    if other:
        times[f"vllm-{next(iter(other.values()))}"] = measure("0", **other)
    write_atomically(folder / "result.json", json.dumps(times))


def comparison(output: Path) -> Comparison:
    cases = [Case(name, f"'{name}'", 12, module="benchmarks.plugin_kernels") for name in LAYERS]
    return Comparison(cases, lambda gpu, layers: write_results(output, gpu=gpu, layers=layers))


if __name__ == "__main__":
    run_comparisons([comparison(PLUGIN_RESULTS)])
