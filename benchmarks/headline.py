"""Layers and ops against stock torch.compile, in named parts, or case by case.

python -m benchmarks.headline PART_OR_CASE ... [--output benchmarks/results.json] [--seconds 3600]

Each case replaces its entry in the output file, and the other entries stay.
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.side_by_side import FORMAT, Case, Comparison, Results, run_comparisons, write_results
from benchmarks.tables import RESULTS

# Details, and times that sharing the machine lengthens.
_NOT_KEPT = ("report", "kernels", "compile_seconds")
_FP8, _PREFILL = "--quantize fp8", "--work prefill --context 2048"


def _case(name: str, kind: str, shape: str, options: str, gib: int) -> Case:
    return Case(name, f"{kind} benchmarks/shapes/{shape}.json {options}".strip(), gib)


def _layers(name: str, shape: str, options: str, gib: int) -> Case:
    return _case(name, "model", shape, f"--layers 3 --vocab 1024 {options}", gib)


PARTS = {
    "layers": [
        _layers("30b-decode-1", "qwen3-30b-a3b", "", 7),
        _layers("gpt-oss-decode-1", "gpt-oss-20b-full-attention", "", 9),
        _layers("14b-fp8-prefill", "qwen3-14b", f"{_FP8} {_PREFILL}", 5),
        _layers("30b-prefill", "qwen3-30b-a3b", _PREFILL, 7),
        _layers("30b-decode-32", "qwen3-30b-a3b", "--batch 32", 9),
        _layers("14b-fp8-decode-32", "qwen3-14b", f"{_FP8} --batch 32", 9),
        _layers("14b-fp8-decode-1", "qwen3-14b", _FP8, 5),
        _layers("14b-decode-1", "qwen3-14b", "", 4),
        _layers("0.6b-decode-1", "qwen3-0.6b", "", 2),
    ],
    "ops": [
        Case("rows", "kernels", 10),
        _case("mixtral-even", "experts", "mixtral-8x7b", "", 14),
        _case("mixtral-skewed", "experts", "mixtral-8x7b", "--skewed", 14),
        _case("30b-even", "experts", "qwen3-30b-a3b", "", 6),
        _case("30b-skewed", "experts", "qwen3-30b-a3b", "--skewed", 6),
        _case("30b-fp8", "experts", "qwen3-30b-a3b", "--weights fp8 --tokens 1 --tokens 32", 4),
        _case("mixtral-fp8", "experts", "mixtral-8x7b", "--weights fp8 --tokens 1 --tokens 32", 7),
        _case(
            "gpt-oss-mxfp4",
            "experts",
            "gpt-oss-20b-full-attention",
            "--weights mxfp4 --tokens 1 --tokens 32",
            7,
        ),
        *(Case(f"all-reduce-{ranks}", f"allreduce --emulate {ranks}", 4) for ranks in (2, 4, 8)),
    ],
}


def _commit() -> str | None:
    found = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
    return found.stdout.strip() or None


def _kept(result: dict[str, Any]) -> dict[str, Any]:
    rows = [{key: item for key, item in row.items() if key not in _NOT_KEPT} for row in result["rows"]]
    return result | {"rows": rows}


def _stored(output: Path) -> dict[str, Any]:
    return json.loads(output.read_text()) if output.exists() else {"format": FORMAT}


def _store(case: Case, output: Path, commit: str | None, _gpu: str, results: Results) -> None:
    entry = {"command": f"fusewright bench {case.command}", "commit": commit} | _kept(results[case.name])
    write_results(output, cases=_stored(output).get("cases", {}) | {case.name: entry})


def comparison(case: Case, output: Path, commit: str | None) -> Comparison:
    """Each case times its own peer."""
    return Comparison([case], partial(_store, case, output, commit))


def main() -> None:
    choices = PARTS | {case.name: [case] for cases in PARTS.values() for case in cases}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=choices, metavar="PART_OR_CASE", help=", ".join(choices))
    parser.add_argument("--output", type=Path, default=RESULTS)
    parser.add_argument("--seconds", type=float, default=3600, help="Give up after so long.")
    parser.add_argument("--commit", help="For a copy of the tree that has no git history.")
    options = parser.parse_args()
    if (found := _stored(options.output).get("format")) != FORMAT:
        parser.error(f"{options.output} has format {found!r}, and this script writes {FORMAT}")
    cases = dict.fromkeys(case for name in options.names for case in choices[name])
    commit = options.commit or _commit()
    run_comparisons([comparison(case, options.output, commit) for case in cases], options.seconds)


if __name__ == "__main__":
    main()
