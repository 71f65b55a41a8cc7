"""Times one engine on one model, for `benchmarks.engines`. Random weights."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import CompileConfig, StaticCache

import fusewright as fw
from benchmarks.checkpoint import DESCRIPTIONS, write_packed
from fusewright import timing
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.errors import BenchmarkError
from fusewright.files import write_atomically
from fusewright.hf.configs import load_config
from fusewright.hf.loading import random_model
from fusewright.tools.bench.peers import PEER_OPTIONS, quantize_with_torchao

# Gives each prompt so many new tokens, and returns the very last. Keywords are `SAMPLING`.
Generate = Callable[..., int]

# The prompts' lengths, and the new tokens over which a decode step is timed.
WORKLOADS = {
    "64": ([64], 1),
    "512": ([512], 256),
    "512-sampled": ([512], 256),
    "8192": ([8192], 64),
    "32x512": ([512] * 32, 64),
}
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
PACKED = ("w4a16", "mxfp4")  # the precisions that are loaded from a checkpoint
_REPEATS, _WARM_UPS, _MOST_CALLS = 5, 3, 12
# vLLM's default goes up to 512 too, in more steps. With 64 sequences it would end at 128.
VLLM_GRAPHS = [1, 2, 4, *range(8, 65, 8), 128, 256, 512]
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy decoding does not use it
    "FUSEWRIGHT_VLLM": "0",
}


def in_transformers(model: Any, options: Callable[[int, int], dict[str, Any]] = lambda *_: {}) -> Generate:
    """Token 0 is padding. `options` is given the batch and the length."""
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0

    def generate(prompts: list[list[int]], new: int, **sampling: float) -> int:
        ids = torch.from_numpy(np.array(prompts, np.int64)).to(model.device)
        settings = {"max_new_tokens": new, "do_sample": bool(sampling), **sampling, **options(*ids.shape)}
        sequences = model.generate(ids, attention_mask=(ids > 0).long(), **settings).cpu()
        assert sequences.shape[1] == ids.shape[1] + new
        return int(sequences[-1, -1])

    return generate


def optimized(config: Any, precision: str, folder: Path, **settings: Any) -> Any:
    if precision in PACKED:
        size = write_packed(config, precision, folder / "checkpoint", torch.device("cuda"))
        torch.cuda.reset_peak_memory_stats()
        model = fw.from_pretrained(folder / "checkpoint", settings)
        memory = {
            "checkpoint": size,
            "peak": torch.cuda.max_memory_allocated(),
            "after": torch.cuda.memory_allocated(),
        }
        write_atomically(folder / "bytes.json", json.dumps(memory))
        print(memory, file=sys.stderr, flush=True)
    else:
        model = fw.optimize(
            random_model(config, torch.device("cuda")),
            settings,
            quantize="fp8" if precision == "fp8" else None,
        )
    return model


def _fusewright(config: Any, precision: str, folder: Path) -> Generate:
    model = optimized(config, precision, folder)
    generate: Any = in_transformers(model)
    generate.report = lambda: fw.report(model)
    return generate


def _stock(config: Any, precision: str, folder: Path) -> Generate:
    """Decode is compiled, tuned and under CUDA graphs. Transformers leaves prefill eager."""
    model = random_model(config, torch.device("cuda"))
    if precision == "fp8":
        quantize_with_torchao(model)
    compiling = CompileConfig(
        mode=None, dynamic=False, options=PEER_OPTIONS["tuned"] | {"triton.cudagraphs": True}
    )
    cache_for = functools.lru_cache(1)(lambda batch, length: StaticCache(model.config, length + 256))

    def options(batch: int, length: int) -> dict[str, Any]:
        cache_for(batch, length).reset()
        return {CACHE_ARGUMENT: cache_for(batch, length), "compile_config": compiling}

    return in_transformers(model, options)


def vllm_engine(
    config: Any, precision: str, folder: Path, environment: dict[str, str] | None = None,
    cache_gib: float = 4, **backends: Any,
) -> Any:  # fmt: skip
    os.environ.update(VLLM_ENVIRONMENT | (environment or {}))
    from vllm import LLM

    config.architectures = [type(random_model(config, torch.device("meta"))).__name__]
    if precision in PACKED:  # the same weights as ours, and so the same routes to experts
        write_packed(config, precision, folder / "checkpoint", torch.device("cuda"))
        torch.cuda.empty_cache()
    else:
        if precision in DESCRIPTIONS:
            config.quantization_config = DESCRIPTIONS[precision]
        config.save_pretrained(folder / "checkpoint")
    # Its defaults for the delta rule and for heads of 512 need packages that an install may lack.
    if importlib.util.find_spec("flashinfer") is None:
        backends["additional_config"] = {"gdn_prefill_backend": "triton"}
    if importlib.util.find_spec("cutlass") is None and config.model_type.startswith("gemma4"):
        backends["attention_backend"] = "TRITON_ATTN"
    # Without prefix caching, since every prompt is new. The cache's size is given, since the GPU is shared.
    return LLM(
        str(folder / "checkpoint"),
        load_format="auto" if precision in PACKED else "dummy",
        skip_tokenizer_init=True,
        max_model_len=9216,
        max_num_seqs=64,
        max_num_batched_tokens=16384,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=int(cache_gib * 2**30),
        compilation_config={"cudagraph_capture_sizes": VLLM_GRAPHS},
        **backends,
    )


def _vllm(*args: Any, **kwargs: Any) -> Generate:
    engine = vllm_engine(*args, **kwargs)
    from vllm import SamplingParams

    def generate(prompts: list[list[int]], new: int, **sampling: Any) -> int:
        settings = SamplingParams(
            **sampling or {"temperature": 0}, max_tokens=new, ignore_eos=True, detokenize=False
        )
        answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        assert all(len(answer.outputs[0].token_ids) == new for answer in answers)
        return int(answers[-1].outputs[0].token_ids[-1])

    return generate


ENGINES: dict[str, Callable[..., Generate]] = {
    "fusewright": _fusewright,
    "vllm": _vllm,
    # On Hopper vLLM prefers Machete for int4, which is faster only in prefill.
    "vllm-marlin": functools.partial(_vllm, environment={"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}),
    "vllm-triton-experts": functools.partial(_vllm, moe_backend="triton"),
    "vllm-plugin": functools.partial(_vllm, environment={"FUSEWRIGHT_VLLM": "1"}),
    "stock": _stock,
}


def settled(call: Callable[[], float]) -> float:
    """The median of the three fastest, once they agree. An engine may compile for a new batch."""
    times = sorted(call() for _ in range(3))
    while times[2] > 1.05 * times[0] and len(times) < _MOST_CALLS:
        times = sorted([*times, call()])
    return times[1]


def measure(generate: Generate, workload: str, vocabulary: int) -> dict[str, Any]:
    """Medians. A step is the whole call less the first token, over the tokens that follow."""
    (lengths, new), chance, row = WORKLOADS[workload], random.Random(0), dict[str, Any](workload=workload)

    def call(count: int) -> float:
        prompts, began = [chance.choices(range(3, vocabulary), k=n) for n in lengths], time.perf_counter()
        generate(prompts, count, **SAMPLING if workload.endswith("sampled") else {})
        return (time.perf_counter() - began) * 1e3

    def timed() -> None:
        row["first_token_ms"] = statistics.median(call(1) for _ in range(_REPEATS))
        if new > 1:
            whole = settled(lambda: call(new))
            row["step_ms"] = (whole - row["first_token_ms"]) / (new - 1)

    for _ in range(_WARM_UPS):
        for count in {1, min(new, 4)}:  # an engine may batch them in different ways, and compile for each
            call(count)
    timing.wall_seconds(timed)
    if row.get("step_ms", 1) <= 0:
        raise BenchmarkError(f"with {workload}, one token took longer than {new}; the engine was not warm")
    return row


def versions(engine: str) -> dict[str, str]:
    packages = ["torch", "triton", "transformers", *([] if engine == "stock" else [engine.partition("-")[0]])]
    return {name: importlib.metadata.version(name) for name in packages}


@torch.no_grad()
def work(folder: Path, engine: str, shape: str, precision: str, *workloads: str) -> None:
    config, rows = load_config(shape), []
    generate = ENGINES[engine](config, precision, folder)
    torch.cuda.empty_cache()
    shutil.rmtree(folder / "checkpoint", ignore_errors=True)
    (folder / "loaded").touch()
    for workload in workloads:
        rows.append(measure(generate, workload, config.vocab_size))
        print(rows[-1], file=sys.stderr, flush=True)
    extras = {"bytes": json.loads(file.read_text())} if (file := folder / "bytes.json").exists() else {}
    if precision in PACKED:
        extras["tokens"] = [generate([list(range(first, first + 64))], 1) for first in range(3, 3200, 200)]
    if hasattr(generate, "report"):
        extras["notes"] = [note.message for note in generate.report().notes]
    write_atomically(
        folder / "result.json", json.dumps({"versions": versions(engine), "rows": rows} | extras)
    )
