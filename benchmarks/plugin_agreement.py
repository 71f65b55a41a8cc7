"""vLLM's log-probabilities with and without the plug-in, on real weights.

python -m benchmarks.plugin_agreement HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/test.jsonl

Greedy answers part at a near tie, so two are compared up to there. The yardstick is each engine's distance
from Transformers in fp32, on that engine's own answers. Questions go alone, and then all in one batch.
"""

import argparse
import json
import os
import shlex
from itertools import product, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.engine import VLLM_ENVIRONMENT
from benchmarks.gsm8k import questions
from benchmarks.side_by_side import Case, Comparison, run_comparisons
from fusewright.files import write_atomically
from fusewright.hf.loading import load_model, load_tokenizer

Answers = list[list[tuple[int, float]]]  # each token, with its log-probability
_QUESTIONS, _NEW_TOKENS = 32, 64
_PRECISIONS = ("bf16", "fp8")


def _chats(problems: str) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in questions(problems, _QUESTIONS)]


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
    chats = _chats(problems)

    def answers(chats: Any) -> Answers:
        settings = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, logprobs=0)
        outputs = [own.outputs[0] for own in engine.chat(chats, settings, use_tqdm=False)]
        return [
            [(t, p[t].logprob) for t, p in zip(own.token_ids, own.logprobs, strict=True)] for own in outputs
        ]

    results = {"alone": [answers([chat])[0] for chat in chats], "batched": answers(chats)}
    write_atomically(folder / "result.json", json.dumps(results))


def common_gaps(first: Answers, second: Answers) -> list[float]:
    pairs = (zip(one, other, strict=False) for one, other in zip(first, second, strict=True))
    common = (pair for own in pairs for pair in takewhile(lambda pair: pair[0][0] == pair[1][0], own))
    return [abs(one[1] - other[1]) for one, other in common]


@torch.no_grad()
def in_fp32(model: Any, prompts: list[list[int]], answers: Answers) -> Answers:
    def scored(prompt: list[int], tokens: list[int]) -> list[tuple[int, float]]:
        scores = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return [(token, float(row[token])) for token, row in zip(tokens, scores, strict=True)]

    return [
        scored(prompt, [own[0] for own in answer]) for prompt, answer in zip(prompts, answers, strict=True)
    ]


def compare(name: str, problems: str, runs: dict[str, Any]) -> None:
    model, tokenizer = load_model(name, torch.device("cpu"), dtype=torch.float32), load_tokenizer(name)
    prompts = tokenizer.apply_chat_template(_chats(problems), add_generation_prompt=True, return_dict=False)
    for precision in _PRECISIONS:
        stock, ours = ([*run["alone"], *run["batched"]] for run in (runs[f"{precision} {on}"] for on in "01"))
        errors = [np.mean(common_gaps(own, in_fp32(model, 2 * prompts, own))) for own in (stock, ours)]
        gaps = common_gaps(stock, ours)
        equal = sum(
            [t for t, _ in one] == [t for t, _ in other] for one, other in zip(stock, ours, strict=True)
        )
        print(f"{precision}: from fp32, vLLM is {errors[0]:.4f} and the plug-in {errors[1]:.4f};", end=" ")
        print(f"{np.mean(gaps):.4f} apart on {len(gaps)} tokens; {equal} of {len(ours)} answers are equal")


def comparison(name: str, problems: str) -> Comparison:
    cases = [
        Case(" ".join(own), shlex.join([name, problems, *own]), 3, module="benchmarks.plugin_agreement")
        for own in product(_PRECISIONS, "01")
    ]
    return Comparison(cases, lambda _gpu, runs: compare(name, problems, runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("problems", help="GSM8K's problems, as JSON lines.")
    options = parser.parse_args()
    run_comparisons([comparison(options.model, options.problems)])


if __name__ == "__main__":
    main()
