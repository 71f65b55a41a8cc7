"""The scripts behind docs/benchmarks.md."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import chart, headline, publish, tables
from benchmarks.side_by_side import Case, run_cases

CASES = json.loads(tables.RESULTS.read_text())["cases"]


def test_the_docs_show_the_stored_figures():
    assert publish.CHART.read_text() == chart.floor_chart(CASES)
    page = publish.PAGE.read_text()
    assert tables.with_tables(page, CASES) == page
    assert tables.with_tables(page, CASES | {"all-reduce-2": CASES["all-reduce-4"]}) != page


def test_batching_against_the_untuned_peer_gets_a_row_of_its_own():
    (case,) = headline.PARTS["batching-compiled"]
    rows = [
        {"name": "stock, compiled", "tokens_per_second": 200},
        {"name": "fusewright", "tokens_per_second": 300},
    ]
    others = {name: stored for name, stored in CASES.items() if name != case.name}
    *kept, added = tables.TABLES["batching"](others | {case.name: {"rows": rows, "speedup": 1.5}})
    assert kept == list(tables.TABLES["batching"](others))
    assert added == ["40 layers, peer not tuned", "200", "", "300", "1.50"]


def test_each_stored_figure_came_from_today_s_command():
    commands = {case.name: case.command for cases in headline.PARTS.values() for case in cases}
    for name, stored in CASES.items():
        assert stored["command"] == f"fusewright bench {commands[name]}"


def test_a_run_stores_what_it_measured_and_keeps_the_rest(tmp_path, monkeypatch):
    output = tmp_path / "results.json"
    output.write_text(json.dumps({"format": 1, "cases": CASES}))
    results = {
        "14b-fp8-tuning": {"rows": []},
        "14b-fp8-batching-shallow": {"rows": [{"name": "fusewright", "report": {}}]},
        "14b-fp8-batching": {"error": "time ran out"},
    }
    monkeypatch.setattr(headline, "run_cases", lambda cases, *_: [(one, results[one.name]) for one in cases])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**36))
    monkeypatch.setattr(sys, "argv", ["headline", *results, "--output", str(output), "--commit", "abc"])
    with pytest.raises(SystemExit, match=r"^14b-fp8-batching: time ran out$"):
        headline.main()
    name = "14b-fp8-batching-shallow"
    measured = {"command": CASES[name]["command"], "commit": "abc", "rows": [{"name": "fusewright"}]}
    assert json.loads(output.read_text())["cases"] == CASES | {name: measured}


def test_cases_that_do_not_end_in_time_are_named():
    cases = [Case("running", "kernels", 1), Case("waiting", "kernels", 1)]
    assert list(run_cases(cases, 1, 0.1)) == [(case, {"error": "time ran out"}) for case in cases]
