"""Shows a benchmark's rows as they come, and then as a table or JSON."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from fusewright.cli.options import progress
from fusewright.files import write_atomically


class Results:
    def __init__(self, columns: dict[str, Any], rows: Iterable[dict[str, Any]]) -> None:
        """A column is a format string or a function of a row. Rows are shown as they come."""
        self._columns, self.rows = columns, list[dict[str, Any]]()
        with progress.status("Measuring"):
            for row in rows:
                cells = zip(columns, self._cells(row), strict=True)
                progress.print(", ".join(f"{name} {cell}".strip() for name, cell in cells if cell))
                self.rows.append(row)

    def _cells(self, row: dict[str, Any]) -> list[str]:
        cells = dict.fromkeys(self._columns, "")
        for name, column in self._columns.items():
            with contextlib.suppress(KeyError, TypeError):  # a value is missing, or None
                cells[name] = column(row) if callable(column) else column.format_map(row)
        return list(cells.values())

    def show(self, facts: dict[str, Any], summary: str, as_json: bool, output: Path | None) -> None:
        from fusewright.tools.bench.gpu import heading

        result: dict[str, Any] = heading() | facts | {"rows": self.rows}
        if as_json:
            print(json.dumps(result, indent=2))
        else:
            table = Table(*self._columns, box=None)
            for column in table.columns[1:]:
                column.justify = "right"
            for row in self.rows:
                table.add_row(*self._cells(row))
            Console(width=120).print(table)
            print(f"{result['card']}, {result['bytes_per_second'] / 1e12:.2f} TB/s: {summary}")
        if output:
            write_atomically(output, json.dumps(result, indent=2) + "\n")
