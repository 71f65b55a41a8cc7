"""The scripts behind docs/benchmarks.md."""

import json

from benchmarks import chart, headline, publish, tables
from benchmarks.side_by_side import Case, run_cases

CASES = json.loads(tables.RESULTS.read_text())["cases"]


def test_the_docs_show_the_stored_figures():
    assert publish.CHART.read_text() == chart.floor_chart(CASES)
    page = publish.PAGE.read_text()
    assert tables.with_tables(page, CASES) == page
    assert tables.with_tables(page, CASES | {"all-reduce-2": CASES["all-reduce-4"]}) != page


def test_each_stored_figure_came_from_today_s_command():
    commands = {case.name: case.command for cases in headline.PARTS.values() for case in cases}
    for name, stored in CASES.items():
        assert stored["command"] == f"fusewright bench {commands[name]}"


def test_cases_that_do_not_end_in_time_are_named():
    cases = [Case("running", "kernels", 1), Case("waiting", "kernels", 1)]
    assert list(run_cases(cases, 1, 0.1)) == [(case, {"error": "time ran out"}) for case in cases]
