"""Writing a live run, in batches and off the event loop, so that a slow disk stalls no request.

A job's trace is written first, then its answer and score in the ledger, and last its row. The
ledger and the rows are synced to disk; traces are not, so a power cut can lose the end of one.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread
import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import Result, Spent, timestamp
from batchrun.core.stopping import cannot_write
from batchrun.core.threads import Disk
from batchrun.store.folder import MANIFEST, RESULTS, RunFolder, append, trace_path, trim
from batchrun.store.ledger import Ledger
from batchrun.store.manifest import Manifest
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record

T = TypeVar("T")

TRACE_DELAY_S = 0.1
SYNC_INTERVAL_S = 0.5
_SPENT = ".spent"
_RUNNING = ".running"
_RESERVE = ".reserve"
_RESERVE_BYTES = 2**20


def read_spent(folder: RunFolder, manifest: Manifest | None) -> Spent:
    """What the folder has cost. A killed run's figure is not in its manifest."""
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((folder.path / _SPENT).read_bytes(), type=Spent)
    return manifest.spent if manifest else Spent()


def spent_by(run: StoredRun) -> Spent:
    """A pipeline's is that of its stages, also of those that are no longer in its file."""
    if not run.manifest.stages:
        return read_spent(RunFolder(run.path), run.manifest)
    parts = [spent_by(StoredRun(each)) for each in run.path.glob(f"*/{MANIFEST}")]
    return Spent(sum(part.tokens for part in parts), sum(part.usd for part in parts))


def read_running(run: Path) -> dict[str, float]:
    """The ids of a live run's jobs that are at work, and since when."""
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((run / _RUNNING).read_bytes(), type=dict[str, float])
    return {}


def last_signs_of_life(run: Path) -> dict[str, float]:
    """For each job that a killed run had at work."""
    with contextlib.suppress(OSError):
        return dict.fromkeys(read_running(run), (run / _RUNNING).stat().st_mtime)
    return {}


