"""`fusewright bench`"""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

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
from fusewright.cli.tables import Columns, collect, number, show
from fusewright.config import Config
from fusewright.errors import BenchmarkError, ConfigError

app = typer.Typer(help="Measure against stock torch.compile and the roofline.", no_args_is_help=True)


class Peer(StrEnum):
    best = "best"
    default = "default"
    tuned = "tuned"

    @property
    def variants(self) -> list[str]:
        return ["default", "tuned"] if self is Peer.best else [self.value]


class Weights(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"
    mxfp4 = "mxfp4"


class Stock(StrEnum):
    default = "default"
    graphs = "graphs"
    compiled = "compiled"
    tuned = "tuned"


class Work(StrEnum):
    decode = "decode"
    prefill = "prefill"
    generate = "generate"


PeerOption = Annotated[Peer, typer.Option(help="Inductor as it comes, with coordinate descent, or both.")]
Output = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the JSON to this file.")]
Shape = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or a config.json alone.")]
Layers = Annotated[int | None, typer.Option(min=1, help="Use this many layers, with random weights.")]
Batch = Annotated[int, typer.Option(min=1)]
Context = Annotated[int, typer.Option(min=1, help="Tokens in the cache, or in the prompt.")]
NewTokens = Annotated[int, typer.Option(min=1, help="For --work generate.")]
Vocab = Annotated[int | None, typer.Option(min=2, help="Use this vocabulary, with random weights.")]


@app.command()
def kernels(
    tokens: Tokens = None,
    peer: PeerOption = Peer.best,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time add + RMSNorm + FP8 or pad."""
    from fusewright.tools.bench import gpu, kernels

    device = gpu.require_gpu()
    bandwidth = gpu.memory_bandwidth(device)
    columns: Columns = {
        "case": lambda row: row["case"],
        "tokens": lambda row: str(row["tokens"]),
        "Inductor us": lambda row: f"{min(row['inductor_us'].values()):.2f}",
        "Fusewright us": number("fusewright_us", ".2f"),
        "roofline us": number("floor_us", ".2f"),
        "speed-up": number("speedup", ".2f"),
        "of bandwidth": lambda row: f"{row['floor_us'] / row['fusewright_us']:.0%}",
    }
    rows = collect(kernels.run(device, bandwidth, tokens or kernels.TOKEN_COUNTS, peer.variants), columns)
    mean = kernels.geometric_mean(rows)
    result = gpu.heading(bandwidth) | {"geometric_mean_speedup": mean, "rows": rows}
    show(result, columns, f"{mean:.2f} times Inductor's speed in geometric mean", as_json, output)


@app.command()
def model(
    name: Shape,
    work: Work = Work.decode,
    batch: Batch = 1,
    context: Context = 512,
    new_tokens: NewTokens = 256,
    layers: Layers = None,
    vocab: Vocab = None,
    quantize: Quantize = None,
    dtype: DtypeOption = Dtype.auto,
    peer: PeerOption = Peer.best,
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time eager, stock torch.compile and Fusewright on one model."""
    config = _for_this_gpu(level, settings)
    from fusewright.tools.bench import gpu, model, workloads

    device = gpu.require_gpu()
    build, case = _builder(name, device, dtype, quantize, layers, vocab)
    bandwidth = gpu.memory_bandwidth(device)
    columns: Columns = {
        "": lambda row: row["name"],
        "step us": number("step_us", ",.0f"),
        "layer us": number("layer_us", ",.1f"),
        "tokens/s": number("tokens_per_second", ",.1f"),
        "peak GiB": number("peak_bytes", ".2f", 2**-30),
        "compile s": number("compile_seconds", ".0f"),
        "kernels/layer": number("kernels_per_layer", ".1f"),
    }
    workload = workloads.WORKLOADS[work.value](batch, context, new_tokens)
    rows = collect(
        model.run(build, workload, config, quantize and quantize.value, peer.variants, bandwidth), columns
    )
    times = {row["name"]: row["step_us"] for row in rows}
    speedup = (
        min(time for key, time in times.items() if key.startswith("torch.compile")) / times["fusewright"]
    )
    result = (
        gpu.heading(bandwidth) | case | {"work": work, **vars(workload), "speedup": speedup, "rows": rows}
    )
    show(result, columns, f"{speedup:.2f} times the speed of stock torch.compile", as_json, output)


@app.command()
def fusions(
    name: Shape,
    work: Work = Work.decode,
    batch: Batch = 1,
    context: Context = 512,
    new_tokens: NewTokens = 256,
    layers: Layers = None,
    vocab: Vocab = None,
    quantize: Quantize = None,
    dtype: DtypeOption = Dtype.auto,
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time a model without each of its fusions in turn."""
    config = _for_this_gpu(level, settings)
    from fusewright.tools.bench import fusions, gpu, workloads

    device = gpu.require_gpu()
    build, case = _builder(name, device, dtype, quantize, layers, vocab)
    columns: Columns = {
        "switched off": lambda row: row["name"],
        "layer us": number("layer_us", ",.1f"),
        "slowdown": number("slowdown", ".3f"),
        "kernels/layer": number("kernels_per_layer", ".1f"),
    }
    workload = workloads.WORKLOADS[work.value](batch, context, new_tokens)
    rows = collect(fusions.run(build, workload, config, quantize and quantize.value), columns)
    result = gpu.heading(gpu.memory_bandwidth(device)) | case | {"work": work, **vars(workload), "rows": rows}
    show(result, columns, "a switch also turns off what is built on it", as_json, output)


@app.command()
def startup(
    name: Shape,
    layers: Layers = None,
    quantize: Quantize = None,
    dtype: DtypeOption = Dtype.auto,
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time the first generate() in a new process, with empty compile caches and with full ones."""
    config = _for_this_gpu(level, settings)
    from fusewright.tools.bench import gpu, startup

    device = gpu.require_gpu()
    build, case = _builder(name, device, dtype, quantize, layers)
    columns: Columns = {
        "": lambda row: row["name"],
        "cold s": number("cold_seconds", ".1f"),
        "warm s": number("warm_seconds", ".1f"),
    }
    stock, ours = rows = collect(startup.run(build, config, quantize and quantize.value), columns)
    cold, warm = (ours[key] / stock[key] for key in ("cold_seconds", "warm_seconds"))
    result = gpu.heading(gpu.memory_bandwidth(device)) | case | {"rows": rows}
    show(result, columns, f"{cold:.2f} times stock's time cold, and {warm:.2f} warm", as_json, output)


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
    dtype: DtypeOption = Dtype.auto,
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time Transformers' continuous batching, as it comes and with the model optimized."""
    config = _for_this_gpu(level, settings)
    from fusewright.tools.bench import batching, gpu

    device = gpu.require_gpu()
    build, case = _builder(name, device, dtype, quantize, layers)
    load = batching.Load(requests, concurrency, context, new_tokens, passes)
    columns: Columns = {
        "": lambda row: row["name"],
        "output tokens/s": number("tokens_per_second", ",.0f"),
        "warm-up s": number("warm_up_seconds", ".0f"),
        "failed": lambda row: row.get("error", ""),
    }
    rows = collect(
        batching.run(build, load, config, quantize and quantize.value, stock or list(Stock)), columns
    )
    *peers, ours = (row["tokens_per_second"] for row in rows if "error" not in row)
    if not peers:
        raise BenchmarkError("the engine failed at every stock setting")
    case |= vars(load)
    result = gpu.heading(gpu.memory_bandwidth(device)) | case | {"speedup": ours / max(peers), "rows": rows}
    show(result, columns, f"{ours / max(peers):.2f} times the best stock setting", as_json, output)


@app.command()
def experts(
    name: Shape,
    tokens: Tokens = None,
    weights: Weights = Weights.bf16,
    skewed: Annotated[bool, typer.Option("--skewed", help="Send most tokens to a few experts.")] = False,
    peer: PeerOption = Peer.best,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time one layer's experts, with random weights. Only bf16 has a stock peer."""
    from fusewright.hf import loading
    from fusewright.tools.bench import gpu

    device = gpu.require_gpu()
    from fusewright.tools.bench import experts

    model = loading.random_model(loading.up_to_first_experts(loading.load_config(name)), device, "bfloat16")
    bandwidth, peers = gpu.memory_bandwidth(device), peer.variants * (weights is Weights.bf16)
    columns: Columns = {
        "tokens": lambda row: str(row["tokens"]),
        "stock us": lambda row: f"{min(row['stock_us'].values()):.1f}" if "stock_us" in row else "",
        "Fusewright us": number("fusewright_us", ".1f"),
        "roofline us": number("floor_us", ".1f"),
        "speed-up": number("speedup", ".2f"),
        "times the roofline": lambda row: f"{row['fusewright_us'] / row['floor_us']:.2f}",
    }
    counts = tokens or (1, 32, 256, 2048, 8192)
    rows = collect(experts.run(model, weights.value, counts, skewed, peers, bandwidth), columns)
    result = gpu.heading(bandwidth) | {"model": name, "weights": weights, "skewed": skewed, "rows": rows}
    show(result, columns, f"{weights} experts, {'skewed' if skewed else 'even'} routing", as_json, output)


@app.command()
def allreduce(
    tp: Ranks = None,
    emulate: Annotated[
        int | None, typer.Option(min=2, max=8, help="Use one GPU, with this many streams as the ranks.")
    ] = None,
    width: Annotated[int, typer.Option(min=8, max=16384)] = 7168,
    tokens: Tokens = None,
    peer: PeerOption = Peer.best,
    settings: Settings = None,
    as_json: AsJson = False,
    output: Output = None,
) -> None:
    """Time all-reduce + add + RMSNorm against NCCL or RCCL and the compiled norm."""
    config = configuration(None, settings)
    from fusewright.tools.bench import gpu

    gpu.require_gpu()
    from fusewright.tools.bench import all_reduce

    columns: Columns = {
        "tokens": lambda row: str(row["tokens"]),
        "separate us": number("separate_us", ".2f"),
        "Fusewright us": number("fusewright_us", ".2f"),
        "speed-up": number("speedup", ".2f"),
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
            measured = all_reduce.across_gpus(device, width, counts, peer.variants, config)
            summary = f"{ranks} ranks, against the group's all-reduce and then the compiled norm"
        case = {"ranks": emulate or ranks, "emulated": bool(emulate), "width": width}
        result = gpu.heading(gpu.memory_bandwidth(device)) | case | {"rows": collect(measured, columns)}
        show(result, columns, summary, as_json, output if is_first_rank() else None)


def _for_this_gpu(level: int | None, settings: list[str] | None) -> Config:
    config = configuration(level, settings)
    if config.target:
        raise ConfigError("a benchmark runs on the GPU that is present; leave target out")
    return config


def _builder(
    name: str, device: Any, dtype: Dtype, quantize: Quantize, layers: int | None, vocab: int | None = None
) -> tuple[Callable[[], Any], dict[str, Any]]:
    """A function that makes the model anew, and what a result says of that model."""
    from fusewright.hf import loading

    shape = loading.resized(loading.load_config(name), layers, vocab)
    is_random = bool(layers or vocab or not loading.has_weights(name))
    case = {
        "model": name,
        "layers": layers,
        "vocab": vocab,
        "quantize": quantize,
        "random_weights": is_random,
    }
    if is_random:
        return partial(loading.random_model, shape, device, dtype.value), case
    return partial(loading.load_model, name, device, dtype.value), case
