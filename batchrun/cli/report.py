"""batchrun report"""

from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.options import RunArgument
from batchrun.store.reader import StoredRun


def command(
    run: RunArgument,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: RUN/report.html. - is standard output."),
    ] = None,
) -> None:
    """One self-contained HTML page."""
    from batchrun.analysis.destination import writing
    from batchrun.analysis.report import render

    stored = StoredRun(run)
    to = to or stored.path / "report.html"
    with writing(to, stored) as file:
        file.write(render(stored))
    if str(to) != "-":
        terminal.out_path(to)
