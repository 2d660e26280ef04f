"""A look at what a run has submitted by batch, for those who do not hold its lock."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

from batchrun.store import format1
from batchrun.store.folder import LEDGER
from batchrun.store.ledger import IS_SUBMITTED, snapshot


def may_have_open_batch(folder: Path) -> bool:
    """A ledger that is damaged may hold anything."""
    databases = [folder / LEDGER, folder / format1.BATCHES]
    databases += folder.glob(f"*/{LEDGER}")  # of a pipeline's stages
    return any(_ask(each, "SELECT 1 FROM batches LIMIT 1") != [] for each in databases)


def submitted_requests(folder: Path) -> list[str]:
    """The request key of each job whose reply is with the vendor, or collected and in no row."""
    found = _ask(folder / LEDGER, f"SELECT request FROM jobs WHERE {IS_SUBMITTED}")
    found = found or _ask(folder / format1.BATCHES, format1.SUBMITTED)
    return [key for (key,) in found or ()]


def _ask(database: Path, query: str) -> list[Any] | None:
    """None if it cannot be read."""
    if not database.exists():
        return []
    try:
        with snapshot(database) as uri, contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchall()
            return db.execute(query).fetchall() if has_tables else []
    except (sqlite3.DatabaseError, OSError):
        return None
