"""Shows a benchmark's rows as they come, and then as a table or JSON."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fusewright.cli.options import progress

Columns = dict[str, Callable[[dict[str, Any]], str]]


def number(key: str, style: str, factor: float = 1) -> Callable[[dict[str, Any]], str]:
    return lambda row: "" if row.get(key) is None else format(row[key] * factor, style)


def collect(rows: Iterable[dict[str, Any]], columns: Columns) -> list[dict[str, Any]]:
    """Rows take minutes, so each is shown as it comes."""
    collected = []
    with progress.status("Measuring"):
        for row in rows:
            progress.print(
                ", ".join(f"{name} {cell(row)}".strip() for name, cell in columns.items() if cell(row))
            )
            collected.append(row)
    return collected


def show(result: dict[str, Any], columns: Columns, summary: str, as_json: bool, output: Path | None) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        table = Table(*columns, box=None)
        for column in table.columns[1:]:
            column.justify = "right"
        for row in result["rows"]:
            table.add_row(*(cell(row) for cell in columns.values()))
        Console(width=120).print(table)
        print(f"{result['card']}, {result['bytes_per_second'] / 1e12:.2f} TB/s: {summary}")
    if output:
        output.write_text(json.dumps(result, indent=2) + "\n")
