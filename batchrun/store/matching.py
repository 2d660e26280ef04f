"""Which row belongs to which job.

Rows are offered in pools, and a job takes its row from the first pool that holds the same work.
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
    position INT, is_ok INT);
CREATE TABLE jobs (position INTEGER PRIMARY KEY, id TEXT, work TEXT, sample INT, has_id INT,
    is_selected INT);
CREATE TABLE pairs (position INTEGER PRIMARY KEY, key INTEGER UNIQUE);
"""
_PREPARE = f"""
CREATE INDEX rows_by_id ON rows (id);
CREATE VIEW current AS SELECT * FROM rows WHERE pool != {Pool.SUPERSEDED};

-- A failure that was being tried again when the run stopped does not come back.
DELETE FROM rows WHERE pool = {Pool.SUPERSEDED} AND NOT is_ok AND EXISTS
    (SELECT 1 FROM current WHERE (current.id, current.work) = (rows.id, rows.work));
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


def work_of(item: Job | Result) -> str:
    """What a job and a row must share for the row to answer the job."""
    return item.fingerprint + (item.variant or "")  # variants may differ in limits alone


class Matching:
    """Pairs each job with at most one row, in the empty database *db*. Rows go by their key."""

    def __init__(
        self,
        db: sqlite3.Connection,
        rows: Iterable[tuple[int, Pool, Result]],
        jobs: Iterable[Job],
        is_selected: Callable[[int], int],
    ) -> None:
        self._db = db
        db.executescript(_TABLES)
        db.executemany(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (key, int(pool), r.id, work_of(r), r.sample, r.index, int(r.status is Status.OK))
                for key, pool, r in rows
            ),
        )
        db.executemany(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)",
            (
                (j.index, j.id, work_of(j), j.sample, int(j.has_id), is_selected(j.index))
                for j in jobs
            ),
        )
        db.executescript(_PREPARE)
        for (pool,) in db.execute("SELECT DISTINCT pool FROM rows ORDER BY pool").fetchall():
            db.executescript(_FROM_POOL.format(pool=pool))
        db.executescript(_EDITED)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Each job's position, and the key of its row."""
        return self._db.execute("SELECT position, key FROM pairs")

    def count_gone(self) -> int:
        """How many finished rows are of jobs that are no longer in the file."""
        return int(self._db.execute(_GONE).fetchone()[0])
