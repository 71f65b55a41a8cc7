"""What drafts and conversations cost at real shapes, and what prompt lookup gains on real text, beside vLLM.

python -m benchmarks.speculation GSM8K_TEST.jsonl [--model NAME]
"""

import argparse
import fnmatch
import inspect
import json
import os
import shlex
import statistics
import string
import sys
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoTokenizer

import fusewright as fw
from benchmarks import engine
from benchmarks.engines import MODELS
from benchmarks.gsm8k import questions
from benchmarks.side_by_side import Case, Comparison, Results, run_comparisons, write_results
from benchmarks.tables import SPECULATION_RESULTS
from fusewright import timing
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config
from fusewright.runtime.request import Request
from fusewright.runtime.speculation import lookup
from fusewright.runtime.speculation.length import DraftLength

_WIDTHS = (1, 4, 8, 16)
_CONTEXT, _TURN, _TURNS = 8192, 64, 8
_QUESTIONS, _NEW_TOKENS = 16, 256
_LOOKUP = {"prompt_lookup_num_tokens": 15}
_VLLM_DRAFTS = ("none 0", "ngram 5", "ngram 15", "ngram_gpu 5")
Answer = Callable[
    [list[int]], tuple[list[int], int, int]
]  # its tokens, and how many were drafted and accepted


def edit_prompts() -> list[str]:
    """On the paragraphs of `fusewright verify`'s sample, and on functions of Python's library."""
    lines = resources.files("fusewright.verify").joinpath("sample.txt").read_text("utf-8").splitlines()
    river, plants, sauce, memory, lease = (line for line in lines if len(line) > 200 and line.isascii())
    functions = [
        inspect.getsource(own) for own in (statistics.median, fnmatch.filter, shlex.quote, string.capwords)
    ]
    renamed = zip(
        functions, ("data", "pat", "s", "sep"), ("values", "pattern", "text", "separator"), strict=True
    )
    return [
        *(f"Repeat this text exactly:\n\n{text}" for text in (river, sauce)),
        *(f"Quote the following passage word for word:\n\n{text}" for text in (plants, lease)),
        *(
            f"Fix the spelling in this text:\n\n{text.replace(' the ', ' teh ', 2)}"
            for text in (memory, plants)
        ),
        *(
            f"Rename `{old}` to `{new}` in this function:\n\n```python\n{code}```"
            for code, old, new in renamed
        ),
    ]


def prompt_sets(name: str, gsm8k: str) -> dict[str, list[list[int]]]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = {"edits": edit_prompts(), "gsm8k": questions(gsm8k, _QUESTIONS)}
    return {
        kind: [
            tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
                "input_ids"
            ]
            for text in texts
        ]
        for kind, texts in chats.items()
    }


def _on_text(answer: Answer, sets: dict[str, list[list[int]]], **labels: Any) -> list[dict[str, Any]]:
    """Whole calls, one at a time, prefill included. The median of three passes, after two."""
    rows = []
    for kind, prompts in sets.items():
        passes: list[tuple[float, Any]] = []

        def one_pass(prompts: list[list[int]] = prompts, passes: list[Any] = passes) -> None:
            began, answers = time.perf_counter(), list(map(answer, prompts))
            passes.append((sum(len(own[0]) for own in answers) / (time.perf_counter() - began), answers))

        for _ in range(2):
            one_pass()
        timing.wall_seconds(lambda: [one_pass() for _ in range(3)])
        tokens, drafted, accepted = zip(*passes[-1][1], strict=True)
        counts = {"tokens": sum(map(len, tokens)), "drafted": sum(drafted), "accepted": sum(accepted)}
        speed = {"tokens_per_s": statistics.median(own[0] for own in passes[2:])}
        print(labels, kind, counts, speed, file=sys.stderr, flush=True)
        rows.append(
            labels | {"prompts": kind} | counts | speed | {"answers": [hash(tuple(own)) for own in tokens]}
        )
    return rows


def _fusewright_on_text(name: str, gsm8k: str) -> list[dict[str, Any]]:
    model, sets = fw.from_pretrained(name, dtype=torch.bfloat16), prompt_sets(name, gsm8k)

    def answering(**options: Any) -> Answer:
        def answer(prompt: list[int]) -> tuple[list[int], int, int]:
            ids = torch.tensor([prompt], device=model.device)
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, **options
            )
            return (
                output[0, len(prompt) :].tolist(),
                model.generate.drafts.drafted,
                model.generate.drafts.accepted,
            )

        return answer

    rows = _on_text(answering(), sets, engine="fusewright", method="none", drafts=0)
    rows += _on_text(answering(**_LOOKUP), sets, engine="fusewright", method="lookup", drafts=15)
    print(fw.report(model).notes, file=sys.stderr)
    return rows


