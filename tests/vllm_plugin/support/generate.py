"""A whole vLLM engine in a process of its own: `python -m ... OUT.json OPTIONS`, with `LLM`'s options."""

import json
import sys
from pathlib import Path

import tests.vllm_plugin.support.environment  # noqa: F401

PROMPTS = ["The capital of France is", "def fibonacci(n):", "One, two, three, four,"]


def main(out, options):
    from vllm import LLM, SamplingParams

    small = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    engine = LLM(**small | {"kv_cache_memory_bytes": 2**26} | json.loads(options))
    results = engine.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    Path(out).write_text(json.dumps([result.outputs[0].text for result in results]))


if __name__ == "__main__":
    main(*sys.argv[1:])
