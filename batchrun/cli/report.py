"""batchrun report"""

from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.options import RunArgument
from batchrun.cli.runs import open_run

DATA_ENDINGS = (
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".json",
    ".jsonl",
    ".xml",
    ".txt",
    ".md",
    ".pdf",
)


def command(
    run: RunArgument,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: RUN/report.html. - is standard output."),
    ] = None,
) -> None:
    """A page with the verdict, its causes, and every job."""
    from batchrun.analysis.report import write_page

    stored = open_run(run, as_whole=True)
    to = to or stored.path / "report.html"
    announce(to, write_page([stored], to))
    if to.suffix.lower() in DATA_ENDINGS:
        terminal.say(f"warning: {to} is an HTML page. `batchrun export` writes other formats.")


def announce(page: Path, side_folder: Path | None) -> None:
    if side_folder:
        terminal.say(f"The jobs' text is in {side_folder}. Keep that folder beside the page.")
    if str(page) != "-":
        terminal.out_path(page)
