"""batchrun review"""

import os
from pathlib import Path
from typing import Annotated

import typer

from batchrun.analysis.wording import several
from batchrun.cli import terminal
from batchrun.cli.options import RunArgument
from batchrun.cli.runs import open_run
from batchrun.cli.terminal import Exit
from batchrun.settings import sources

_MAX_LISTED = 20


def command(
    run: RunArgument,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The page's marks, or an export that was edited.")
    ],
    confirm: Annotated[
        bool | None,
        typer.Option(help="Count unchanged rows as read and found right, as a sample's are."),
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Sheet to read.")] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Encoding of a CSV that is not UTF-8.")
    ] = None,
) -> None:
    """Take in people's marks and corrections."""
    from batchrun.runner.reviewing import review_run

    config = sources.resolve({"sheet": sheet, "encoding": encoding}, dict(os.environ), None)
    stored = open_run(run, as_whole=True)
    done = review_run(stored, file, config, confirm)
    for problem in done.refused[:_MAX_LISTED]:
        terminal.say(f"not applied: {problem}")
    facts = [f"{several(done.applied, 'mark')} applied"]
    facts += [f"{done.unchanged:,} row(s) with nothing new"] * bool(done.unchanged)
    facts += [f"{len(done.refused):,} not applied"] * bool(done.refused)
    terminal.say(", ".join(facts) + ".")
    if done.only_changes and done.unchanged:
        terminal.say("If people have read those rows too, pass --confirm to measure agreement.")
    if done.applied and len(stored.parts) > 1:
        terminal.say("Later stages take the corrections in once the pipeline is resumed.")
    raise typer.Exit(Exit.OUTSIDE_LIMITS if done.refused else Exit.OK)
