"""batchrun merge"""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from batchrun.cli import terminal
from batchrun.cli.runs import open_run
from batchrun.core.errors import UsageError
from batchrun.settings.declarations import Shapes, flag, job_fields
from batchrun.store.folder import RESULTS
from batchrun.store.manifest import Manifest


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
    sharded = [each.manifest for each in sources if each.manifest.settings.get("shard")]
    shards = [manifest.settings["shard"] for manifest in sharded]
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


def _unlike(runs: list[Manifest]) -> str:
    """What shapes a job, and is not the same in all."""
    shaping = (*job_fields(shapes=Shapes.REQUEST), *job_fields(shapes=Shapes.SCORE))
    names = [
        flag(name)
        for name in (*shaping, "template", "fill", "judge_model")
        if any(each.settings.get(name) != runs[0].settings.get(name) for each in runs)
    ]
    repos = Counter(name for name, _ in {pair for each in runs for pair in each.commits.items()})
    return ", ".join(names + [f"the commit of {name}" for name, n in repos.items() if n > 1])
