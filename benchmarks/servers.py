"""`fusewright serve` beside `vllm serve` on one GPU, over HTTP, on one checkpoint of random weights.

python -m benchmarks.servers [--model 14b] [--server NAME ...]

The servers start side by side as memory allows, and all others are stopped while one is under load.
"""

import argparse
import functools
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import serving
from benchmarks.checkpoint import write_packed, write_tokenizer
from benchmarks.engine import VLLM_ENVIRONMENT, VLLM_GRAPHS
from benchmarks.engines import MODELS
from benchmarks.side_by_side import Case, Comparison, run_comparisons, write_results
from benchmarks.tables import SERVER_RESULTS
from fusewright import timing
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config

SERVERS = ("fusewright", "vllm", "vllm-plugin")
LOADS = ((1, 3), (64, 128))  # clients and requests
_TOKENS, _CONTEXT, _CLIENTS, _BLOCK = 1000, 2304, 64, 256


def command(server: str, checkpoint: str, port: int) -> list[str]:
    """Each holds every client's whole context, and takes up to 8,192 tokens in a step."""
    both = ["serve", checkpoint, f"--port={port}", "--host=127.0.0.1", f"--max-model-len={_CONTEXT}"]
    blocks = _CLIENTS * _CONTEXT // _BLOCK
    if server == "fusewright":
        sizes = [f"--max-requests={_CLIENTS}", f"--cache-blocks={blocks}", "--max-batch-tokens=8192"]
        return [sys.executable, "-m", "fusewright", *both, *sizes, "--no-prefix-caching"]
    config = load_config(checkpoint)
    per_token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    sizes = [f"--max-num-seqs={_CLIENTS}", f"--kv-cache-memory-bytes={blocks * _BLOCK * per_token}"]
    sizes += ["--max-num-batched-tokens=8192", "--gpu-memory-utilization=0.05"]
    graphs = ["--compilation-config", json.dumps({"cudagraph_capture_sizes": VLLM_GRAPHS})]
    program = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    return [*program, *both, *sizes, *graphs, "--no-enable-prefix-caching"]


def _await_health(url: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        try:
            urllib.request.urlopen(f"{url}/health", timeout=600).close()
            return
        except OSError:
            time.sleep(0.5)
    sys.exit(f"the server ended with {process.returncode}")


def _likeliest_tokens(url: str, first: int) -> list[str]:
    body = {"prompt": list(range(first, first + 64)), "max_tokens": 1, "temperature": 0, "logprobs": 20}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as answer:
        (scores,) = json.load(answer)["choices"][0]["logprobs"]["top_logprobs"]
    return sorted(scores, key=scores.get, reverse=True)


def work(folder: Path, server: str, checkpoint: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | VLLM_ENVIRONMENT | {"FUSEWRIGHT_VLLM": str(int(server == "vllm-plugin"))}
    url, rows = f"http://127.0.0.1:{port}", list[dict[str, Any]]()

    def measure(clients: int, requests: int) -> None:
        rows.append(serving.measure(url, "none", clients, requests, _TOKENS, _TOKENS))

    process = subprocess.Popen(command(server, checkpoint, port), env=environment)
    try:
        _await_health(url, process)
        for load in LOADS:
            timing.wall_seconds(functools.partial(measure, *load))
            print(rows[-1], file=sys.stderr, flush=True)
        likeliest = [
            " ".join(own.strip() for own in _likeliest_tokens(url, first)) for first in range(3, 3200, 200)
        ]
    finally:
        process.kill()  # its engine ends with this case's process group
        process.wait()
    write_atomically(folder / "result.json", json.dumps({"rows": rows, "likeliest": likeliest}))


def write_checkpoint(config: Any, precision: str, folder: Path) -> None:
    write_packed(config, precision, folder, torch.device("cuda"))
    write_tokenizer(config.vocab_size, folder)
    torch.cuda.empty_cache()


def comparison(name: str, servers: Sequence[str], checkpoint: Path, output: Path) -> Comparison:
    model = MODELS[name]
    cases = [
        Case(
            own, shlex.join([own, str(checkpoint)]), model.gib + 18, compilers=4, module="benchmarks.servers"
        )
        for own in servers
    ]
    return Comparison(cases, lambda gpu, runs: write_results(output, gpu=gpu, model=model.label, runs=runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=("14b", "14b-block", "14b-w4"), default="14b")
    parser.add_argument("--server", action="append", choices=SERVERS)
    parser.add_argument("--output", type=Path, default=SERVER_RESULTS)
    parser.add_argument("--seconds", type=float, default=3600, help="Give up after so long.")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("measuring needs a GPU, and torch sees none")
    model = MODELS[options.model]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(load_config(str(model.file)), model.precision, Path(folder))
        servers = comparison(options.model, options.server or SERVERS, Path(folder), options.output)
        run_comparisons([servers], options.seconds)


if __name__ == "__main__":
    main()
