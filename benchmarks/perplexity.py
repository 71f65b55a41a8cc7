"""Perplexity in bf16, in torchao's FP8 and in Fusewright's, on a JSONL file of texts.

python benchmarks/perplexity.py MODEL texts.jsonl [--windows 64] [--length 256] [--step 64]

The text goes through a KV cache `--step` tokens at a time, so that the kernels for few tokens do the work.
On a CPU they run in Triton's interpreter, which takes the repository's root on PYTHONPATH.
"""

import argparse
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import StaticCache

import fusewright as fw
from fusewright.bench.model import quantise_with_torchao
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.models.loading import load_model, load_tokenizer
from fusewright.target import default_device


def perplexity(model: Any, windows: torch.Tensor, step: int) -> float:
    cache, losses = StaticCache(model.config, windows.shape[1]), []
    getattr(model.forward, "__uncompiled__", model)(
        windows[:1, :1], **{CACHE_ARGUMENT: cache}
    )  # allocates it
    for window in windows:
        cache.reset()
        logits = [model(piece[None], **{CACHE_ARGUMENT: cache}).logits[0] for piece in window.split(step)]
        losses.append(F.cross_entropy(torch.cat(logits)[:-1].float(), window[1:]).item())
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    for name, default in (("--windows", 64), ("--length", 256), ("--step", 64)):
        parser.add_argument(name, type=int, default=default)
    options, device = parser.parse_args(), default_device()
    if device.type == "cpu":
        import tests.support.environment  # noqa: F401
    text = "\n\n".join(
        "\n".join(json.loads(line).values()) for line in options.texts.read_text().splitlines()
    )
    ids = load_tokenizer(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, options.length, options.length)[: options.windows].to(device)

    def measure(name: str, model: Any, step: int) -> float:
        result = perplexity(model, windows, step)
        print(f"{name}: {result:.4f} on {windows.numel()} tokens", flush=True)
        return result

    model = load_model(options.model, device, "bfloat16")
    measure("bf16", model, options.length)
    quantise_with_torchao(model)
    peer = measure("torchao FP8", model, options.length)
    config = fw.Config(providers=("triton",), require=("linear", "quant", "attention"))
    model = fw.optimize(load_model(options.model, device, "bfloat16"), config, "fp8")
    ours = measure("Fusewright FP8", model, options.step)
    print(
        f"{ours / peer - 1:+.2%} against torchao;",
        Counter(s.status for s in fw.report(model).sites if s.provider),
    )


if __name__ == "__main__":
    main()
