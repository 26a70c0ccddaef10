"""Run a benchmark module and parse its Markdown report."""

import subprocess
import sys


def parse_table_rows(report):
    """Return the cells of each data row in `report`, which must contain exactly one table."""
    _header, _separator, *rows = [line for line in report.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def run_benchmark(module_name, *arguments):
    """Run `benchmarks.<module_name>` in a subprocess, and return the rows of its table."""
    command = [sys.executable, "-m", f"benchmarks.{module_name}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return parse_table_rows(result.stdout)
