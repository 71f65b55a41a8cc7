"""`fusewright bench`"""

import statistics
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fusewright.cli.options import (
    AsJson,
    Dtype,
    DtypeOption,
    Level,
    Quantize,
    Settings,
    Tokens,
    configuration,
)
from fusewright.cli.ranks import Ranks, is_first_rank, on_ranks
from fusewright.cli.tables import Results
from fusewright.config import Config
from fusewright.errors import BenchmarkError, ConfigError

app = typer.Typer(help="Measure against stock torch.compile and the roofline.", no_args_is_help=True)


class Stock(StrEnum):
    default = "default"
    graphs = "graphs"
    compiled = "compiled"
    tuned = "tuned"


Work = Literal["decode", "prefill", "generate"]
Peer = Annotated[
    Literal["best", "default", "tuned"], typer.Option(help="tuned adds coordinate descent; best tries both.")
]
Output = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the JSON to this file.")]
Shape = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or a config.json alone.")]
Layers = Annotated[int | None, typer.Option(min=1, help="Use this many layers, with random weights.")]
Batch = Annotated[int, typer.Option(min=1)]
Context = Annotated[int, typer.Option(min=1, help="Tokens in the cache, or in the prompt.")]
NewTokens = Annotated[int, typer.Option(min=1, help="For --work generate.")]
Vocab = Annotated[int | None, typer.Option(min=2, help="Use this vocabulary, with random weights.")]


@app.command()
def kernels(
    tokens: Tokens = None, peer: Peer = "best", as_json: AsJson = False, output: Output = None
) -> None:
    """Time add + RMSNorm + FP8 or pad."""
    from fusewright.tools.bench import gpu, kernels

    device = gpu.require_gpu()
    columns = {
        "case": "{case}",
        "tokens": "{tokens}",
        "Inductor us": lambda row: f"{min(row['inductor_us'].values()):.2f}",
        "Fusewright us": "{fusewright_us:.2f}",
        "roofline us": "{floor_us:.2f}",
        "speed-up": "{speedup:.2f}",
        "of bandwidth": lambda row: f"{row['floor_us'] / row['fusewright_us']:.0%}",
    }
    cases = [(case, count) for case in kernels.CASES for count in tokens or kernels.TOKEN_COUNTS]
    results = Results(columns, (kernels.measure(*case, device, _variants(peer)) for case in cases))
    mean = statistics.geometric_mean(row["speedup"] for row in results.rows)
    summary = f"{mean:.2f} times Inductor's speed in geometric mean"
    results.show({"geometric_mean_speedup": mean}, summary, as_json, output)


