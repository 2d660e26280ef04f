"""Deciding which jobs of a run must be asked, given the rows that its folder already has."""

import bisect
import contextlib
import errno
import sqlite3
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import BinaryIO, TypeVar

from batchrun.core.job import Job
from batchrun.core.result import NO_VERDICT, Reason, Result, Status
from batchrun.store.folder import RESULTS, SUPERSEDED, name_for, name_in
from batchrun.store.matching import Matching, Pool, work_of
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at
from batchrun.store.superseded import has_its_artifacts, is_left_in_place

T = TypeVar("T")

MAX_EDITS_SHOWN = 200
_WORTH_REPEATING = (Reason.TIMEOUT, Reason.SERVER_ERROR, Reason.INTERNAL_ERROR)
_LIMIT_BEHIND: dict[str | None, str] = {
    Reason.STEP_LIMIT: "max_steps",
    Reason.TOOL_LIMIT: "max_tool_calls",
    Reason.TOKEN_LIMIT: "max_total_tokens",
    Reason.TRUNCATED: "max_tokens",
}


class Why(IntEnum):
    """Why a job runs."""

    NOT = 0
    NEW = 1
    EDITED = 2
    PENDING = 3
    FAILED = 4
    LIMIT_RAISED = 5


class Fate(IntEnum):
    """What becomes of an earlier row."""

    SUPERSEDED = 0
    STANDS = 1
    DROPPED = 2  # it says nothing worth keeping
    CONTINUED = 3  # it is pending, and its job goes on in the same trace


class Plan:
    """For each job, whether it runs and under which file name. For each earlier row, its fate.

    A row's key is its number, counting through results.jsonl and then superseded.jsonl.
    """

    def __init__(self, selected: bytearray, check: Callable[[], None]) -> None:
        """*check* is called often, and raises to break off."""
        self.why = bytearray(selected)  # with no earlier run, every selected job is new
        self.keys = array("q")  # of each job's row, or -1
        self.offsets = array("q")  # by key, as are the fates
        self.fates = bytearray()
        self.current = 0  # rows in results.jsonl
        self.again: Counter[Why] = Counter()  # finished jobs that run again
        self.edits: list[tuple[Job, str | None]] = []  # the first of them, with the old trace
        self.gone = 0  # finished jobs that are no longer in the file
        self._check = check
        self._taken = array("q")  # sorted hashes of the names of rows that have moved

    def counts(self) -> Counter[Why]:
        return Counter({why: self.why.count(why) for why in Why if why and why in self.why})

    @property
    def restored(self) -> int:
        return self.fates.count(Fate.STANDS, self.current)

    def name_of(self, job: Job) -> str:
        """A job that has moved keeps its files' name, and whoever took its id gets another."""
        name, taken = name_for(job.id), self._taken
        while (at := bisect.bisect(taken, hash(name))) and taken[at - 1] == hash(name):
            name = name_for(job.id, salt=name)
        return name

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        for number, item in enumerate(items):
            if not number % 256:
                self._check()
            yield item

    def compare(self, run: StoredRun, jobs: Iterable[Job], retry_failed: bool) -> None:
        with (
            run.open_rows(RESULTS) as current,
            run.open_rows(SUPERSEDED) as old,
            contextlib.closing(sqlite3.connect("")) as db,
        ):
            db.set_progress_handler(self._check, 100_000)
            try:
                rows = self._offer(run, current, old)
                matching = Matching(db, rows, self.checked(jobs), self.why.__getitem__)
                self.keys = array("q", [-1]) * len(self.why)
                for position, key in matching.pairs():
                    self.keys[position] = key
                self.gone = matching.count_gone()
                db.execute("CREATE TABLE taken (hash INTEGER PRIMARY KEY)")
                for job, key in zip(self.checked(jobs), self.keys, strict=True):
                    if key >= 0:
                        row = row_at(current if key < self.current else old, self.offsets[key])
                        if name := self._decide(job, key, row, run, retry_failed):
                            db.execute("INSERT OR IGNORE INTO taken VALUES (?)", [hash(name)])
                self._taken.extend(n for (n,) in db.execute("SELECT hash FROM taken ORDER BY 1"))
            except sqlite3.OperationalError as exc:
                self._check()  # the database swallows what it raised
                raise OSError(errno.ENOSPC, str(exc), "the temporary folder") from exc

    def _offer(
        self, run: StoredRun, current: BinaryIO, old: BinaryIO
    ) -> Iterator[tuple[int, Pool, Result]]:
        # An earlier version, if killed in a resume, could leave a row in both files.
        doubtful = {
            (row.trace, row.started_at): offset
            for offset, row in self.checked(read_lines(old, decode_row))
            if is_left_in_place(row)
        }
        doubles = set()
        for offset, row in self.checked(read_lines(current, decode_row)):
            doubles.add(doubtful.get((row.trace, row.started_at)))
            is_pending = row.status is Status.PENDING
            fate = Fate.DROPPED if is_pending and not row.attempts else Fate.SUPERSEDED
            yield self._add(offset, fate), Pool.PENDING if is_pending else Pool.FINISHED, row
        self.current = len(self.offsets)
        old.seek(0)
        for offset, row in self.checked(read_lines(old, decode_row)):
            if offset not in doubles:
                key = self._add(offset, Fate.SUPERSEDED)
                if row.status is not Status.PENDING and has_its_artifacts(row, run):
                    yield key, Pool.SUPERSEDED, row

    def _add(self, offset: int, fate: Fate) -> int:
        self.offsets.append(offset)
        self.fates.append(fate)
        return len(self.fates) - 1

    def _decide(
        self, job: Job, key: int, row: Result, run: StoredRun, retry_failed: bool
    ) -> str | None:
        """Returns the name of the row's files, if they stay and it is not the job's own."""
        why = _why(job, row, run, retry_failed) if self.why[job.index] else Why.NOT
        self.why[job.index] = why
        if why is Why.NOT:
            self.fates[key] = Fate.STANDS
        elif why is not Why.PENDING:
            self.again[why] += 1
            if why is Why.EDITED and len(self.edits) < MAX_EDITS_SHOWN:
                self.edits.append((job, row.trace))
        if key >= self.current or row.trace is None:
            return None
        is_own_name = name_in(row.trace) == name_for(job.id)
        if why is Why.PENDING and is_own_name and work_of(row) == work_of(job):
            self.fates[key] = Fate.CONTINUED
        return None if why or is_own_name else name_in(row.trace)


def _why(job: Job, row: Result, run: StoredRun, retry_failed: bool) -> Why:
    if row.status is Status.PENDING:
        return Why.PENDING
    if work_of(row) != work_of(job):
        return Why.EDITED
    if row.status is Status.OK:
        return Why.NOT
    if retry_failed or row.reason in _WORTH_REPEATING:
        return Why.FAILED
    if row.reason == Reason.CHECK_ERROR and (row.error or "").startswith(NO_VERDICT):
        return Why.FAILED
    if limit := _LIMIT_BEHIND.get(row.reason):
        before = None
        for event in run.all_events(row.trace):
            if event["kind"] == "job" and row.is_from(event):
                before = event["limits"].get(limit)
        now = getattr(job.limits, limit)
        if before is not None and (now is None or now > before):
            return Why.LIMIT_RAISED
    return Why.NOT
