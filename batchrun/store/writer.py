"""Writing a live run, in batches and off the event loop, so that a slow disk stalls no request.

A row reaches results.jsonl after its trace, whole or not at all. Rows are synced to disk;
traces are not, so a power cut can lose the end of one.
"""

import contextlib
import errno
import os
from array import array
from collections.abc import Callable, Iterable

import anyio
import anyio.to_thread
import msgspec

from batchrun.core import jsontext
from batchrun.core.messages import Json
from batchrun.core.result import Result, Spent, timestamp
from batchrun.core.threads import Disk
from batchrun.store.folder import ANSWERS, RESULTS, RunFolder, append, name_in, trace_path, trim
from batchrun.store.manifest import Manifest

TRACE_DELAY_S = 0.1
SYNC_INTERVAL_S = 0.5
_SPENT = ".spent"
_RESERVE = ".reserve"
_RESERVE_BYTES = 2**20


def read_spent(folder: RunFolder, manifest: Manifest | None) -> Spent:
    """What the folder has cost. A killed run's figure is not in its manifest."""
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode((folder.path / _SPENT).read_bytes(), type=Spent)
    return manifest.spent if manifest else Spent()


class RowIndex:
    """Where each job's row lies in results.jsonl."""

    def __init__(self, jobs: int) -> None:
        self.offsets = array("q", [0]) * jobs
        self.lengths = array("I", [0]) * jobs  # 0 for a job with no row
        self.end = 0

    def add(self, index: int, length: int) -> None:
        self.offsets[index], self.lengths[index] = self.end, length
        self.end += length


