"""What an invocation has to tell at its end."""

from collections import Counter
from pathlib import Path

import msgspec

from batchrun.core.errors import RunStopped
from batchrun.core.messages import Usage
from batchrun.core.result import Result, Status, Tally


class Ending(msgspec.Struct, frozen=True):
    """How an invocation ended. The counts are of selected jobs, kept rows included."""

    path: Path
    tally: Tally
    stopped_by: RunStopped | None
    commonest_failure: tuple[Result, int] | None
    duration_s: float
    judged: Usage  # by the judge, which is in no row
    is_idle: bool = False  # every row was there before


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
