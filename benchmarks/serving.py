"""A load client for any server with OpenAI's completions: throughput, and the time to the first token.

python -m benchmarks.serving http://127.0.0.1:8000 [--clients 64] [--requests 256]

Every prompt is new random tokens, so prefix caching gains nothing. OPENAI_API_KEY is sent if it is set.
"""

import argparse
import json
import os
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

FORMAT = 1
_HIGHEST_ID = 250  # which every vocabulary has


def _answer(url: str, key: str, tokens_in: int, tokens_out: int) -> float:
    """The seconds to its first token. An answer of another length is an error."""
    prompt = random.choices(range(3, _HIGHEST_ID), k=tokens_in)
    body = {"prompt": prompt, "max_tokens": tokens_out, "temperature": 0, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    began = time.perf_counter()
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/v1/completions", data, headers), timeout=600
    ) as lines:
        first, seconds = lines.readline(), time.perf_counter() - began
        last = [line for line in (first, *lines) if line.startswith(b"data: {")][-1]
    if (json.loads(last.removeprefix(b"data: ")).get("usage") or {}).get("completion_tokens") != tokens_out:
        raise RuntimeError(f"an answer ended with {last.decode()}")
    return seconds


def measure(
    url: str, key: str, clients: int, requests: int, tokens_in: int, tokens_out: int
) -> dict[str, Any]:
    """After one short answer for each client. Lengths vary by a tenth, so that clients fall out of step."""
    chance = random.Random(0)
    sizes = [
        [round(size * chance.uniform(0.9, 1.1)) for size in (tokens_in, tokens_out)] for _ in range(requests)
    ]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: _answer(url, key, tokens_in, 8), range(clients)))
        began = time.perf_counter()
        firsts = list(pool.map(lambda own: _answer(url, key, *own), sizes))
        seconds = time.perf_counter() - began
    median, p99 = np.percentile(firsts, [50, 99]) * 1e3
    figures = {
        "output_tokens_per_s": sum(own[1] for own in sizes) / seconds,
        "ttft_ms": median,
        "p99_ttft_ms": p99,
    }
    return {"format": FORMAT, "clients": clients, "requests": requests} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    for name, default in (("clients", 64), ("requests", 256), ("tokens-in", 1000), ("tokens-out", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    print(json.dumps(measure(key=os.environ.get("OPENAI_API_KEY", "none"), **vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
