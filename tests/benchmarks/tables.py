"""Runs from CSV and Parquet beside the same rows as JSONL, and the spreadsheet that comes back."""

import csv
import json
import subprocess
import sys

from tests.benchmarks import harness

# In a process of its own, since a child's peak memory starts from its parent's.
_TO_PARQUET = """
import pyarrow.csv, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.csv.read_csv("rows.csv"), "rows.parquet")
"""


def _write(folder, count):
    with open(folder / "rows.csv", "w") as table, open(folder / "rows.jsonl", "w") as lines:
        writer = csv.DictWriter(table, ["id", "text"])
        writer.writeheader()
        for number in range(count):
            writer.writerow(row := {"id": f"j{number}", "text": f"ticket {number}, " * 20})
            print(json.dumps(row), file=lines)
    subprocess.run([sys.executable, "-c", _TO_PARQUET], cwd=folder, check=True)


def _run_each(count, kinds):
    options = "--no-stream", "--tools", "none", "--template", "plain {{ id }}"
    with harness.Server() as server, harness.scratch() as top:
        _write(top, count)
        for kind in kinds:
            with harness.scratch() as folder:
                command = harness.batchrun_command(top / f"rows.{kind}", server.url, 64, *options)
                cost = harness.measure(command, folder)
                harness.check_work(folder / "out/results.jsonl", count)
                print(f"  {count:9,} rows of {kind:8}{cost}", flush=True)
                if kind == "csv":
                    export = [*harness.BATCHRUN, "export", "out", "--to", "out.xlsx"]
                    print(f"  {count:9,} rows to xlsx    {harness.measure(export, folder)}")


def tables(repeats):
    """Run once, whatever *repeats*: the figure of interest is memory."""
    print("tables (target: memory grows no faster than for JSONL)")
    for count in (10_000, 50_000):
        _run_each(count, ("jsonl", "csv", "parquet"))


def tables_million(repeats):
    """Run once, whatever *repeats*: it takes a quarter of an hour, and 6 GB of disk."""
    print("a million rows of a table (target: 300 MB)")
    _run_each(1_000_000, ("csv", "parquet"))
