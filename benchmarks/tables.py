"""The tables of the docs' benchmarks page, from stored results.

A table follows a line `<!-- table: NAME -->`.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results.json")
ENGINE_RESULTS = RESULTS.with_name("engines.json")
SPECULATION_RESULTS = RESULTS.with_name("speculation.json")
LONG_RESULTS = RESULTS.with_name("long_contexts.json")
STARTUP_RESULTS = RESULTS.with_name("startup.json")
SERVER_RESULTS = RESULTS.with_name("servers.json")
PLUGIN_RESULTS = RESULTS.with_name("plugin_kernels.json")

Cases = dict[str, Any]
Rows = Iterator[list[str]]  # the first is the heading


def _figure(number: float) -> str:
    return f"{number:,.{(number < 100) + (number < 10)}f}"


def _pair(*numbers: float) -> str:
    return " / ".join(map(_figure, numbers))


def _by_tokens(title: str, lines: dict[str, list[Any]], cell: Callable[[Any], str]) -> Rows:
    first, *others = (row["tokens"] for row in next(iter(lines.values())))
    yield [title, f"{first} token", *(f"{count:,}" for count in others)]
    yield from ([label, *map(cell, rows)] for label, rows in lines.items())


def _labeled(cases: Cases, labels: dict[str, str]) -> dict[str, list[Any]]:
    return {label: cases[name]["rows"] for name, label in labels.items()}


def _norms(cases: Cases) -> Rows:
    lines: dict[str, list[Any]] = {}
    for row in cases["rows"]["rows"]:
        lines.setdefault(row["case"], []).append(row)
    shares = [f"{rows[-1]['floor_us'] / rows[-1]['fusewright_us']:.0%}" for rows in lines.values()]
    table = _by_tokens(
        "add + RMSNorm +", lines, lambda row: _pair(min(row["inductor_us"].values()), row["fusewright_us"])
    )
    yield from ([*row, last] for row, last in zip(table, ["of bandwidth there", *shares], strict=True))


LAYERS = {
    "14b-fp8-decode-1": "Qwen3-14B FP8, decode 1",
    "14b-fp8-decode-32": "Qwen3-14B FP8, decode 32",
    "14b-fp8-prefill": "Qwen3-14B FP8, prefill 2,048",
    "14b-decode-1": "Qwen3-14B bf16, decode 1",
    "0.6b-decode-1": "Qwen3-0.6B bf16, decode 1",
    "30b-decode-1": "Qwen3-30B-A3B bf16, decode 1",
    "30b-decode-32": "Qwen3-30B-A3B bf16, decode 32",
    "30b-prefill": "Qwen3-30B-A3B bf16, prefill 2,048",
    "gpt-oss-decode-1": "gpt-oss-20b bf16, decode 1",
}


def contenders(case: Any) -> tuple[Any, Any, Any]:
    """The rows of stock at its best, of Fusewright and of the roofline."""
    _eager, *peers, ours, floor = case["rows"]
    return min(peers, key=lambda row: row["step_us"]), ours, floor


def _layers(cases: Cases) -> Rows:
    yield ["Work", "Stock", "Fusewright", "Speed-up", "Times the roofline", "Kernels a layer"]
    for name, label in LAYERS.items():
        stock, ours, floor = contenders(cases[name])
        yield [
            label,
            _figure(stock["layer_us"]),
            _figure(ours["layer_us"]),
            _figure(cases[name]["speedup"]),
            _figure(ours["layer_us"] / floor["layer_us"]) if cases[name]["work"] == "decode" else "",
            f"{stock['kernels_per_layer']:.1f} to {ours['kernels_per_layer']:.1f}",
        ]


def _startup(_: Cases) -> Rows:
    yield ["Model", "Engine", "First token: cold", "warm", "Decoding: cold", "warm"]
    keys = [f"{start}{until}_seconds" for until in ("_first_token", "") for start in ("cold", "warm")]
    for row in json.loads(STARTUP_RESULTS.read_text())["rows"]:
        yield [row["model"], row["name"], *(f"{row[key]:.1f}" for key in keys)]


def _experts(cases: Cases) -> Rows:
    labels = {
        f"{name}-{routing}": f"{label}, {routing}"
        for name, label in (("30b", "Qwen3-30B-A3B"), ("mixtral", "Mixtral"))
        for routing in ("even", "skewed")
    }
    return _by_tokens(
        "bf16",
        _labeled(cases, labels),
        lambda row: _pair(min(row["stock_us"].values()), row["fusewright_us"]),
    )


def _expert_rooflines(cases: Cases) -> Rows:
    labels = {
        "30b-even": "Qwen3-30B-A3B bf16",
        "mixtral-even": "Mixtral bf16",
        "30b-fp8": "Qwen3-30B-A3B FP8",
        "mixtral-fp8": "Mixtral FP8",
        "gpt-oss-mxfp4": "gpt-oss-20b MXFP4",
    }
    lines = {label: rows[:2] for label, rows in _labeled(cases, labels).items()}
    return _by_tokens(
        "Times the roofline", lines, lambda row: _figure(row["fusewright_us"] / row["floor_us"])
    )


def _all_reduce(cases: Cases) -> Rows:
    lines = _labeled(cases, {f"all-reduce-{ranks}": str(ranks) for ranks in (2, 4, 8)})
    return _by_tokens("Streams", lines, lambda row: f"{_figure(row['fusewright_us'])} ({row['speedup']:.2f})")


def _engine_runs(results: Path = ENGINE_RESULTS) -> Iterator[tuple[Any, dict[str, Any]]]:
    for run in json.loads(results.read_text())["runs"]:
        yield run, {row["workload"]: row for row in run["rows"]}


def _engines(_: Cases) -> Rows:
    columns = {"first_token_ms": ("64", "512", "8192"), "step_ms": ("512", "512-sampled", "8192", "32x512")}
    yield ["Model", "Engine", "First token: 64", "512", "8,192", "Step: 512", "sampled", "8,192", "32 x 512"]
    for run, rows in _engine_runs():
        cells = (
            _figure(rows[name][key]) if name in rows else ""
            for key, names in columns.items()
            for name in names
        )
        yield [run["model"], run["engine"], *cells]


def _plugin_kernels(_: Cases) -> Rows:
    lines = {
        layer: [
            {"tokens": int(tokens), "times": (min(times[tokens] for times in peers), ours[tokens])}
            for tokens in sorted(ours, key=int)
        ]
        for layer, engines in json.loads(PLUGIN_RESULTS.read_text())["layers"].items()
        for ours, *peers in [engines.values()]
    }
    return _by_tokens("MLP", lines, lambda row: f"{row['times'][0] / row['times'][1]:.2f}")


def _servers(_: Cases) -> Rows:
    yield ["Clients", "Server", "Output tokens a second", "over vLLM's", "First token, ms: median", "P99"]
    runs = json.loads(SERVER_RESULTS.read_text())["runs"]
    for load, peer in enumerate(runs["vllm"]["rows"]):
        for server, row in ((server, run["rows"][load]) for server, run in runs.items()):
            speed, firsts = row["output_tokens_per_s"], map(_figure, (row["ttft_ms"], row["p99_ttft_ms"]))
            ratio = f"{speed / peer['output_tokens_per_s']:.2f}"
            yield [str(row["clients"]), server, _figure(speed), ratio, *firsts]


def _long_contexts(_: Cases) -> Rows:
    def cell(row: Any) -> str:
        return f"{_figure(row['step_ms'])} ({row['bytes'] / 1e9:.1f} / {row['peak_bytes'] / 1e9:.1f})"

    yield ["Model", "Engine", "32,768", "131,072", "32 x 8,192"]
    for run, rows in _engine_runs(LONG_RESULTS):
        cells = (cell(rows[name]) if name in rows else "" for name in ("32768", "131072", "32x8192"))
        yield [run["model"], run["engine"], *cells]


def _draft_steps(_: Cases) -> Rows:
    yield ["Model", "Decode, ms", "4 tokens", "8", "16"]
    for row in json.loads(SPECULATION_RESULTS.read_text())["shapes"]:
        costs = (f"{row[f'width_{width}_ms'] / row['decode_ms']:.2f}" for width in (4, 8, 16))
        yield [row["model"], _figure(row["decode_ms"]), *costs]


def _draft_speeds(_: Cases) -> Rows:
    yield ["Engine", "Drafts", "Edits: tokens a second", "accepted", "GSM8K: tokens a second", "accepted"]
    lines: dict[tuple[str, str], list[str]] = {}
    for row in json.loads(SPECULATION_RESULTS.read_text())["text"]:
        kind = f"{row['method']}, up to {row['drafts']}" if row["drafts"] else "none"
        rate = f"{row['accepted'] / row['drafted']:.0%}" if row["drafted"] else ""
        lines.setdefault((row["engine"], kind), []).extend([_figure(row["tokens_per_s"]), rate])
    yield from ([*labels, *cells] for labels, cells in lines.items())


TABLES = {
    "draft steps": _draft_steps,
    "draft speeds": _draft_speeds,
    "engines": _engines,
    "plug-in kernels": _plugin_kernels,
    "servers": _servers,
    "long contexts": _long_contexts,
    "norms": _norms,
    "layers": _layers,
    "start-up": _startup,
    "experts": _experts,
    "expert rooflines": _expert_rooflines,
    "all-reduce": _all_reduce,
}


def with_tables(page: str, cases: Cases) -> str:
    def table(found: re.Match[str]) -> str:
        heading, *rows = (f"| {' | '.join(cells)} |\n" for cells in TABLES[found[2]](cases))
        return "".join([found[1], heading, "|---" * (heading.count("|") - 1) + "|\n", *rows])

    return re.sub(r"(<!-- table: (.+) -->\n\n)(?:\|.*\n)*", table, page)
