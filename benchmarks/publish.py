"""Rewrites the docs' tables and chart from results.json: `python -m benchmarks.publish`."""

import json
from pathlib import Path

from benchmarks.chart import floor_chart
from benchmarks.tables import RESULTS, with_tables

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_name("floor.svg")

if __name__ == "__main__":
    cases = json.loads(RESULTS.read_text())["cases"]
    PAGE.write_text(with_tables(PAGE.read_text(), cases))
    CHART.write_text(floor_chart(cases))
