"""Which row belongs to which job.

Rows are offered in pools, and a job takes its row from the first pool that holds the same work:
first by fingerprint, and then by what was asked, whatever the rules.
This is done in a temporary database, so memory does not grow with the number of rows.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

from batchrun.core.job import Job
from batchrun.core.result import Result, Status


class Pool(IntEnum):
    FINISHED = 0
    SUPERSEDED = 1
    PENDING = 2


_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (key INTEGER PRIMARY KEY, pool INT, id TEXT, work TEXT, sample INT,
    position INT, is_ok INT, source TEXT, request TEXT);
CREATE TABLE jobs (position INTEGER PRIMARY KEY, id TEXT, work TEXT, sample INT, has_id INT,
    is_selected INT, source TEXT, request TEXT);
CREATE TABLE pairs (position INTEGER PRIMARY KEY, key INTEGER UNIQUE);
"""
_PREPARE = f"""
CREATE INDEX rows_by_id ON rows (id);
CREATE VIEW current AS SELECT * FROM rows WHERE pool != {Pool.SUPERSEDED};

-- A failure that was being tried again when the run stopped does not come back.
DELETE FROM rows WHERE pool = {Pool.SUPERSEDED} AND NOT is_ok AND EXISTS
    (SELECT 1 FROM current WHERE current.id = rows.id
        AND (current.work = rows.work OR current.request = rows.request));
"""
_FROM_POOL = f"""
CREATE VIEW offered AS SELECT * FROM rows WHERE pool = {{pool}};

-- A job that is not selected keeps the row that it has.
CREATE TABLE seeking AS SELECT * FROM jobs WHERE position NOT IN (SELECT position FROM pairs)
AND (is_selected OR {{pool}} != {Pool.SUPERSEDED}
    OR NOT EXISTS (SELECT 1 FROM current WHERE current.id = jobs.id));

INSERT OR IGNORE INTO pairs
SELECT seeking.position, key FROM seeking CROSS JOIN offered USING (id, work)
ORDER BY seeking.position, is_ok DESC, key DESC;

-- Jobs without ids move when a line is added. Where one is left over and so is a row of the
-- same work, all of that work is paired again, by occurrence.
CREATE TABLE moved AS
SELECT work, sample FROM seeking
WHERE NOT has_id AND position NOT IN (SELECT position FROM pairs)
INTERSECT
SELECT work, sample FROM offered WHERE key NOT IN (SELECT key FROM pairs);

DELETE FROM pairs WHERE position IN
    (SELECT position FROM seeking WHERE NOT has_id AND (work, sample) IN moved);

CREATE TABLE moved_rows AS
SELECT key, work, sample, row_number() OVER (
    PARTITION BY work, sample ORDER BY pool = {Pool.SUPERSEDED} AND NOT is_ok, position
) AS occurrence
FROM offered WHERE (work, sample) IN moved AND key NOT IN (SELECT key FROM pairs);
CREATE INDEX moved_by_work ON moved_rows (work, sample, occurrence);

INSERT INTO pairs
SELECT position, key FROM (
    SELECT *, row_number() OVER (PARTITION BY work, sample ORDER BY position) AS occurrence
    FROM seeking WHERE NOT has_id AND (work, sample) IN moved
) CROSS JOIN moved_rows USING (work, sample, occurrence);

DROP VIEW offered; DROP TABLE seeking; DROP TABLE moved; DROP TABLE moved_rows;
"""
_RECOVER = """
CREATE TABLE IF NOT EXISTS known (work TEXT PRIMARY KEY, request TEXT) WITHOUT ROWID;
INSERT OR IGNORE INTO known SELECT work, request FROM jobs;
UPDATE rows SET request = (SELECT request FROM known WHERE known.work = rows.work)
WHERE request IS NULL;
"""
_BY_REQUEST = """
UPDATE rows SET work = coalesce(request, work); UPDATE jobs SET work = request;
"""
# Ids gain or lose a suffix with --samples.
_RENAMED = f"""
CREATE INDEX rows_by_source ON rows (source, work);
INSERT OR IGNORE INTO pairs
SELECT jobs.position, key FROM jobs CROSS JOIN rows USING (source, work, sample)
WHERE pool = {Pool.FINISHED} AND jobs.position NOT IN (SELECT position FROM pairs);
"""
_IS_ANY_LEFT = """
SELECT (SELECT count(*) FROM pairs) < min((SELECT count(*) FROM jobs), (SELECT count(*) FROM rows))
"""
_PAIRS = """
SELECT pairs.position, key, rows.work = jobs.work
FROM pairs JOIN rows USING (key) JOIN jobs ON jobs.position = pairs.position
"""
# What is left pairs by id alone: the job was edited.
_EDITED = """
INSERT OR IGNORE INTO pairs
SELECT jobs.position, key FROM jobs CROSS JOIN current USING (id)
WHERE jobs.position NOT IN (SELECT position FROM pairs);
"""
_GONE = f"""
SELECT count(*) FROM rows WHERE pool = {Pool.FINISHED} AND key NOT IN (SELECT key FROM pairs)
AND id NOT IN (SELECT id FROM jobs)
"""


