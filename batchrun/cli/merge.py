"""batchrun merge"""

import os
from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.runs import open_run
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.settings.declarations import Shapes, flag, job_fields
from batchrun.store.folder import RESULTS


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs to join.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new run folder.")],
) -> None:
    """Join runs, such as the shards of one file, into one."""
    from batchrun.runner.merge import merge
    from batchrun.store.submitted import may_have_open_batch, submitted_requests

    sources = list({stored.path: stored for stored in map(open_run, runs)}.values())
    for stored in sources:
        if stored.state != "finished":
            terminal.say(f"warning: {stored.path} is {stored.state}, so some jobs may be pending.")
        if not may_have_open_batch(stored.path) and (kept := submitted_requests(stored.path)):
            terminal.say(
                f"warning: a batch's replies to {len(kept):,} job(s) are in no row, and stay "
                f"in {stored.path}. Only --resume of that folder uses them."
            )
    sharded = [each.manifest.settings for each in sources if each.manifest.settings.get("shard")]
    shards = [settings["shard"] for settings in sharded]
    counts = {count for _, count in shards}
    if unlike := _unlike(sharded):
        terminal.say(
            f"warning: the shards differ in {unlike}, so the figures will mix unlike work."
        )
    try:
        totals = merge(sources, out.absolute(), os.environ)
    except OSError as exc:
        raise UsageError(
            f"Cannot merge into {out}: {exc.strerror}. Fix that, and try again."
        ) from exc
    if totals.pending:
        if len(counts) == 1 and len({number for number, _ in shards}) < min(counts):
            terminal.say(f"warning: not all of the {min(counts)} shards are among these runs.")
        terminal.say(
            f"warning: {totals.pending:,} of {totals.jobs:,} jobs are pending. "
            f"Run the jobs file with --out {out} --resume to finish them."
        )
    terminal.out(str(out.absolute() / RESULTS))


def _unlike(settings: list[Json]) -> str:
    """The flags that shape a job, and are not the same in all."""
    shaping = (*job_fields(shapes=Shapes.REQUEST), *job_fields(shapes=Shapes.SCORE))
    return ", ".join(
        flag(name)
        for name in (*shaping, "template", "fill", "judge_model")
        if any(each.get(name) != settings[0].get(name) for each in settings)
    )