def _vllm_on_text(name: str, gsm8k: str, method: str, drafts: str) -> list[dict[str, Any]]:
    os.environ.update(engine.VLLM_ENVIRONMENT)
    from vllm import LLM, SamplingParams

    drafting = {
        "method": method,
        "num_speculative_tokens": int(drafts),
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 8,
    }
    llm = LLM(
        name,
        max_model_len=2048,
        max_num_seqs=4,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=2**28,
        speculative_config=drafting if int(drafts) else None,
        disable_log_stats=not int(drafts),  # they hold the acceptance rate
    )
    settings = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, detokenize=False)

    def answer(prompt: list[int]) -> tuple[list[int], int, int]:
        return (
            list(
                llm.generate([{"prompt_token_ids": prompt}], settings, use_tqdm=False)[0].outputs[0].token_ids
            ),
            0,
            0,
        )

    def totals() -> dict[str, int]:
        metrics = (
            {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()} if int(drafts) else {}
        )
        kinds = {"drafted": "draft", "accepted": "accepted"}
        return {key: metrics.get(f"vllm:spec_decode_num_{own}_tokens", 0) for key, own in kinds.items()}

    rows = []
    for kind, prompts in prompt_sets(name, gsm8k).items():
        before = totals()
        (row,) = _on_text(answer, {kind: prompts}, engine="vllm", method=method, drafts=int(drafts))
        rows.append(row | {key: (total - before[key]) // 5 for key, total in totals().items()})
    return rows


def _miss(*operands: Any, look_up: Any = lookup._look_up) -> Any:
    """Random weights may repeat themselves, which would leave few steps to time."""
    look_up(*operands)
    operands[4].fill_(2)
    return ()


def step_ms(model: Any, width: int | None, context: int = 512) -> float:
    """With every draft as long as `width` allows, or in plain decoding. It is the slope between two calls."""
    ids = torch.randint(3, model.config.vocab_size, (1, context), device=model.device)
    slopes: list[float] = []

    def call(new: int) -> tuple[float, int]:
        began = time.perf_counter()
        model.generate(ids, max_new_tokens=new, **(_LOOKUP if width else {})).cpu()
        return (time.perf_counter() - began) * 1e3, model.generate.drafts.steps if width else new - 1

    def timed() -> None:
        for _ in range(3):
            (short, few), (long, many) = call(16), call(128)
            slopes.append((long - short) / (many - few))

    def choose(*_: Any) -> tuple[int, int]:
        return 1, (width or 1) - 1

    with mock.patch.object(DraftLength, "choose", choose), mock.patch.object(lookup, "_look_up", _miss):
        for new in (16, 16, 16, 128):
            call(new)
        timing.wall_seconds(timed)
    return statistics.median(slopes)


def turns_ms(model: Any, context: int, turns: int) -> list[float]:
    """Until each later turn's first token. The conversation is new, and so may be its cache's capacity."""
    ids, cache, times = torch.randint(3, 999, (1, context - 8), device=model.device), None, []
    for _ in range(turns + 1):
        options = {CACHE_ARGUMENT: cache, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
        torch.cuda.synchronize()
        stamps = [time.perf_counter()]
        # A streamer of our own would be foreign code, which a user's `TextStreamer` is not.
        with mock.patch.object(Request, "publish", lambda *_, own=stamps: own.append(time.perf_counter())):
            output = model.generate(ids, return_dict_in_generate=True, **options)
        ids, cache = torch.cat([output.sequences, ids[:, :_TURN]], 1), output[CACHE_ARGUMENT]
        times.append((stamps[1] - stamps[0]) * 1e3)
    return times[1:]


def _on_shapes(folder: Path, name: str) -> list[dict[str, Any]]:
    shape, row = MODELS[name], dict[str, Any](model=MODELS[name].label)
    model = engine.optimized(load_config(f"benchmarks/shapes/{shape.shape}.json"), shape.precision, folder)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    torch.cuda.empty_cache()
    (folder / "loaded").touch()
    for width in (None, *_WIDTHS):
        row[f"width_{width}_ms" if width else "decode_ms"] = step_ms(model, width)
        print(row, file=sys.stderr, flush=True)
    if name == "14b":
        turns_ms(model, 512, 1)  # compiles
        timing.wall_seconds(lambda: row.update(turns_ms=turns_ms(model, _CONTEXT, _TURNS)))
    print(row, fw.report(model).notes, file=sys.stderr, flush=True)
    return [row]


@torch.no_grad()
def work(folder: Path, kind: str, *arguments: str) -> None:
    """In a process of its own."""
    on_text: Any = _vllm_on_text if kind == "vllm" else _fusewright_on_text
    rows = _on_shapes(folder, *arguments) if kind == "shapes" else on_text(*arguments)
    write_atomically(folder / "result.json", json.dumps({"shapes" if kind == "shapes" else "text": rows}))


def _cases(name: str, gsm8k: Path) -> list[Case]:
    own = {"compilers": 3, "module": "benchmarks.speculation"}
    return [
        *(Case(key, f"shapes {key}", MODELS[key].gib + 6, **own) for key in ("14b", "14b-w4", "9b")),
        Case("text", shlex.join(["fusewright", name, str(gsm8k)]), 3, **own),
        *(
            Case(
                f"vllm-{kind}".replace(" ", "-"),
                shlex.join(["vllm", name, str(gsm8k), *kind.split()]),
                4,
                **own,
            )
            for kind in _VLLM_DRAFTS
        ),
    ]


def comparison(name: str, gsm8k: Path, output: Path) -> Comparison:
    def store(gpu: str, results: Results) -> None:
        rows = {
            key: [row for own in results.values() for row in own.get(key, ())] for key in ("shapes", "text")
        }
        write_results(output, gpu=gpu, model=name, **rows)

    return Comparison(_cases(name, gsm8k), store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=SPECULATION_RESULTS)
    options = parser.parse_args()
    if not options.gsm8k.is_file():
        parser.error("measuring needs GSM8K's file")
    run_comparisons([comparison(options.model, options.gsm8k, options.output)])


if __name__ == "__main__":
    main()
