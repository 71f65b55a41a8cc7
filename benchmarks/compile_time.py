"""The pass's share of a cold compile, and how it grows with depth.

python benchmarks/compile_time.py benchmarks/shapes/qwen3-0.6b.json [--layers 8 80] [--config JSON]

A one-layer compile comes first, so that building kernels is left out. Inductor's graph caches are off.
"""

import argparse
import time
from typing import Any
from unittest import mock

import torch

import fusewright as fw
from fusewright.hf.configs import load_config, resized
from fusewright.hf.loading import random_model
from fusewright.target import default_device


def compile_once(name: str, layers: int, config: fw.Config) -> tuple[float, float]:
    """Seconds in the pass, and in the whole first call."""
    model = fw.optimize(random_model(resized(load_config(name), layers, 1024), default_device()), config)
    in_pass, run_pass = [], fw.FusionPass.__call__

    def timed(*args: Any) -> None:
        began = time.perf_counter()
        run_pass(*args)
        in_pass.append(time.perf_counter() - began)

    with mock.patch.object(fw.FusionPass, "__call__", timed), torch.no_grad():
        began = time.perf_counter()
        model(torch.ones(1, 16, dtype=torch.int64, device=model.device), use_cache=False)
        return sum(in_pass), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    parser.add_argument("--config", default="{}")
    options = parser.parse_args()
    config = fw.Config.parse(options.config)
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    compile_once(options.model, 1, config)
    for layers in options.layers:
        in_pass, whole = compile_once(options.model, layers, config)
        share = f"{in_pass / whole:.1%} of {whole:.1f} s"
        print(f"{layers} layers: pass {in_pass:.2f} s, {in_pass / layers * 1e3:.1f} ms a layer, {share}")


if __name__ == "__main__":
    main()