class RunWriter:
    """What is added is queued. It is written by the time that `written` returns."""

    def __init__(
        self,
        folder: RunFolder,
        ledger: Ledger,
        manifest: Manifest,
        on_row: Callable[[Result], None] = lambda row: None,
    ) -> None:
        self.error: OSError | None = None
        self._folder, self._ledger, self._manifest, self._on_row = folder, ledger, manifest, on_row
        self._events: dict[str, list[bytes]] = {}
        self._due: set[str] = set()  # the traces that do not wait for their time
        self._torn: set[str] = set()  # those that a write has failed on, and that end there
        self._answers: list[Record] = []
        self._scores: list[Record] = []
        self._rows: list[Record] = []
        self._has_work, self._written = anyio.Event(), anyio.Event()
        self._is_synced = True
        self._running: Mapping[str, float] = {}
        self._disk = Disk(threads=1)  # its own, so that busy tools cannot hold up rows
        self._results = folder.descriptor(RESULTS, os.O_WRONLY | os.O_APPEND)
        self._spent_file = folder.descriptor(_SPENT, os.O_WRONLY)
        self._saved_spent = b""
        self._save_spent()
        # Space to give back when the disk fills, so that answers in hand can still be saved.
        with contextlib.suppress(OSError), folder.create(_RESERVE) as reserve:
            disk = os.statvfs(folder.path)
            reserve.write(os.urandom(min(_RESERVE_BYTES, disk.f_bavail * disk.f_frsize // 8)))

    def add_event(self, name: str, kind: str, fields: Json) -> None:
        line = jsontext.encode({"kind": kind, "at": timestamp(), **fields})
        self._events.setdefault(name, []).append(line)
        if kind == "verdict":  # it may have been paid for
            self._hurry(name)

    def add_answer(self, record: Record) -> None:
        self._answers.append(record)
        self._hurry(record.place.name)

    def add_score(self, record: Record) -> None:
        self._scores.append(record)
        self._has_work.set()

    def add_row(self, record: Record) -> None:
        self._rows.append(record)
        self._hurry(record.place.name)

    async def written(self) -> None:
        """Wait until all that is queued has been written, or has failed to be."""
        self._has_work.set()
        await self._written.wait()

    async def traced(self, name: str) -> None:
        """Wait until the trace has all its events. Raises RunStopped if it cannot."""
        self._due.add(name)
        await self.written()
        if self.error and name in self._torn:
            raise cannot_write(self.error, self._folder.path)

    async def between_writes(self, function: Callable[..., T], *arguments: object) -> T:
        """Make a call that uses the ledger."""
        return await self._disk.run(function, *arguments)

    def _hurry(self, name: str) -> None:
        self._due.add(name)
        self._has_work.set()

    async def serve(self, on_error: Callable[[OSError], None]) -> None:
        """Write until cancelled. `flush` must follow."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._sync_often)
            due = 0.0
            while True:
                with anyio.move_on_after(TRACE_DELAY_S):
                    await self._has_work.wait()
                # Most quick jobs end before their events are due, and cost one write.
                if is_due := anyio.current_time() >= due:
                    due = anyio.current_time() + TRACE_DELAY_S
                await self.flush(all_traces=is_due)
                if self.error:
                    on_error(self.error)

    async def flush(self, all_traces: bool = True) -> None:
        records = self._answers, self._scores, self._rows
        self._answers, self._scores, self._rows = [], [], []
        written, self._written, self._has_work = self._written, anyio.Event(), anyio.Event()
        names, self._due = list(self._events if all_traces else self._due), set()
        events = {name: self._events.pop(name) for name in names if name in self._events}
        if events or any(records):
            for row in await self._disk.run(self._write, events, *records):
                self._on_row(row)
        written.set()

    def _write(
        self,
        events: dict[str, list[bytes]],
        answers: Sequence[Record],
        scores: Sequence[Record],
        finished: Sequence[Record],
    ) -> list[Result]:
        self._try(self._save_spent)  # first, so that nothing on disk is missing from it
        for name, lines in events.items():
            if name not in self._torn and not self._try(self._append_trace, name, lines):
                self._torn.add(name)
        if not (answers or scores or finished):
            return []
        self._is_synced = False
        if not self._try(self._enter, answers, scores, finished):
            return []
        rows = [record.row(self._manifest.run_id) for record in finished]
        for row in () if self.error else rows:  # the ledger needs the space more
            self._try(append, self._results, jsontext.encode(row) + b"\n")
        return rows

    def _try(self, write: Callable[..., None], *arguments: object) -> bool:
        for _ in range(2):
            try:
                write(*arguments)
                return True
            except (OSError, UsageError) as exc:
                self.error = self.error or (exc if isinstance(exc, OSError) else OSError(0, exc))
                self.release_reserve()
        return False

    def _enter(
        self, answers: Sequence[Record], scores: Sequence[Record], finished: Sequence[Record]
    ) -> None:
        with self._ledger.change():
            self._ledger.add_answers(answers)
            self._ledger.add_scores(scores)
            self._ledger.drop_replies(finished)

    def _append_trace(self, name: str, lines: list[bytes]) -> None:
        path, flags = trace_path(name), os.O_RDWR | os.O_APPEND
        try:
            trace, is_new = self._folder.descriptor(path, flags | os.O_EXCL), True
        except FileExistsError:
            self._unshare(path)
            trace, is_new = self._folder.descriptor(path, flags), False
        try:
            if not is_new:
                trim(trace)
            append(trace, b"\n".join([*lines, b""]))
        finally:
            os.close(trace)

    def _unshare(self, trace: str) -> None:
        """Another run may have a hard link to it."""
        if os.stat(path := f"{self._folder.path}/{trace}").st_nlink > 1:
            with open(path, "rb") as shared, self._folder.create(".trace.new") as copy:
                shutil.copyfileobj(shared, copy)
            os.rename(self._folder.path / ".trace.new", path)

    def _save_spent(self) -> None:
        # Of fixed width and overwritten in place, so that it needs no space and is never torn.
        if (record := jsontext.encode(self._manifest.spent).ljust(80)) != self._saved_spent:
            os.pwrite(self._spent_file, record, 0)
            self._saved_spent = record

    async def _sync_often(self) -> None:
        own_thread = anyio.CapacityLimiter(1)  # the shared ones may all be copying inputs
        while True:
            await anyio.sleep(SYNC_INTERVAL_S)
            if not self._is_synced:
                self._is_synced = True
                await anyio.to_thread.run_sync(self._try, self._sync, limiter=own_thread)

    def _sync(self) -> None:
        self._ledger.sync()
        os.fsync(self._results)
        os.fsync(self._spent_file)

    def note_running(self, since: Mapping[str, float]) -> None:
        with contextlib.suppress(OSError):
            if since == self._running:
                return os.utime(self._folder.path / _RUNNING)
            self._running = since
            with self._folder.create(draft := f"{_RUNNING}.new") as file:
                file.write(jsontext.encode(since))
            os.rename(self._folder.path / draft, self._folder.path / _RUNNING)
        return None

    def release_reserve(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder.path / _RESERVE).unlink()

    def close(self) -> None:
        self._disk.close()
        self.release_reserve()
        for name in (_RUNNING, f"{_RUNNING}.new"):
            with contextlib.suppress(OSError):
                (self._folder.path / name).unlink()
        self._try(self._sync)
        os.close(self._results)
        os.close(self._spent_file)

    def forget_spent(self) -> None:
        """Once the manifest has it."""
        (self._folder.path / _SPENT).unlink(missing_ok=True)
