"""The ledger's part for batches: what was submitted, and the replies that are not yet in a row.

A request is entered, on disk, before it is sent. It leaves only when it is known not to have run,
or in the change that enters its job's answer. So a kill at any point finds one or the other.

A request belongs to the answer that it is for, so the lookup finds it as it finds any other.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped
from batchrun.core.result import Spent, StopReason
from batchrun.llm.batches.vendor import NOT_RUN, Batch
from batchrun.store.ledger import CURRENT, Ledger
from batchrun.store.records import Record

_POSITIONS = f"""SELECT position FROM requests
    LEFT JOIN jobs ON jobs.answer = requests.answer AND state = {CURRENT}"""
_SPOOLED = "FROM spool WHERE model = ? AND protocol = ? ORDER BY position"


class Spooled(NamedTuple):
    """A request that waits to be submitted. A job has one at most."""

    model: str
    protocol: str
    step: str  # which of the job's requests this is
    cap: int  # on the reply's tokens
    guess: int  # at the request's tokens
    body: bytes


class Collected(NamedTuple):
    step: str
    cap: int
    status: int
    body: bytes | None


def open_batches(ledger: Ledger) -> list[Batch]:
    records = ledger.rows("SELECT record FROM batches ORDER BY rowid")
    return [msgspec.json.decode(record, type=Batch) for (record,) in records]


class Queue:
    """While jobs run, the ledger is the writer's, and only the spool may be used from the loop."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.batches = open_batches(ledger)
        self._spool = sqlite3.connect("", check_same_thread=False)
        columns = ", ".join(Spooled._fields)
        self._spool.execute(f"CREATE TABLE spool (position INTEGER PRIMARY KEY, answer, {columns})")

    def close(self) -> None:
        self._spool.close()

    @contextlib.contextmanager
    def change(self) -> Iterator[None]:
        """What the block does is on disk when it ends, or on any error is undone."""
        with self._on_disk():
            with self._ledger.change():
                yield
            self._ledger.sync()

    def fact(self, name: str) -> Any:
        with self._on_disk():
            return self._ledger.fact(name)

    def note(self, name: str, value: float) -> None:
        with self._on_disk():
            self._ledger.note(name, value)

    def note_spent(self, spent: Spent) -> None:
        self.note("tokens", spent.tokens)
        self.note("usd", spent.usd)

    def catch_up(self, spent: Spent) -> None:
        """A batch is paid for in the change that collects it, which *spent* may have missed."""
        spent.tokens = max(spent.tokens, self.fact("tokens") or 0)
        spent.usd = max(spent.usd, self.fact("usd") or 0.0)

    # Jobs

    def positions(self) -> Iterator[int | None]:
        """For each request, open or answered, its job's. None if that is no longer in the file."""
        return (position for (position,) in self._rows(_POSITIONS))

    def waiting(self, batch: Batch) -> list[int]:
        """The positions of the jobs that have a request in *batch*."""
        query = f"{_POSITIONS} WHERE batch = ? AND position NOT NULL"
        return [position for (position,) in self._rows(query, batch.name)]

    def replies(self, record: Record) -> list[Collected]:
        query = "SELECT step, cap, status, body FROM requests WHERE answer = ? AND status NOT NULL"
        return [Collected(*row) for row in self._rows(f"{query} ORDER BY rowid", record.number)]

    # The spool, which lasts for one invocation

    def spool(self, record: Record, request: Spooled) -> None:
        with self._on_disk():
            query = "REPLACE INTO spool VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            self._spool.execute(query, (record.index, record.number, *request))

    def spooled_kinds(self) -> list[tuple[str, str]]:
        """Each model and protocol that has requests waiting."""
        return self._spool.execute("SELECT DISTINCT model, protocol FROM spool").fetchall()

    def spooled(self, model: str, protocol: str) -> Iterator[Spooled]:
        rows = self._spool.execute(f"SELECT * {_SPOOLED}", (model, protocol))
        return (Spooled(*row[2:]) for row in rows)

    def count_spooled(self) -> int:
        return int(self._spool.execute("SELECT count(*) FROM spool").fetchone()[0])

    def unspool(self, batch: Batch) -> None:
        with self._on_disk():
            query = "DELETE FROM spool WHERE position = ?"
            self._spool.executemany(query, zip(self.waiting(batch)))

    # Batches

    def intend(self, batch: Batch) -> None:
        """Enter *batch*, and as its requests the first of the spool that are of its kind."""
        query = f"SELECT answer, step, cap, guess {_SPOOLED} LIMIT ?"
        with self.change():
            first = self._spool.execute(query, (batch.model, batch.protocol, batch.requests))
            self._ledger.run_each(
                "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)",
                ((*request, batch.name, line) for line, request in enumerate(first, 1)),
            )
            self._run("INSERT INTO batches VALUES (?, ?)", batch.name, jsontext.encode(batch))
        self.batches.append(batch)

    def put(self, batch: Batch) -> None:
        record = jsontext.encode(batch)
        self._run("UPDATE batches SET record = ? WHERE name = ?", record, batch.name)

    def save(self, batch: Batch) -> None:
        with self.change():
            self.put(batch)

    def forget(self, batch: Batch) -> None:
        """Take out *batch*, whose requests with no reply then count as never sent."""
        with self.change():
            self._run("DELETE FROM requests WHERE batch = ? AND status IS NULL", batch.name)
            self._run("DELETE FROM batches WHERE name = ?", batch.name)
        self.batches.remove(batch)

    def open_sizes(self, batch: Batch) -> Iterator[tuple[int, int]]:
        """The guess and the cap of each request that has no reply yet."""
        query = "SELECT guess, cap FROM requests WHERE batch = ? AND status IS NULL"
        return self._rows(query, batch.name)

    def answer(self, batch: Batch, line: int, status: int, body: bytes | None) -> int | None:
        """Returns the request's guess, or None if it is unknown or already has its reply."""
        where = "WHERE batch = ? AND line = ? AND status IS NULL"
        guesses = [
            g for (g,) in self._rows(f"SELECT guess FROM requests {where}", batch.name, line)
        ]
        self._run(
            f"UPDATE requests SET status = ?, body = ? {where}", status, body, batch.name, line
        )
        return guesses[0] if guesses else None

    def expire_open(self, batch: Batch) -> None:
        """Requests with no reply count as tries that failed."""
        query = "UPDATE requests SET status = ? WHERE batch = ? AND status IS NULL"
        self._run(query, NOT_RUN, batch.name)

    def unanswer(self, batch: Batch) -> None:
        self._run("UPDATE requests SET status = NULL, body = NULL WHERE batch = ?", batch.name)

    def _run(self, query: str, *values: object) -> None:
        with self._on_disk():
            self._ledger.run(query, *values)

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        with self._on_disk():
            yield from self._ledger.rows(query, *values)

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[None]:
        """An OSError would be taken for one of the network."""
        try:
            yield
        except (OSError, sqlite3.OperationalError) as exc:
            said = getattr(exc, "strerror", None) or exc
            message = (
                f"Cannot write to {self._ledger.path} or TMPDIR: {said}. Free some disk space."
            )
            raise RunStopped(StopReason.DISK_FULL, message) from exc
