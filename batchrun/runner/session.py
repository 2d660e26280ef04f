"""A run from start to end: claim the folder, work through the jobs, put the rows in order."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

import anyio
import anyio.to_thread

from batchrun.core.errors import RunStopped, UsageError
from batchrun.core.job import Job
from batchrun.core.result import Reason, Result, Status, StopReason, Tally
from batchrun.core.stopping import cannot_write, interruption
from batchrun.core.threads import run_abandonable
from batchrun.llm.metering import Budget
from batchrun.runner import ledgers
from batchrun.runner.configuring import can_score_as_before
from batchrun.runner.earlier import why_none_goes_on
from batchrun.runner.generation import Generation
from batchrun.runner.invocation import Counts, Ending, Invocation
from batchrun.runner.job_runner import JobRunner, pending_because
from batchrun.runner.opening import claim_for, make_plan, open_folder, writing_the_folder
from batchrun.runner.plan import ASKING, RunReason
from batchrun.runner.preflight import Prepared, prepare
from batchrun.runner.scoring import Scoring
from batchrun.runner.workers import Workers, describe_jobs
from batchrun.store import publish
from batchrun.store.claim import FolderClaim
from batchrun.store.folder import RESULTS
from batchrun.store.lookup import Action
from batchrun.store.reader import StoredRun
from batchrun.store.records import Record
from batchrun.store.unfinished import UnfinishedArea
from batchrun.store.writer import RunWriter, last_signs_of_life

_PROGRESS_INTERVAL_S = 0.2
_SLOW_TO_CLOSE = 200_000  # jobs


async def run_jobs(invocation: Invocation) -> Ending:
    if invocation.config.stages:
        from batchrun.runner.pipeline import run_pipeline

        return await run_pipeline(invocation, run_jobs)
    async with prepare(invocation) as prepared:
        with contextlib.ExitStack() as stack:
            claim = stack.enter_context(contextlib.closing(claim_for(invocation, prepared.jobs)))
            with writing_the_folder():
                session = await anyio.to_thread.run_sync(
                    _Session, invocation, prepared, claim, stack
                )
            ending = await session.run()
            if session.plan.keeps_scores and not ending.stopped_by:
                from batchrun.runner.rescoring import score_as_before

                return await score_as_before(invocation, ending, prepared.jobs.selected)
            return ending


class _Session:
    def __init__(
        self,
        invocation: Invocation,
        prepared: Prepared,
        claim: FolderClaim,
        stack: contextlib.ExitStack,
    ) -> None:
        self._invocation, self._prepared, self._claim = invocation, prepared, claim
        self._settings = invocation.config.settings
        self._started = time.monotonic()
        self._counts, self._all = Counts(), Tally()
        if self._settings.cancel and claim.find()[1] is None:
            raise UsageError("--cancel finds no unfinished run. Check the folder that --out names.")
        folder, found = claim.acquire()
        self._folder = folder
        earlier = StoredRun(folder.path) if found else None
        self._earlier_stop = found and found.stop_reason
        self._ledger = ledger = ledgers.open_own(folder, earlier, invocation.config, prepared.jobs)
        stack.callback(ledger.close)
        self.plan, self._reuse, _ = make_plan(invocation, prepared, ledger, folder, earlier)
        self._rounds = None
        if self._settings.batch or ledger.value(
            "SELECT 1 FROM requests UNION ALL SELECT 1 FROM batches"
        ):
            from batchrun.runner.rounds import Rounds

            self._rounds = Rounds(invocation, prepared, folder, self.plan)
            stack.callback(self._rounds.queue.close)
        self._manifest = open_folder(invocation, prepared, folder, earlier, self.plan, self._count)
        if self._rounds:
            self._rounds.queue.catch_up(self._manifest.spent)
        self._writer = RunWriter(folder, ledger, self._manifest, self._count)
        self._unfinished, self._running = UnfinishedArea(folder), dict[str, float]()
        prepared.host.workspaces.belong_to(self._manifest.run_id)
        self._runner = self._make_runner()

    def _make_runner(self) -> JobRunner:
        prepared, settings, stop = self._prepared, self._settings, self._invocation.stop
        budget = Budget(self._manifest.spent, settings.budget_tokens, settings.budget_usd, stop)
        return JobRunner(
            generation=Generation(
                settings=settings,
                servers=prepared.servers,
                budget=budget,
                engine=prepared.engine,
                provenance=prepared.provenance,
                stored=StoredRun(self._folder.path),
                unfinished=self._unfinished,
                disk=prepared.host.disk,
                cannot_go_on=why_none_goes_on(settings),
                killed_at=last_signs_of_life(self._folder.path),
                is_resumed=self._manifest.times.resumed_at is not None,
            ),
            scoring=Scoring(
                settings=settings,
                servers=prepared.servers,
                budget=budget,
                engine=prepared.engine,
                matcher=prepared.host.matcher,
                scorers=prepared.scorers,
                leaves_judging=can_score_as_before(self._manifest),
                provenance=prepared.provenance,
            ),
            inputs=prepared.jobs.inputs,
            folder=self._folder,
            writer=self._writer,
            stop=stop,
            put_mark_on=self._reuse.marks.put_on,
        )

    async def run(self) -> Ending:
        stop, prepared = self._invocation.stop, self._prepared
        describe_jobs(prepared.jobs, prepared.servers, has_worked=self._all.ok > 0)
        try:
            async with anyio.create_task_group() as helpers:
                helpers.start_soon(self._writer.serve, self._cannot_write)
                helpers.start_soon(self._report_progress)
                with stop.cancelling():
                    async with anyio.create_task_group() as work:
                        work.start_soon(run_abandonable, prepared.host.workspaces.sweep)
                        work.start_soon(self._work_through)
                helpers.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._writer.flush()
                if self._writer.error:
                    self._cannot_write(self._writer.error)
                self._tell_progress()
                if stop.cause and prepared.jobs.count >= _SLOW_TO_CLOSE:
                    self._invocation.observer.status("Stopped. Writing the pending jobs' rows.")
                ending = await anyio.to_thread.run_sync(self._finish)
        return ending

    async def _work_through(self) -> None:
        prepared, runner = self._prepared, self._runner

        async def once(wanted: bytearray) -> None:
            workers = Workers(prepared.jobs, prepared.concurrency, runner.stop, self._work)
            await workers.work_through(wanted, prepared.servers)

        try:
            await self._reuse.bring(self._folder, self._writer)
        except OSError as exc:
            return self._cannot_write(exc)
        if self._reuse.going_on:
            await prepared.host.disk.run(self._unfinished.survey)
        wanted = self.plan.having(*ASKING, RunReason.SCORING, RunReason.KEPT)
        if self._rounds:
            return await self._rounds.work_through(once, wanted, runner.scoring.budget)
        return await once(wanted)

    async def _work(self, job: Job) -> None:
        plan = self.plan
        if plan.actions[job.index] < Action.KEEP:
            record = Record.of(job, plan.lookup.first + job.index)
        else:
            [record] = await self._writer.between_writes(list, self._ledger.current(job.index, 1))
        run = (
            partial(self._rounds.run, self._runner, self._writer)
            if self._rounds
            else self._runner.run
        )
        self._running[job.id] = time.time()
        try:
            await run(job, record)
        finally:
            del self._running[job.id]

    async def _report_progress(self) -> None:
        while True:
            self._tell_progress()
            await anyio.sleep(_PROGRESS_INTERVAL_S)
            await self._writer.between_writes(self._writer.note_running, self._running.copy())

    def _tell_progress(self) -> None:
        total = self._prepared.jobs.selected_count
        self._invocation.observer.progress(self._counts.tally, total, self._manifest.spent)

    def _cannot_write(self, error: OSError) -> None:
        self._invocation.stop.request(cannot_write(error, self._folder.path))

    def _count(self, row: Result) -> None:
        self._all.add(row)
        if self._prepared.jobs.selected[row.index]:
            self._counts.add(row)

    def _finish(self) -> Ending:
        cause = self._close()
        try:
            self._claim.point_latest(self._folder.path)
        except OSError as exc:
            self._invocation.observer.warn(f"The `latest` link was not moved: {exc.strerror}.")
        return Ending(
            self._folder.path,
            self._counts.tally,
            cause,
            self._counts.commonest_failure,
            time.monotonic() - self._started,
            self._runner.scoring.judged,
            is_idle=not any(self.plan.why),
        )

    def _close(self) -> RunStopped | None:
        """Write the last of the folder. Returns what, if anything, stopped this invocation."""
        manifest, writer, warn = self._manifest, self._writer, self._invocation.observer.warn
        cause = None
        if self._counts.tally.jobs < self._prepared.jobs.selected_count:
            cause = self._invocation.stop.cause or self._why_waiting() or interruption("the caller")
        if self._rounds:
            cause = self._rounds.with_what_is_open(cause)
        left = manifest.jobs - self._all.jobs
        if self._earlier_stop == StopReason.BATCH_OPEN and not (
            self._rounds and self._rounds.queue.batches
        ):
            self._earlier_stop = None
        unselected = RunStopped(
            StopReason(self._earlier_stop or StopReason.INTERRUPTED),
            f"{left:,} job(s) that were not selected are still pending.",
        )
        writer.close()
        if left or any(self.plan.why):
            self._put_in_order(cause or unselected)
        if writer.error:
            cause = self._first_of(cause, writer.error)
        else:
            is_any_set_aside = self._unfinished.sweep(self._ledger)
            if not (left or is_any_set_aside or Reason.SETUP_ERROR in self._all.reasons):
                self._prepared.host.workspaces.forget_lasting()
        if cause:
            manifest.end(cause.reason, str(cause))
        elif left:
            manifest.end(unselected.reason, str(unselected))
            warn(f"{unselected} Finish them with --resume.")
        else:
            manifest.end()
        manifest.totals = self._all
        duration_s = manifest.times.duration_s + time.monotonic() - self._started
        manifest.times.duration_s = round(duration_s, 3)
        try:
            manifest.save(self._folder)
            writer.forget_spent()
        except OSError as exc:
            cause = self._first_of(cause, exc)
        self._ledger.close()  # last, since it may take what is left of the disk
        return cause

    def _why_waiting(self) -> RunStopped | None:
        jobs = self._prepared.jobs
        if self._counts.tally.jobs + len(jobs.waiting) < jobs.selected_count:
            return None
        return RunStopped(
            StopReason.INCOMPLETE_GROUP,
            f"{len(jobs.waiting):,} group(s) may lack rows that failed or are pending at an "
            "earlier step, or are in another shard. Finish those, or do without failed ones by "
            "a --max-failed that is at least their share of that step.",
        )

    def _put_in_order(self, cause: RunStopped) -> None:
        """Replace results.jsonl by a row for each job, in the order of the input."""

        def all_rows() -> Iterator[Result]:
            run_id, why = self._manifest.run_id, pending_because(cause)
            for record in self._ledger.current():
                if (row := record.row(run_id, *why)).status is Status.PENDING:
                    self._count(row)
                yield row

        rows = all_rows()
        try:
            publish.write_rows(self._folder, RESULTS, rows)
        except OSError as exc:  # the appended file stands, and a missing row means pending
            self._writer.error = self._writer.error or exc
            for _ in rows:
                pass

    def _first_of(self, cause: RunStopped | None, error: OSError) -> RunStopped:
        """The first cause stands, but a failed write is never passed over in silence."""
        failure = cannot_write(error, self._folder.path)
        if cause and str(cause) != str(failure):
            self._invocation.observer.warn(str(failure))
        return cause or failure