@app.command()
def model(
    name: Shape,
    work: Work = "decode",
    batch: Batch = 1,
    context: Context = 512,
    new_tokens: NewTokens = 256,
    layers: Layers = None,
    vocab: Vocab = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    peer: Peer = "best",
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time eager, stock torch.compile and Fusewright on one model."""
    config = _for_this_gpu(level, settings)
    _require_peer(quantize)
    from fusewright.tools.bench import model, workloads

    build, case = _builder(name, dtype, quantize, layers, vocab)
    columns = {
        "": "{name}",
        "step us": "{step_us:,.0f}",
        "layer us": "{layer_us:,.1f}",
        "tokens/s": "{tokens_per_second:,.1f}",
        "peak GiB": lambda row: f"{row['peak_bytes'] / 2**30:.2f}",
        "compile s": "{compile_seconds:.0f}",
        "kernels/layer": "{kernels_per_layer:.1f}",
    }
    workload = workloads.WORKLOADS[work](batch, context, new_tokens)
    results = Results(columns, model.run(build, workload, config, quantize, _variants(peer)))
    times = {row["name"]: row["step_us"] for row in results.rows}
    speedup = min(times[key] for key in times if key.startswith("torch.compile")) / times["fusewright"]
    case |= {"work": work, **vars(workload), "speedup": speedup}
    results.show(case, f"{speedup:.2f} times the speed of stock torch.compile", as_json, output)


@app.command()
def fusions(
    name: Shape,
    work: Work = "decode",
    batch: Batch = 1,
    context: Context = 512,
    new_tokens: NewTokens = 256,
    layers: Layers = None,
    vocab: Vocab = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time a model without each of its fusions in turn."""
    config = _for_this_gpu(level, settings)
    from fusewright.tools.bench import fusions, workloads

    build, case = _builder(name, dtype, quantize, layers, vocab)
    columns = {
        "switched off": "{name}",
        "layer us": "{layer_us:,.1f}",
        "slowdown": "{slowdown:.3f}",
        "kernels/layer": "{kernels_per_layer:.1f}",
    }
    workload = workloads.WORKLOADS[work](batch, context, new_tokens)
    results = Results(columns, fusions.run(build, workload, config, quantize))
    case |= {"work": work, **vars(workload)}
    results.show(case, "a switch also turns off what is built on it", as_json, output)


@app.command()
def startup(
    name: Shape,
    layers: Layers = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time the first generate() in a new process, with empty compile caches and with full ones."""
    config = _for_this_gpu(level, settings)
    _require_peer(quantize)
    from fusewright.tools.bench import startup

    build, case = _builder(name, dtype, quantize, layers)
    columns = {"": "{name}", "cold s": "{cold_seconds:.1f}", "warm s": "{warm_seconds:.1f}"}
    columns["first token s"] = "{cold_first_token_seconds:.1f} / {warm_first_token_seconds:.1f}"
    results = Results(columns, startup.run(build, config, quantize))
    cold, warm = (results.rows[1][key] / results.rows[0][key] for key in ("cold_seconds", "warm_seconds"))
    results.show(case, f"{cold:.2f} times stock's time cold, and {warm:.2f} warm", as_json, output)


@app.command()
def batching(
    name: Shape,
    requests: Annotated[int, typer.Option(min=1)] = 128,
    concurrency: Annotated[int, typer.Option(min=1)] = 64,
    context: Annotated[int, typer.Option(min=2, help="Tokens in a prompt, within a tenth.")] = 1000,
    new_tokens: Annotated[int, typer.Option(min=2, help="Tokens in an answer, within a tenth.")] = 1000,
    passes: Annotated[int, typer.Option(min=1, help="Timed, after one that is not. The fastest counts.")] = 1,
    stock: Annotated[
        list[Stock] | None,
        typer.Option(help="The engine's settings to try; all by default. May be repeated."),
    ] = None,
    layers: Layers = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time Transformers' continuous batching, as it comes and with the model optimized."""
    config = _for_this_gpu(level, settings)
    _require_peer(quantize)
    from fusewright.tools.bench import batching

    build, case = _builder(name, dtype, quantize, layers)
    load = batching.Load(requests, concurrency, context, new_tokens, passes)
    columns = {
        "": "{name}",
        "output tokens/s": "{tokens_per_second:,.0f}",
        "warm-up s": "{warm_up_seconds:.0f}",
        "failed": "{error}",
    }
    results = Results(columns, batching.run(build, load, config, quantize, stock or list(Stock)))
    *peers, ours = (row["tokens_per_second"] for row in results.rows if "error" not in row)
    if not peers:
        raise BenchmarkError("the engine failed at every stock setting")
    case |= vars(load) | {"speedup": ours / max(peers)}
    results.show(case, f"{ours / max(peers):.2f} times the best stock setting", as_json, output)


@app.command()
def experts(
    name: Shape,
    tokens: Tokens = None,
    weights: Literal["bf16", "fp8", "mxfp4"] = "bf16",
    skewed: Annotated[bool, typer.Option("--skewed", help="Send most tokens to a few experts.")] = False,
    peer: Peer = "best",
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time one layer's experts, with random weights. Only bf16 has a stock peer."""
    from fusewright.hf import configs, loading
    from fusewright.tools.bench import gpu

    device = gpu.require_gpu()
    from fusewright.tools.bench import experts

    model = loading.random_model(configs.up_to_first_experts(configs.load_config(name)), device, "bfloat16")
    peers = _variants(peer) * (weights == "bf16")
    columns = {
        "tokens": "{tokens}",
        "stock us": lambda row: f"{min(row['stock_us'].values()):.1f}",
        "Fusewright us": "{fusewright_us:.1f}",
        "roofline us": "{floor_us:.1f}",
        "speed-up": "{speedup:.2f}",
        "times the roofline": lambda row: f"{row['fusewright_us'] / row['floor_us']:.2f}",
    }
    counts = tokens or (1, 32, 256, 2048, 8192)
    results = Results(columns, experts.run(model, weights, counts, skewed, peers))
    summary = f"{weights} experts, {'skewed' if skewed else 'even'} routing"
    results.show({"model": name, "weights": weights, "skewed": skewed}, summary, as_json, output)


@app.command()
def allreduce(
    tp: Ranks = None,
    emulate: Annotated[
        int | None, typer.Option(min=2, max=8, help="Use one GPU, with this many streams as the ranks.")
    ] = None,
    width: Annotated[int, typer.Option(min=8, max=16384)] = 7168,
    tokens: Tokens = None,
    peer: Peer = "best",
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time all-reduce + add + RMSNorm against NCCL or RCCL and the compiled norm."""
    config = configuration(None, settings)
    from fusewright.tools.bench import gpu

    gpu.require_gpu()
    from fusewright.tools.bench import all_reduce

    columns = {
        "tokens": "{tokens}",
        "separate us": "{separate_us:.2f}",
        "Fusewright us": "{fusewright_us:.2f}",
        "speed-up": "{speedup:.2f}",
        "peer kernel": lambda row: "yes" if row["peer_kernel"] else "no",
    }
    with on_ranks(tp, config.collective_timeout) as ranks:
        if (ranks == 1) == (emulate is None):
            raise ConfigError("give either --tp for several GPUs, or --emulate for one")
        device, counts = gpu.require_gpu(), tokens or all_reduce.TOKEN_COUNTS
        if emulate:
            measured = all_reduce.emulated(device, width, counts, emulate)
            summary = f"an emulation with {emulate} streams, against the same all-reduce and then the norm"
        else:
            measured = all_reduce.across_gpus(device, width, counts, _variants(peer), config)
            summary = f"{ranks} ranks, against the group's all-reduce and then the compiled norm"
        case = {"ranks": emulate or ranks, "emulated": bool(emulate), "width": width}
        Results(columns, measured).show(case, summary, as_json, output if is_first_rank() else None)


def _variants(peer: str) -> list[str]:
    return ["default", "tuned"] if peer == "best" else [peer]


def _for_this_gpu(level: int | None, settings: list[str] | None) -> Config:
    config = configuration(level, settings)
    if config.target:
        raise ConfigError("a benchmark runs on the GPU that is present; leave target out")
    return config


def _require_peer(quantize: Quantize) -> None:
    if quantize == "int4":
        raise ConfigError("stock torch.compile has no int4 to compare with; compare with vLLM instead")


def _builder(
    name: str, dtype: Dtype, quantize: Quantize, layers: int | None, vocab: int | None = None
) -> tuple[Callable[[], Any], dict[str, Any]]:
    """A function that makes the model anew, and what a result says of that model."""
    from fusewright.hf import configs, loading
    from fusewright.tools.bench.gpu import require_gpu

    device = require_gpu()
    shape = configs.resized(configs.load_config(name), layers, vocab)
    is_random = bool(layers or vocab or not loading.has_weights(name))
    case: dict[str, Any] = {"model": name, "layers": layers, "vocab": vocab, "quantize": quantize}
    case["random_weights"] = is_random
    if is_random:
        return partial(loading.random_model, shape, device, dtype), case
    return partial(loading.load_model, name, device, dtype), case
