"""`optimize` against stock `torch.compile` on a CPU, taking turns so that both meet the same noise.

python benchmarks/cpu.py HuggingFaceTB/SmolLM2-135M-Instruct [--layers 8]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import StaticCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.hf.configs import load_config, resized
from fusewright.hf.loading import random_model

CONTEXT = 128


def steps(model: Any, forward: Callable[..., Any]) -> dict[str, Callable[[], object]]:
    prompt, cache = torch.arange(CONTEXT)[None], {CACHE_ARGUMENT: StaticCache(model.config, 2 * CONTEXT)}
    type(model).forward(model, prompt, **cache)
    return {
        "prefill": lambda: forward(input_ids=prompt, use_cache=False, logits_to_keep=1),
        "decode": lambda: forward(input_ids=prompt[:, :1], **cache),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    shape = resized(load_config(options.model), options.layers, None)
    plain, optimized = (random_model(shape, torch.device("cpu")) for _ in range(2))
    stock, ours = (
        steps(plain, torch.compile(plain.forward, dynamic=False)),
        steps(optimized, fw.optimize(optimized)),
    )
    for work in stock:
        times: tuple[list[float], ...] = ([], [])
        for _ in range(100):
            for step, taken in zip((stock[work], ours[work]), times, strict=True):
                began = time.perf_counter()
                step()
                taken.append(time.perf_counter() - began)
        theirs, own = (statistics.median(taken[5:]) * 1e3 for taken in times)
        print(f"{work}: stock {theirs:.2f} ms, Fusewright {own:.2f} ms, {theirs / own:.3f} times the speed")


if __name__ == "__main__":
    main()
