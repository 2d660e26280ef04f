"""The ledger: one SQLite file with a run's jobs, answers, scores and batches.

It is what a run knows. results.jsonl and superseded.jsonl are written from it.

The holder of the run's lock is its only user, so the write-ahead log needs no shared memory, and
works on NFS. A commit outlives a kill at once, and a power cut once it is synced. Everyone else
reads a `snapshot`.
"""

import contextlib
import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import Job
from batchrun.core.result import Reason
from batchrun.store.folder import LEDGER, RunFolder, sync_folder
from batchrun.store.records import Answer, Record, Score

# A job's state. One that was never selected has no row. A replaced answer never comes back.
UNSELECTED, CURRENT, SUPERSEDED, REPLACED = range(4)
# An answer's outcome.
CUT_OFF, FAILED, WHOLE = range(3)

# A job has the number of its answer from the start, so saving one only adds to the tables.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    answer INTEGER PRIMARY KEY, position INT, id TEXT, source TEXT, sample INT, variant TEXT,
    model TEXT, request TEXT, score_key TEXT,
    about BLOB,      -- metadata, warnings and parents
    trace TEXT,
    occurrence INT,  -- among the file's jobs that ask the same
    own_key TEXT,    -- the score key of its own rules, which `score` may have set aside
    state INT
);
CREATE INDEX IF NOT EXISTS in_order ON jobs (position);
CREATE TABLE IF NOT EXISTS answers (answer INTEGER PRIMARY KEY, uid INT, outcome INT, body BLOB);
CREATE TABLE IF NOT EXISTS scores (answer INT, key TEXT, body BLOB, UNIQUE (answer, key));
CREATE TABLE IF NOT EXISTS moves (answer INTEGER PRIMARY KEY, source TEXT, via TEXT, target TEXT);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS batches (name TEXT, record BLOB);
CREATE TABLE IF NOT EXISTS requests (  -- `status` is null until the reply is collected
    answer INT, step TEXT, cap INT, guess INT, batch TEXT, line INT, status INT, body BLOB
);
CREATE INDEX IF NOT EXISTS by_answer ON requests (answer);
CREATE INDEX IF NOT EXISTS by_line ON requests (batch, line);
"""
# For `record_of`, from jobs joined with answers and scores.
RECORD = """jobs.answer, jobs.position, jobs.id, jobs.source, jobs.sample, jobs.variant, jobs.model,
    jobs.request, jobs.score_key, jobs.about, jobs.trace, uid, answers.body, scores.body"""
_RECORDS = f"""SELECT {RECORD} FROM jobs LEFT JOIN answers USING (answer)
    LEFT JOIN scores ON (scores.answer, key) = (jobs.answer, score_key)"""
IS_SUBMITTED = "answer IN (SELECT answer FROM requests WHERE coalesce(status, 200) = 200)"
IS_MARKED = """instr(body, CAST('"mark":{"at":' AS BLOB)) > 0"""

_decode_about = msgspec.json.Decoder(tuple[dict[str, Any], tuple[str, ...], tuple[str, ...]]).decode
decode_answer = msgspec.json.Decoder(Answer).decode
decode_score = msgspec.json.Decoder(Score).decode


def record_of(values: Sequence[Any]) -> Record:
    about, trace, uid, answer, score = values[9:14]
    parts = trace, uid, answer and decode_answer(answer), score and decode_score(score)
    return Record(*values[:9], *_decode_about(about), *parts)  # type: ignore[call-arg]


class Ledger:
    """Its methods block, and raise OSError. One thread uses it at a time."""

    def __init__(self, path: Path, is_temporary: bool = False) -> None:
        self.path = path
        self._check: Callable[[], None] = lambda: None
        with self._translating():
            self.db = sqlite3.connect(
                path.absolute().as_uri(), 0, isolation_level=None, check_same_thread=False, uri=True
            )
        try:
            with self._translating():
                self.db.executescript(f"""
                    PRAGMA locking_mode = EXCLUSIVE; PRAGMA trusted_schema = OFF;
                    PRAGMA synchronous = {"OFF" if is_temporary else "NORMAL"};
                    PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {2**22};
                    BEGIN; {_SCHEMA} COMMIT;
                """)
        except BaseException:
            self.db.close()
            raise

    @classmethod
    def open(cls, folder: RunFolder, name: str = LEDGER) -> "Ledger":
        os.close(folder.descriptor(name, os.O_RDWR))
        ledger = cls(folder.path / name)
        sync_folder(folder.path)
        return ledger

    def close(self) -> None:
        self.db.close()

    def sync(self) -> None:
        """Any thread may call this at any time."""
        with open(f"{self.path}-wal", "rb") as log:
            os.fsync(log.fileno())

    @contextlib.contextmanager
    def change(self) -> Iterator[None]:
        """What the block does is committed when it ends, or on any error undone."""
        self.run("BEGIN")
        with self._translating(), self.db:
            yield

    @contextlib.contextmanager
    def breaking_off(self, check: Callable[[], None]) -> Iterator[None]:
        """Within the block, *check* is called often, and may raise."""
        self._check = check
        self.db.set_progress_handler(check, 50_000)
        try:
            yield
        finally:
            self._check = lambda: None
            self.db.set_progress_handler(None, 0)

    def run(self, query: str, *values: object) -> int:
        """Returns how many rows it changed."""
        with self._translating():
            return self.db.execute(query, values).rowcount

    def run_each(self, query: str, values: Iterable[Sequence[object]]) -> None:
        with self._translating():
            self.db.executemany(query, values)

    def run_script(self, script: str, **values: object) -> None:
        """Unlike `executescript`, this stays within a change."""
        with self._translating():
            for statement in script.split(";"):
                self.db.execute(statement, values)

    def rows(self, query: str, *values: object) -> Iterator[Any]:
        with self._translating():
            cursor = self.db.execute(query, values)
            while row := cursor.fetchone():
                yield row

    def value(self, query: str, *values: object) -> Any:
        with self._translating():
            row = self.db.execute(f"{query} LIMIT 1", values).fetchone()
        return row and row[0]

    def fact(self, name: str) -> Any:
        return self.value("SELECT value FROM facts WHERE name = ?", name)

    def note(self, name: str, value: float | str | None) -> None:
        self.run("REPLACE INTO facts VALUES (?, ?)", name, value)

    def records(self, where: str, *values: object) -> Iterator[Record]:
        return map(record_of, self.rows(f"{_RECORDS} WHERE {where}", *values))

    def current(self, start: int = 0, most: int = -1) -> Iterator[Record]:
        """The jobs that have a row or are owed one, in order from the position *start*."""
        where = f"state = {CURRENT} AND position >= ? ORDER BY position LIMIT ?"
        return self.records(where, start, most)

    def marked(self, schema: str) -> Iterator[Record]:
        """The records whose answers have a mark, without their scores."""
        tables = f"{schema}.answers JOIN {schema}.jobs USING (answer)"
        columns = RECORD.replace("scores.body", "NULL")
        return map(record_of, self.rows(f"SELECT {columns} FROM {tables} WHERE {IS_MARKED}"))

    def add_jobs(self, records: Iterable[tuple[Record, str | None, int]]) -> None:
        """Each comes with its own score key and its state."""
        values = (
            (*msgspec.structs.astuple(r)[:9], about(r), r.trace, 1, key, state)
            for r, key, state in records
        )
        self.run_each(f"INSERT INTO jobs VALUES ({', '.join('?' * 14)})", values)

    def add_answers(self, records: Iterable[Record]) -> None:
        values = (
            (each.number, each.uid, answer.has_ended + answer.is_whole, jsontext.encode(answer))
            for each in records
            if (answer := each.answer)
        )
        self.run_each("REPLACE INTO answers VALUES (?, coalesce(?, random()), ?, ?)", values)

    def add_scores(self, records: Iterable[Record]) -> None:
        values = ((r.number, r.score_key, jsontext.encode(r.score)) for r in records if r.score)
        self.run_each("REPLACE INTO scores VALUES (?, ?, ?)", values)

    def drop_replies(self, finished: Iterable[Record]) -> None:
        """Those of a batch, once they are in answers. A set-up that failed has left them unread."""
        used = (r.number for r in finished if r.answer and r.answer.reason != Reason.SETUP_ERROR)
        self.run_each("DELETE FROM requests WHERE answer = ?", zip(used))

    @contextlib.contextmanager
    def attached(self, uri: str) -> Iterator[None]:
        """Within the block, the tables of a `snapshot` are in the schema `other`."""
        self.run("ATTACH ? AS other", uri)
        try:
            yield
        finally:
            with contextlib.suppress(sqlite3.Error):  # an error may have left a cursor open
                self.db.execute("DETACH other")

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as exc:
            self._check()  # SQLite swallows what that raised
            where = f"{self.path} or TMPDIR"
            if exc.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), where) from exc
            raise OSError(errno.EIO, str(exc), where) from exc
        except (sqlite3.DatabaseError, msgspec.DecodeError) as exc:
            if isinstance(exc, sqlite3.ProgrammingError | sqlite3.IntegrityError):
                raise
            raise UsageError(
                f"{LEDGER} is damaged ({exc}). Restore it, or delete it: it is then made again "
                "from the rows, without any open batch."
            ) from exc


def about(job: Job | Record) -> bytes:
    return jsontext.encode((job.metadata, job.warnings, job.parents))


@contextlib.contextmanager
def snapshot(database: Path) -> Iterator[str]:
    """A URI by which to read a database with no lock and no write, whoever else has it."""
    if not any(map(os.path.exists, (f"{database}-wal", f"{database}-journal"))):
        yield f"{database.absolute().as_uri()}?immutable=1"
    else:
        with copy_of(database) as copy:
            yield copy.as_uri()


@contextlib.contextmanager
def copy_of(database: Path) -> Iterator[Path]:
    """A log's header changes when it starts over. Until then it has all that the file may lack."""

    def header() -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(f"{database}-wal", "rb") as log:
            return log.read(32)
        return None

    for _ in range(5):
        with tempfile.TemporaryDirectory(prefix="batchrun-ledger.") as folder:
            before, copy = header(), Path(folder, LEDGER).absolute()
            for suffix in ("", "-wal", "-journal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(f"{database}{suffix}", f"{copy}{suffix}")
            if header() == before:
                yield copy
                return
    raise OSError(errno.EBUSY, "It is being written faster than it can be copied", str(database))
