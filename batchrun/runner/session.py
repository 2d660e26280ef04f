"""A run from start to end: claim the folder, work through the jobs, put the rows in order."""

import contextlib
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from batchrun.core.errors import RunStopped, UsageError
from batchrun.core.job import Job
from batchrun.core.result import Result, Status, Tally, timestamp
from batchrun.core.stopping import cannot_write, interruption, is_disk_full
from batchrun.core.threads import run_abandonable
from batchrun.providers.endpoints import public_url
from batchrun.runner.invocation import Invocation
from batchrun.runner.job_runner import JobRunner, pending_error, pending_row
from batchrun.runner.preflight import Prepared, prepare
from batchrun.settings.declarations import Settings
from batchrun.store.claim import FolderClaim
from batchrun.store.folder import JOBS, TRACES
from batchrun.store.manifest import Manifest, Times, new_run_id
from batchrun.store.reader import StoredRun
from batchrun.store.resume import Plan
from batchrun.store.writer import RowIndex, RunWriter, read_spent

_PROGRESS_INTERVAL_S = 0.2


class Ending(msgspec.Struct, frozen=True):
    """How an invocation ended. The counts are of selected jobs, kept rows included."""

    path: Path
    tally: Tally
    stopped_by: RunStopped | None
    commonest_failure: tuple[Result, int] | None
    duration_s: float


async def run_jobs(invocation: Invocation) -> Ending:
    async with prepare(invocation) as prepared:
        claim = FolderClaim(invocation.source.stem, invocation.config.settings)
        try:
            session = await anyio.to_thread.run_sync(_begin, invocation, prepared, claim)
            return await session.run()
        finally:
            claim.release()


def _begin(invocation: Invocation, prepared: Prepared, claim: FolderClaim) -> "_Session":
    try:
        return _Session(invocation, prepared, claim)
    except OSError as exc:
        where = exc.filename or "the run folder"
        if is_disk_full(exc):
            raise cannot_write(exc, where) from exc
        raise UsageError(f"Cannot write to {where}: {exc.strerror}. Choose another --out.") from exc


