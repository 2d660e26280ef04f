"""A look at a run folder's ledger of batches, for those who do not work through it."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core.job import Job
from batchrun.core.result import Result
from batchrun.store.folder import LEDGER


class OpenBatch(msgspec.Struct, frozen=True):
    requests: int
    id: str | None = None


def identity(job: Job | Result) -> tuple[str, str]:
    """Whose a request is: what the job asks, and its id."""
    return f"{job.request_key}#{job.sample}", job.id


def may_have_open_batch(folder: Path) -> bool:
    """A ledger that is in use or damaged may hold anything."""
    return _ask(folder, "SELECT 1 FROM batches LIMIT 1") != []


def open_batches(folder: Path) -> list[OpenBatch]:
    records = _ask(folder, "SELECT record FROM batches ORDER BY rowid") or ()
    return [msgspec.json.decode(record, type=OpenBatch) for (record,) in records]


def submitted_jobs(folder: Path) -> set[tuple[str, str]]:
    """The identity of each job whose answer is with the vendor, or collected and in no row."""
    query = "SELECT task, job FROM requests WHERE status IS NULL OR status = 200"
    return set(_ask(folder, query) or ())


def _ask(folder: Path, query: str) -> list[Any] | None:
    """None if the ledger cannot be read."""
    if not (path := folder.absolute() / LEDGER).exists():
        return []
    try:
        # Not read-only, since the change that a kill cut short has to be rolled back.
        db = sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=0, uri=True)
        with contextlib.closing(db):
            has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchall()
            return db.execute(query).fetchall() if has_tables else []
    except sqlite3.DatabaseError:
        return None
