"""Deciding which rows of an earlier run still stand, and carrying them over.

Rows are matched to jobs in a temporary database, so memory does not grow with their text.
A kill at any point leaves either the old results.jsonl or the new one.
"""

import contextlib
import hashlib
import itertools
import os
import sqlite3
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import BinaryIO

from batchrun.core import jsontext
from batchrun.core.job import Job
from batchrun.core.result import Reason, Result, Status
from batchrun.store.folder import RESULTS, SUPERSEDED, RunFolder, name_for, name_in, trim
from batchrun.store.reader import StoredRun, decode_row, read_lines, row_at
from batchrun.store.writer import RowIndex

_WORTH_REPEATING = (Reason.TIMEOUT, Reason.SERVER_ERROR, Reason.INTERNAL_ERROR)
_LIMIT_BEHIND: dict[str | None, str] = {
    Reason.STEP_LIMIT: "max_steps",
    Reason.TOOL_LIMIT: "max_tool_calls",
    Reason.TOKEN_LIMIT: "max_total_tokens",
    Reason.TRUNCATED: "max_tokens",
}

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (offset INTEGER PRIMARY KEY, id TEXT, fingerprint TEXT, sample INT, position INT);
CREATE TABLE jobs (position INTEGER PRIMARY KEY, id TEXT, fingerprint TEXT, sample INT, has_id INT);
CREATE TABLE pairs (position INTEGER PRIMARY KEY, offset INTEGER UNIQUE);
"""
_MATCH = """
CREATE INDEX rows_by_id ON rows (id);

INSERT OR IGNORE INTO pairs
SELECT jobs.position, offset FROM jobs CROSS JOIN rows USING (id, fingerprint);

-- Jobs without ids move when a line is added. Where one is left over and so is a row of the
-- same work, all of that work is paired again, by occurrence.
CREATE TABLE moved AS
SELECT fingerprint, sample FROM jobs
WHERE NOT has_id AND position NOT IN (SELECT position FROM pairs)
INTERSECT
SELECT fingerprint, sample FROM rows WHERE offset NOT IN (SELECT offset FROM pairs);

DELETE FROM pairs WHERE position IN
    (SELECT position FROM jobs WHERE NOT has_id AND (fingerprint, sample) IN moved);

CREATE TABLE moved_rows AS
SELECT offset, fingerprint, sample,
    row_number() OVER (PARTITION BY fingerprint, sample ORDER BY position) AS occurrence
FROM rows WHERE (fingerprint, sample) IN moved AND offset NOT IN (SELECT offset FROM pairs);
CREATE INDEX moved_by_work ON moved_rows (fingerprint, sample, occurrence);

INSERT INTO pairs
SELECT position, offset FROM (
    SELECT *, row_number() OVER (PARTITION BY fingerprint, sample ORDER BY position) AS occurrence
    FROM jobs WHERE NOT has_id AND (fingerprint, sample) IN moved
) CROSS JOIN moved_rows USING (fingerprint, sample, occurrence);

