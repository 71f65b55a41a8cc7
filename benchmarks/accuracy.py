"""Perplexity, and the logits' error against fp32, on a JSONL file of texts.

python -m benchmarks.accuracy MODEL texts.jsonl [--windows 64] [--length 256] [--step 32] [--provider triton]

Fusewright gets the text through a KV cache `--step` tokens at a time, so that the kernels for few tokens do
the work. On a CPU they run in Triton's interpreter.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from tests.support.environment import DEVICE  # before anything imports Triton

# isort: split
import torch
import torch.nn.functional as F
from transformers import StaticCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.dtypes import relative_error
from fusewright.hf.loading import load_model, load_tokenizer
from fusewright.tools.bench.peers import quantize_with_torchao


def logits_of(model: Any, windows: torch.Tensor, step: int) -> torch.Tensor:
    cache, logits = StaticCache(model.config, windows.shape[1]), []
    type(model).forward(model, windows[:1, :1], **{CACHE_ARGUMENT: cache})  # allocates it
    for window in windows:
        cache.reset()
        logits += [model(piece[None], **{CACHE_ARGUMENT: cache}).logits[0] for piece in window.split(step)]
    return torch.cat(logits).unflatten(0, windows.shape)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path)
    for name, default in (("--windows", 64), ("--length", 256), ("--step", 32)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--provider", default="triton")
    options = parser.parse_args()
    text = "\n\n".join(
        "\n".join(json.loads(line).values()) for line in options.texts.read_text("utf-8").splitlines()
    )
    ids = load_tokenizer(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, options.length, options.length)[: options.windows].to(DEVICE)
    exact = logits_of(load_model(options.model, DEVICE, "float32"), windows, options.length)

    def show(name: str, model: Any, step: int) -> None:
        logits = logits_of(model, windows, step)
        perplexity = F.cross_entropy(logits[:, :-1].float().mT, windows[:, 1:]).exp()
        print(f"{name}: perplexity {perplexity:.4f}, error {relative_error(logits, exact):.5f}", flush=True)

    print(f"{windows.numel()} tokens on {DEVICE}")
    model = load_model(options.model, DEVICE, "bfloat16")
    show("unmodified bf16", model, options.length)
    quantize_with_torchao(model)
    show("torchao FP8", model, options.length)
    config = fw.Config(providers=options.provider, require=("rms_norm", "linear", "attention"))
    for quantize in ("fp8", None):
        model = fw.optimize(load_model(options.model, DEVICE, "bfloat16"), config, quantize)
        show(f"Fusewright {quantize or 'bf16'}", model, options.step)
        print(
            "  sites:",
            dict(Counter(site.status for site in fw.report(model).sites if site.graph != "prepare")),
        )


if __name__ == "__main__":
    main()
