"""How a run tells its caller of its progress."""

import sys
import warnings
from typing import Any

from batchrun.core.errors import labelled
from batchrun.core.escaping import escape
from batchrun.core.result import Spent, Tally


class Observer:
    """Hears how a run is going. This one says nothing; whoever prints overrides it."""

    stage = ""  # of a pipeline, which the progress is of

    def warn(self, message: str) -> None:
        """Something that the user should know, though the run goes on."""

    def status(self, message: str) -> None:
        """What the run is waiting for: a download, a server that is down."""

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        """Called a few times a second. *tally* counts the selected jobs that have a row."""


def describe_progress(tally: Tally, spent: Spent, stage: str) -> str:
    cost = f", ${spent.usd:,.4f}" if spent.usd else ""
    return (
        f"stage {stage}, " * bool(stage)
        + f"{tally.ok:,} ok, {tally.failed:,} failed, {spent.tokens:,} tokens{cost}"
    )


class Bar(Observer):
    """Make and close it in the caller's thread, by which a notebook knows the cell."""

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")
            from tqdm.auto import tqdm
        self._bar: Any = tqdm(unit="job")

    def warn(self, message: str) -> None:
        self._bar.write(escape(labelled(message)), file=sys.stderr)

    def status(self, message: str) -> None:
        self._bar.set_postfix_str(escape(message))

    def progress(self, tally: Tally, jobs: int, spent: Spent) -> None:
        if self._bar.total != jobs:
            self._bar.reset(jobs)
            self._bar.initial = tally.jobs  # those of a resume, which took no time
        if self._bar.n != tally.jobs:
            self._bar.n = tally.jobs
            self._bar.set_postfix_str(describe_progress(tally, spent, self.stage), refresh=False)
        self._bar.refresh()

    def close(self) -> None:
        self._bar.leave = self._bar.total is not None  # or the run never began
        self._bar.close()
