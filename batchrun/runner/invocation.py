"""One call of a command: what the caller asks for, and how it ended."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import msgspec

from batchrun.core.errors import RunStopped
from batchrun.core.messages import Usage
from batchrun.core.result import Result, Status, Tally
from batchrun.core.stopping import Stop
from batchrun.core.tool import Function
from batchrun.inputs.readers.formats import unpacked_name
from batchrun.runner.observer import Observer
from batchrun.settings.declarations import Settings
from batchrun.settings.sources import Config


class Source(msgspec.Struct, frozen=True):
    """Where the job lines come from."""

    name: str  # for messages
    stem: str  # for the run folder
    open: Callable[[], IO[bytes]]
    row_name: Callable[[int], str] | None = None  # for messages, given a line's number
    stands_for: str | None = None  # its name in the manifest, where that is not its own
    is_copy: bool = False  # a run's, of its jobs
    folder: Path | None = None  # of files or of a run, in place of a file to open

    @classmethod
    def of_path(cls, path: Path) -> "Source":
        stem, folder = unpacked_name(str(path)).stem, None
        if path.is_dir():
            stem, folder = Path(os.path.abspath(path)).name, path
        return cls(str(path), stem.lstrip(".") or "jobs", lambda: path.open("rb"), folder=folder)


class Invocation(msgspec.Struct, frozen=True):
    source: Source
    config: Config
    observer: Observer
    stop: Stop
    functions: Sequence[Function] = ()
    scorers: Sequence[Function] = ()


class Ending(msgspec.Struct, frozen=True):
    """How an invocation ended. The counts are of selected jobs, kept rows included."""

    path: Path
    tally: Tally
    stopped_by: RunStopped | None
    commonest_failure: tuple[Result, int] | None
    duration_s: float
    judged: Usage  # by the judge, which is in no row
    is_idle: bool = False  # every row was there before
    stages: tuple[tuple[str, Settings, "Ending"], ...] = ()  # of a pipeline, as far as it came


class Counts:
    def __init__(self) -> None:
        self.tally = Tally()
        self._first_failures: dict[str | None, Result] = {}
        self._failures: Counter[str | None] = Counter()

    def add(self, row: Result) -> None:
        self.tally.add(row)
        if row.status is Status.FAILED:
            self._failures[row.reason] += 1
            self._first_failures.setdefault(row.reason, row)

    @property
    def commonest_failure(self) -> tuple[Result, int] | None:
        for reason, count in self._failures.most_common(1):
            return self._first_failures[reason], count
        return None
