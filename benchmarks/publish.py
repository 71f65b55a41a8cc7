"""Rewrites the docs' tables and chart from the stored results: `python -m benchmarks.publish`."""

import json
from pathlib import Path

from benchmarks.chart import engines_chart, roofline_chart
from benchmarks.tables import ENGINE_RESULTS, RESULTS, Cases, with_tables

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("roofline.svg")
ENGINE_CHART = PAGE.with_name("engines.svg")


def stored_cases(results: Path) -> Cases:
    cases: Cases = json.loads(results.read_text())["cases"]
    return cases


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(), stored_cases(RESULTS)))
    CHART.write_text(roofline_chart(stored_cases(RESULTS)))
    ENGINE_CHART.write_text(engines_chart(json.loads(ENGINE_RESULTS.read_text())))
