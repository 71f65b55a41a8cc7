"""vLLM's log-probabilities with and without the plug-in, on real weights.

python -m benchmarks.plugin_agreement HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl

Greedy answers part at a near tie, so each is compared up to there. The yardstick is vLLM against itself,
with one question at a time and with all in one batch.
"""

import argparse
import json
import os
import shlex
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engine import VLLM_ENVIRONMENT
from benchmarks.side_by_side import Case, all_results
from fusewright.files import write_atomically

Answers = list[list[tuple[int, float]]]  # each token, with its log-probability
_QUESTIONS, _NEW_TOKENS = 32, 64


def work(folder: Path, model: str, problems: str, precision: str, switch: str) -> None:
    os.environ.update(VLLM_ENVIRONMENT | {"FUSEWRIGHT_VLLM": switch})
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        quantization="fp8" if precision == "fp8" else None,
        max_model_len=512,
        max_num_seqs=_QUESTIONS,
        max_num_batched_tokens=512,  # within the CUDA graphs, so that the plug-in has every step
        enable_prefix_caching=False,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=2**29,
        compilation_config={"cudagraph_capture_sizes": [1, 8, 32, 128, 512]},
    )
    lines = Path(problems).read_text(encoding="utf-8").splitlines()[:_QUESTIONS]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]

    def answers(chats: Any) -> Answers:
        settings = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, logprobs=0)
        outputs = [own.outputs[0] for own in engine.chat(chats, settings, use_tqdm=False)]
        return [
            [(t, p[t].logprob) for t, p in zip(own.token_ids, own.logprobs, strict=True)] for own in outputs
        ]

    results = {"alone": [answers([chat])[0] for chat in chats], "batched": answers(chats)}
    write_atomically(folder / "result.json", json.dumps(results))


def agreement(first: Answers, second: Answers) -> dict[str, float]:
    common = [
        list(takewhile(lambda pair: pair[0][0] == pair[1][0], zip(*pair, strict=False)))
        for pair in zip(first, second, strict=True)
    ]
    gaps = np.abs([one[1] - other[1] for answer in common for one, other in answer])
    equal = sum(len(shared) == len(answer) for shared, answer in zip(common, first, strict=True))
    return {"equal_answers": equal, "tokens": len(gaps), "mean_gap": gaps.mean(), "largest_gap": gaps.max()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("problems", help="GSM8K's problems, as JSON lines.")
    given = list(vars(parser.parse_args()).values())
    settings = [(precision, switch) for precision in ("bf16", "fp8") for switch in "01"]
    cases = [Case(" ".join(own), shlex.join([*given, *own]), 3, module=__spec__.name) for own in settings]
    runs = all_results(cases, 3600)
    for precision in ("bf16", "fp8"):
        stock, ours = runs[f"{precision} 0"], runs[f"{precision} 1"]
        print(precision, "vLLM, alone and batched", agreement(stock["alone"], stock["batched"]))
        for way in ("alone", "batched"):
            print(precision, f"vLLM and the plug-in, {way}", agreement(stock[way], ours[way]))


if __name__ == "__main__":
    main()