class _Session:
    def __init__(self, invocation: Invocation, prepared: Prepared, claim: FolderClaim) -> None:
        """Make the folder ready, with the rows of an earlier run that still stand."""
        self._invocation, self._prepared, self._claim = invocation, prepared, claim
        self._settings = settings = invocation.config.settings
        self._started = time.monotonic()
        self._selected, self._all = Tally(), Tally()
        self._first_failures: dict[str | None, Result] = {}
        self._failures: Counter[str | None] = Counter()
        self._folder, earlier = claim.acquire()
        jobs, folder = prepared.jobs, self._folder
        self._plan, self._index = Plan(jobs.selected), RowIndex(jobs.count)
        if earlier:
            self._plan.compare(StoredRun(folder.path), jobs, settings.retry_failed)

        now = timestamp()
        times = Times(started_at=now)
        if earlier:
            times = msgspec.structs.replace(earlier.times, resumed_at=now, finished_at=None)
        self._manifest = Manifest(
            run_id=earlier.run_id if earlier else new_run_id(),
            source=invocation.source.stem,
            jobs=self._plan.row_count(),
            settings=_without_secrets(settings) | {"concurrency": prepared.concurrency},
            sandbox=prepared.sandbox,
            times=times,
            spent=read_spent(folder, earlier),
            warnings=prepared.warnings,
        )
        # The manifest comes first: it is what marks the folder as a run's.
        self._manifest.save(folder)
        folder.make_folder(folder.path / TRACES)
        with folder.replacing(JOBS) as copy:
            jobs.copy.seek(0)
            shutil.copyfileobj(jobs.copy, copy)
        if earlier:
            self._plan.carry_over(StoredRun(folder.path), folder, jobs, self._index, self._count)
        self._writer = RunWriter(folder, self._index, self._manifest.spent, self._count)

    async def run(self) -> Ending:
        stop, prepared = self._invocation.stop, self._prepared
        runner = JobRunner(
            settings=self._settings,
            engine=prepared.engine,
            servers=prepared.servers,
            inputs=prepared.jobs.inputs,
            folder=self._folder,
            manifest=self._manifest,
            writer=self._writer,
            stop=stop,
        )
        waiting = prepared.jobs.where(self._plan.why)
        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(self._writer.serve, self._cannot_write)
                helpers.start_soon(self._report_progress)
                with stop.cancelling():
                    async with anyio.create_task_group() as workers:
                        workers.start_soon(run_abandonable, prepared.host.workspaces.sweep)
                        for _ in range(min(prepared.concurrency, self._plan.counts().total())):
                            workers.start_soon(self._work, runner, waiting)
                helpers.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._writer.flush()
                if self._writer.error:
                    self._cannot_write(self._writer.error)
                self._tell_progress()
                ending = await anyio.to_thread.run_sync(self._finish)
        return ending

    async def _work(self, runner: JobRunner, waiting: Iterator[Job]) -> None:
        while not self._invocation.stop.cause and (job := next(waiting, None)):
            await runner.run(job, self._plan.name_of(job))

    async def _report_progress(self) -> None:
        while True:
            self._tell_progress()
            await anyio.sleep(_PROGRESS_INTERVAL_S)

    def _tell_progress(self) -> None:
        total = self._prepared.jobs.selected_count
        self._invocation.observer.progress(self._selected, total, self._manifest.spent)

    def _cannot_write(self, error: OSError) -> None:
        self._invocation.stop.request(cannot_write(error, self._folder.path))

    def _count(self, row: Result) -> None:
        self._all.add(row)
        if self._prepared.jobs.selected[row.index]:
            self._selected.add(row)
            if row.status is Status.FAILED:
                self._failures[row.reason] += 1
                self._first_failures.setdefault(row.reason, row)

    def _finish(self) -> Ending:
        jobs, manifest = self._prepared.jobs, self._manifest
        cause = self._invocation.stop.cause or interruption("the caller")
        pending = self._pending_rows(cause)
        self._writer.release_reserve()
        # If this fails, the appended file stands, and a missing row means pending.
        with contextlib.suppress(OSError):
            self._writer.put_in_order(pending)
        for _ in pending:
            pass
        is_stopped = self._selected.ok + self._selected.failed < jobs.selected_count
        duration_s = time.monotonic() - self._started
        manifest.state = "stopped" if is_stopped else "finished"
        if is_stopped:
            manifest.stop_reason, manifest.stop_message = cause.reason, str(cause)
        manifest.totals, manifest.times.finished_at = self._all, timestamp()
        manifest.times.duration_s = round(manifest.times.duration_s + duration_s, 3)
        try:
            self._writer.close(manifest)
        except OSError as exc:
            if not is_stopped:
                is_stopped, cause = True, cannot_write(exc, self._folder.path)
        try:
            self._claim.point_latest(self._folder.path)
        except OSError as exc:
            self._invocation.observer.warn(f"The `latest` link was not moved: {exc.strerror}.")
        commonest = [(self._first_failures[r], n) for r, n in self._failures.most_common(1)]
        return Ending(
            self._folder.path,
            self._selected,
            cause if is_stopped else None,
            commonest[0] if commonest else None,
            duration_s,
        )

    def _pending_rows(self, cause: RunStopped) -> Iterator[Result]:
        jobs, error = self._prepared.jobs, pending_error(cause)
        if self._selected.jobs < jobs.selected_count:
            pairs = zip(jobs.selected, self._index.lengths, strict=True)
            for job in jobs.where(
                bytes(is_selected and not length for is_selected, length in pairs)
            ):
                row = pending_row(job, self._manifest.run_id)
                row.reason, row.error = cause.reason, error
                self._count(row)
                yield row


def _without_secrets(settings: Settings) -> dict[str, object]:
    return msgspec.structs.asdict(settings) | {
        "base_url": settings.base_url and public_url(settings.base_url),
        "env": [entry.partition("=")[0] for entry in settings.env],
    }
