"""batchrun apply"""

import os
from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.options import RunArgument, WhereOption
from batchrun.cli.runs import open_run
from batchrun.cli.terminal import Exit
from batchrun.core import jsontext
from batchrun.core.errors import UsageError


def command(
    run: RunArgument,
    where: WhereOption = None,
    branch: Annotated[
        str, typer.Option(metavar="TEMPLATE", help="Default: batchrun/{{ id }}.")
    ] = "batchrun/{{ id }}",
    repo: Annotated[
        Path | None, typer.Option(metavar="DIR", help="In place of each row's own repository.")
    ] = None,
) -> None:
    """Commit each passing patch to a new branch. --where picks other rows."""
    from batchrun.analysis import branches
    from batchrun.inputs.jinja import naming

    stored, name_of = open_run(run, where, as_whole=True), naming(branch, "--branch")
    remembered = stored.manifest.remembered
    if not (repo or (remembered and remembered.is_own(os.environ))):
        raise UsageError(
            f"{run} was not written by your batchrun. Name the repository with --repo."
        )
    # Of a pipeline, the last stage that worked on a repository.
    parts = (part for part in stored.parts[::-1] if any(row.base_commit for row in part.rows()))
    stored, failed, found = next(parts, stored), 0, 0
    for row in stored.rows():
        patch = branches.patch_of(stored, row)
        if not (patch and patch.stat().st_size and (where or row.passed)):
            continue
        found, name = found + 1, branches.branch_named(name_of(stored.fields_of(row)))
        try:
            if not (folder := str(repo.resolve()) if repo else row.repo):
                raise ValueError("its repository was in an image. Name a clone with --repo")
            is_new = branches.commit(folder, row, patch, name)
        except ValueError as exc:
            failed += 1
            terminal.say(f"Job {jsontext.shorten(row.id, 60)}: {exc}.")
        else:
            terminal.out(name if is_new else f"{name} (as before)")
    if not found:
        terminal.say(
            "No row has a patch and has passed." if not where else "No such row has a patch."
        )
    raise typer.Exit(Exit.OUTSIDE_LIMITS if failed else Exit.OK)