class Matching:
    """Pairs each job with at most one row, in the empty database *db*. Rows go by their key."""

    def __init__(
        self,
        db: sqlite3.Connection,
        rows: Iterable[tuple[int, Pool, Result]],
        jobs: Iterable[Job],
        is_selected: Callable[[int], int],
        recall: Callable[[], Iterable[Job]],
    ) -> None:
        """*recall* gives the jobs as they were, and is called only if old rows need it."""
        self._db = db
        db.executescript(_TABLES)
        db.executemany(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (_of_row(key, pool, row) for key, pool, row in rows),
        )
        db.executemany(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (_of_job(job, is_selected(job.index)) for job in jobs),
        )
        db.executescript(_PREPARE)
        pools = [pool for (pool,) in db.execute("SELECT DISTINCT pool FROM rows ORDER BY pool")]
        # A pending row waits for the second round, or it would hide an answer under other rules.
        self._pair([pool for pool in pools if pool != Pool.PENDING])
        if self._holds(_IS_ANY_LEFT):
            recover_requests(db, recall)
            db.executescript(_BY_REQUEST)
            self._pair(pools)
        if self._holds(_IS_ANY_LEFT):
            db.executescript(_RENAMED + _EDITED)

    def _pair(self, pools: list[int]) -> None:
        for pool in pools:
            self._db.executescript(_FROM_POOL.format(pool=pool))

    def _holds(self, query: str) -> bool:
        return bool(self._db.execute(query).fetchone()[0])

    def pairs(self) -> Iterator[tuple[int, int, int]]:
        """Each job's position, the key of its row, and whether the same was asked in both."""
        return self._db.execute(_PAIRS)

    def count_gone(self) -> int:
        """How many finished rows are of jobs that are no longer in the file."""
        return int(self._db.execute(_GONE).fetchone()[0])


def recover_requests(db: sqlite3.Connection, recall: Callable[[], Iterable[Job]]) -> None:
    """A scored row of version 0.1 has no request key, but a job with its fingerprint has.

    *db* has the tables `rows` and `jobs`, each with a fingerprint as `work`, and a `request`.
    """
    unknown = "SELECT 1 FROM rows WHERE request IS NULL LIMIT 1"
    if db.execute(unknown).fetchone():
        db.executescript(_RECOVER)
    if db.execute(unknown).fetchone():
        keys = ((job.fingerprint, job.request_key) for job in recall())
        db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", keys)
        db.executescript(_RECOVER)


def _of_row(key: int, pool: Pool, row: Result) -> tuple[object, ...]:
    is_unscored = row.passed is None and row.status is not Status.PENDING
    request = row.request_key or (row.fingerprint if is_unscored else None)
    place = row.sample, row.index, int(row.status is Status.OK)
    return (
        key,
        int(pool),
        row.id,
        _work(row, row.fingerprint),
        *place,
        row.source_id,
        request and _work(row, request),
    )


def _of_job(job: Job, is_selected: int) -> tuple[object, ...]:
    place, request = (job.sample, int(job.has_id), is_selected), _work(job, job.request_key)
    return job.index, job.id, _work(job, job.fingerprint), *place, job.source_id, request


def _work(item: Job | Result, key: str) -> str:
    return key + (item.variant or "")  # variants may differ in limits alone
