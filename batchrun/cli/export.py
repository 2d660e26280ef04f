"""batchrun export"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.options import RunArgument, WhereOption
from batchrun.cli.resuming import program
from batchrun.cli.runs import open_run
from batchrun.core.errors import UsageError
from batchrun.store.reader import StoredRun


class _WithoutPandas:
    """pyarrow imports pandas wherever it is installed, which takes 50 MB and is of no use here."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def command(
    run: RunArgument,
    to: Annotated[Path, typer.Option(metavar="FILE", help="Where to write; - is standard output.")],
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="jsonl, csv, xlsx, parquet, junit, openai-batch, messages, atif or swebench. "
            "The first five follow from FILE's ending.",
        ),
    ] = None,
    where: WhereOption = None,
    as_table: Annotated[
        bool, typer.Option("--table", help="The input's own columns, and then the answers.")
    ] = False,
    size: Annotated[
        int | None,
        typer.Option("--sample", metavar="N", min=1, help="Only N rows, drawn for review."),
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Spread the sample evenly over this field.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Draw another sample.")] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a file that is not an unchanged export.")
    ] = False,
) -> None:
    """Write the rows in another format. A table, JUnit, OpenAI Batch output or training data."""
    from batchrun.analysis.destination import writing
    from batchrun.analysis.export import TABLE_WRITERS, WRITERS
    from batchrun.analysis.table import sample

    ending = to.suffix[1:].lower()
    kind = (kind or {"xml": "junit"}.get(ending, ending)).lower()
    writers = TABLE_WRITERS if as_table else WRITERS
    if (write := writers.get(kind)) is None:
        raise UsageError(
            f"--format must be one of {', '.join(writers)}{' with --table' * as_table}."
        )
    if (by or seed) and not size:
        raise UsageError("--by and --seed say how a sample is drawn. Add --sample N.")
    sys.meta_path.insert(0, _WithoutPandas())
    stored = open_run(run, where)
    if (state := stored.state) in ("running", "killed"):
        terminal.say(f"warning: the run is {state}, so jobs that have no row yet are left out.")
    elif (whole := StoredRun(run, as_whole=True)).manifest.stages and whole.state != "finished":
        terminal.say(
            f"warning: the pipeline is {whole.state}, so its last stage may be out of date."
        )
    stored.sample = sample(stored, size, by, seed) if size else None
    with writing(to, stored, kind, force) as file:
        for cause, count in (write(stored, file) or {}).items():
            terminal.say(f"{count:,} job(s) were left out: {cause}.")
    if size and kind in ("csv", "xlsx"):
        terminal.say(
            "Correct its passed and data.* cells, and delete the rows that nobody has read. "
            f"Then: {shlex.join([program(), 'review', str(run), str(to)])}"
        )
    if str(to) != "-":
        terminal.out(str(to))