class RunWriter:
    def __init__(
        self,
        folder: RunFolder,
        index: RowIndex,
        spent: Spent,
        on_row: Callable[[Result], None],
    ) -> None:
        self.index = index
        self._folder = folder
        self._spent = spent
        self._on_row = on_row
        self._events: dict[str, list[bytes]] = {}
        self._rows: list[Result] = []
        self._answers: list[tuple[str, bytes]] = []
        self._has_rows = anyio.Event()
        self._written = anyio.Event()
        self._is_synced = True
        self._is_cut = False
        self._disk = Disk(threads=1)  # its own, so that busy tools cannot hold up rows
        self.error: OSError | None = None
        self._results = folder.descriptor(RESULTS, os.O_RDWR | os.O_APPEND)
        self._spent_file = folder.descriptor(_SPENT, os.O_WRONLY)
        self._saved_spent = b""
        self._save_spent()
        # Space to give back when the disk fills, so that answers in hand can still be saved.
        with contextlib.suppress(OSError), folder.create(_RESERVE) as reserve:
            disk = os.statvfs(folder.path)
            reserve.write(os.urandom(min(_RESERVE_BYTES, disk.f_bavail * disk.f_frsize // 8)))

    def record(self, name: str, kind: str, fields: Json) -> None:
        line = jsontext.encode({"kind": kind, "at": timestamp(), **fields})
        self._events.setdefault(name, []).append(line)
        if kind == "verdict":  # it may have been paid for, so it does not wait
            self._answers.append((name, b""))
            self._has_rows.set()

    def submit(self, row: Result) -> anyio.Event:
        """Queue a row. The event is set once it has been written, or has failed to be."""
        self._rows.append(row)
        self._has_rows.set()
        return self._written

    def save_answer(self, row: Result) -> None:
        """Queue a pending row that holds an answer, to stand if the run is killed."""
        self._answers.append((name_in(row.trace or ""), jsontext.encode(row) + b"\n"))
        self._has_rows.set()

    async def serve(self, on_error: Callable[[OSError], None]) -> None:
        """Write until cancelled. `flush` must follow."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._sync_often)
            due = 0.0
            while True:
                with anyio.move_on_after(TRACE_DELAY_S):
                    await self._has_rows.wait()
                # Most quick jobs end before their events are due, and cost one write.
                if is_due := anyio.current_time() >= due:
                    due = anyio.current_time() + TRACE_DELAY_S
                await self.flush(all_traces=is_due)
                if self.error:
                    on_error(self.error)

    async def flush(self, all_traces: bool = True) -> None:
        rows, self._rows = self._rows, []
        answers, self._answers = self._answers, []
        written, self._written, self._has_rows = self._written, anyio.Event(), anyio.Event()
        if all_traces:
            events, self._events = self._events, {}
        else:
            names = [name_in(row.trace) for row in rows if row.trace] + [a[0] for a in answers]
            events = {name: self._events.pop(name) for name in names if name in self._events}
        if rows or events or answers:
            waiting = b"".join(line for _, line in answers)
            for row in await self._disk.run(self._write, events, waiting, rows):
                self._on_row(row)
        written.set()

    def _write(
        self, events: dict[str, list[bytes]], answers: bytes, rows: list[Result]
    ) -> list[Result]:
        self._try(self._save_spent)  # first, so that nothing on disk is missing from it
        for name, lines in events.items():
            self._try(self._append_trace, name, lines)
        if answers:
            self._try(self._append_answers, answers)
        if not rows or self._try(self._append_rows, rows):
            return rows
        return [row for row in rows if self._try(self._append_rows, [row])]

    def _try(self, write: Callable[..., None], *arguments: object) -> bool:
        for _ in range(2):
            try:
                write(*arguments)
                return True
            except OSError as exc:
                self.error = self.error or exc
                self.release_reserve()
        return False

    def _append_trace(self, name: str, lines: list[bytes]) -> None:
        flags = os.O_RDWR | os.O_APPEND
        try:
            trace, is_new = self._folder.descriptor(trace_path(name), flags | os.O_EXCL), True
        except FileExistsError:
            trace, is_new = self._folder.descriptor(trace_path(name), flags), False
        try:
            if not is_new:
                trim(trace)
            append(trace, b"\n".join([*lines, b""]))
        finally:
            os.close(trace)

    def _append_answers(self, lines: bytes) -> None:
        answers = self._folder.descriptor(ANSWERS, os.O_WRONLY | os.O_APPEND)
        try:
            append(answers, lines)
        finally:
            os.close(answers)

    def _append_rows(self, rows: list[Result]) -> None:
        lines = [jsontext.encode(row) + b"\n" for row in rows]
        self._check_results()
        append(self._results, b"".join(lines))
        self._is_synced = False
        for row, line in zip(rows, lines, strict=True):
            self.index.add(row.index, len(line))

    def _check_results(self) -> None:
        """Notice if something else has changed results.jsonl. Rows in hand are still saved."""
        held = os.fstat(self._results)
        if not self._is_cut and held.st_size != self.index.end:
            self._is_cut, self.error = True, _meddled("cut or written to")
            trim(self._results)
        try:
            is_in_place = os.path.samestat(held, os.stat(f"{self._folder.path}/{RESULTS}"))
        except FileNotFoundError:
            is_in_place = False
        if not is_in_place:
            self.error = self.error or _meddled("replaced or deleted")

    def _save_spent(self) -> None:
        # Of fixed width and overwritten in place, so that it needs no space and is never torn.
        if (record := jsontext.encode(self._spent).ljust(80)) != self._saved_spent:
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
        os.fsync(self._results)
        os.fsync(self._spent_file)

    def release_reserve(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder.path / _RESERVE).unlink()

    def put_in_order(self, pending: Iterable[Result]) -> None:
        """Replace results.jsonl by its rows and *pending*, in input order."""
        self._check_results()
        if self._is_cut:
            return  # the index no longer holds, so the file stands as it is
        waiting = iter(pending)
        row = next(waiting, None)
        with self._folder.replacing(RESULTS) as file, open(os.dup(self._results), "rb") as old:
            for index, length in enumerate(self.index.lengths):
                if length:
                    old.seek(self.index.offsets[index])
                    if file.write(old.read(length)) < length:
                        raise _meddled("cut")
                elif row and row.index == index:
                    file.write(jsontext.encode(row) + b"\n")
                    row = next(waiting, None)
        if not self.error:
            (self._folder.path / ANSWERS).unlink(missing_ok=True)

    def close(self) -> None:
        self._disk.close()
        self._try(self._sync)
        os.close(self._results)
        os.close(self._spent_file)

    def save(self, manifest: Manifest) -> None:
        manifest.save(self._folder)
        (self._folder.path / _SPENT).unlink(missing_ok=True)


def _meddled(how: str) -> OSError:
    return OSError(errno.ESTALE, f"{RESULTS} was {how} by something else during the run")
