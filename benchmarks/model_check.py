"""How long `optimize` spends checking a model's swaps: python -m benchmarks.model_check MODEL [fp8]"""

import sys
import time
from unittest import mock

import torch

import fusewright as fw
from fusewright.hf import swaps
from fusewright.hf.configs import load_config
from fusewright.hf.loading import random_model
from fusewright.target import default_device


def main(name: str, quantize: str | None = None) -> None:
    model, spent, compare = random_model(load_config(name), default_device()), [], swaps.compare

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(*args: object) -> object:
        began = now()
        verdict = compare(*args)
        spent.append(now() - began)
        return verdict

    optimize, began = fw.optimize, now()
    with mock.patch.object(swaps, "compare", timed):
        optimize(model, quantize=quantize)
    parts = " + ".join(f"{seconds:.2f}" for seconds in spent)
    print(
        f"optimize took {now() - began:.2f} s, of which the checks {parts}; notes: {fw.report(model).notes}"
    )
    if torch.cuda.is_available():
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
