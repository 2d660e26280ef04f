"""Opening the run that an argument names."""

from pathlib import Path

from batchrun.cli import terminal
from batchrun.store.finding import hidden_by_link
from batchrun.store.reader import StoredRun


def open_run(path: Path, where: str | None = None, as_whole: bool = False) -> StoredRun:
    warn_if_outdated(path)
    run = StoredRun(path, as_whole)
    if where is not None:
        from batchrun.inputs.jinja import condition

        run.where = condition(where)
    return run


def warn_if_outdated(path: Path) -> None:
    if newer := hidden_by_link(path):
        how = "is still running" if newer.is_live else "was killed"
        terminal.say(f"warning: {path} is not the newest run. {newer.path} came later, and {how}.")