-- What is left pairs by id alone: the job was edited.
INSERT OR IGNORE INTO pairs
SELECT jobs.position, offset FROM jobs CROSS JOIN rows USING (id)
WHERE jobs.position NOT IN (SELECT position FROM pairs);
"""


class Why(IntEnum):
    """Why a job runs."""

    NOT = 0
    NEW = 1
    EDITED = 2
    PENDING = 3
    FAILED = 4
    LIMIT_RAISED = 5


class Plan:
    """For each job, whether it runs, and under which file name."""

    def __init__(self, selected: bytearray) -> None:
        self.why = bytearray(selected)  # with no earlier run, every selected job is new
        self.offsets = array("q")  # of each job's earlier row, or -1
        self.orphans = array("q")  # of rows whose job is gone
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()

    def counts(self) -> Counter[Why]:
        return Counter({why: self.why.count(why) for why in Why if why and why in self.why})

    def row_count(self) -> int:
        """How many rows results.jsonl holds once the run has ended."""
        kept = sum(at >= 0 and not why for at, why in zip(self.offsets, self.why, strict=False))
        return kept + self.counts().total()

    def name_of(self, job: Job) -> str:
        """A job that has moved keeps its files' name, and whoever took its id gets another."""
        if name := self._names.get(job.index):
            return name
        name = name_for(job.id)
        while name in self._taken:
            name = name_for(job.id, salt=name)
        return name

    def compare(self, run: StoredRun, jobs: Iterable[Job], retry_failed: bool) -> None:
        with run.open_results() as file:
            self._match(file, jobs)
            for job, offset in zip(jobs, self.offsets, strict=True):
                if offset < 0:
                    continue
                row = row_at(file, offset)
                if row.trace and (name := name_in(row.trace)) != name_for(job.id):
                    self._names[job.index] = name
                    self._taken.add(name)
                if self.why[job.index]:
                    self.why[job.index] = _why(job, row, run, retry_failed)

    def _match(self, file: BinaryIO, jobs: Iterable[Job]) -> None:
        with contextlib.closing(sqlite3.connect("")) as db:
            db.executescript(_TABLES)
            rows = read_lines(file, decode_row)
            db.executemany(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?)",
                ((at, row.id, row.fingerprint, row.sample, row.index) for at, row in rows),
            )
            db.executemany(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?)",
                ((job.index, job.id, job.fingerprint, job.sample, job.has_id) for job in jobs),
            )
            db.executescript(_MATCH)
            self.offsets = array("q", [-1]) * len(self.why)
            for position, offset in db.execute("SELECT position, offset FROM pairs"):
                self.offsets[position] = offset
            unpaired = "SELECT offset FROM rows WHERE offset NOT IN (SELECT offset FROM pairs)"
            self.orphans.extend(offset for (offset,) in db.execute(unpaired))

    def carry_over(
        self,
        run: StoredRun,
        folder: RunFolder,
        jobs: Iterable[Job],
        index: RowIndex,
        on_row: Callable[[Result], None],
    ) -> None:
        """Set aside the rows that no longer stand, then leave only the others in results.jsonl."""
        with run.open_results() as old:
            rerun = (at for at, why in zip(self.offsets, self.why, strict=True) if why and at >= 0)
            _supersede(folder, (row_at(old, at) for at in itertools.chain(rerun, self.orphans)))
            with folder.replacing(RESULTS) as new:
                for job, offset in zip(jobs, self.offsets, strict=True):
                    if offset >= 0 and not self.why[job.index]:
                        row = row_at(old, offset)
                        row.id, row.source_id = job.id, job.source_id
                        row.index, row.metadata = job.index, job.metadata
                        index.add(job.index, new.write(jsontext.encode(row) + b"\n"))
                        on_row(row)


def _why(job: Job, row: Result, run: StoredRun, retry_failed: bool) -> Why:
    if row.status is Status.PENDING:
        return Why.PENDING
    if row.fingerprint != job.fingerprint:
        return Why.EDITED
    if row.status is Status.OK:
        return Why.NOT
    if retry_failed or row.reason in _WORTH_REPEATING:
        return Why.FAILED
    if limit := _LIMIT_BEHIND.get(row.reason):
        before = None
        for event in run.events(row.trace):
            if event["kind"] == "job":
                before = event["limits"].get(limit)
        now = getattr(job.limits, limit)
        if before is not None and (now is None or now > before):
            return Why.LIMIT_RAISED
    return Why.NOT


def _supersede(folder: RunFolder, rows: Iterator[Result]) -> None:
    # A pending row of a job that never started says nothing worth keeping.
    worth_keeping = (row for row in rows if row.status is not Status.PENDING or row.attempts)
    if (first := next(worth_keeping, None)) is None:
        return
    descriptor = folder.descriptor(SUPERSEDED, os.O_RDWR | os.O_APPEND)
    with open(descriptor, "a+b") as file:
        trim(descriptor)
        file.seek(0)
        # An earlier resume may have been killed between this step and the next.
        present = set(map(_digest, file))
        for row in itertools.chain([first], worth_keeping):
            if _digest(line := jsontext.encode(row) + b"\n") not in present:
                file.write(line)
        file.flush()
        os.fsync(descriptor)


def _digest(line: bytes) -> bytes:
    return hashlib.blake2s(line, digest_size=15).digest()
