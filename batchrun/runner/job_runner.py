"""From one job to its row: the two stages, and the boundary that keeps a failure from spreading."""

import contextlib
import errno
import traceback
from collections.abc import Callable
from functools import partial
from typing import Protocol

import anyio.to_thread
import msgspec

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, shortage
from batchrun.core.job import Job
from batchrun.core.messages import Json, Recorder
from batchrun.core.result import Reason, Result, StopReason, Verdict, timestamp
from batchrun.core.stopping import Stop, cannot_write, interruption, is_disk_full
from batchrun.inputs.files import Inputs
from batchrun.runner.generation import Generation
from batchrun.runner.job_files import JobFiles
from batchrun.runner.recheck import PreviousAttempt
from batchrun.runner.scoring import Scoring, needs_trace
from batchrun.store.folder import Place, RunFolder
from batchrun.store.records import Answer, Record, Score


class Writer(Protocol):
    def add_event(self, name: str, kind: str, fields: Json) -> None: ...

    def add_answer(self, record: Record) -> None: ...

    def add_score(self, record: Record) -> None: ...

    def add_row(self, record: Record) -> None: ...

    async def written(self) -> None: ...

    async def traced(self, name: str) -> None: ...


class JobRunner(msgspec.Struct, frozen=True, kw_only=True):
    generation: Generation
    scoring: Scoring
    inputs: Inputs
    folder: RunFolder
    writer: Writer
    stop: Stop
    put_mark_on: Callable[[Record], None]

    async def run(self, job: Job, record: Record) -> None:
        """Complete the job's *record*. What it has come to is saved, also if this is cancelled."""
        files = JobFiles(job, record.place.name, self.inputs, self.folder)
        trace = partial(self.writer.add_event, files.name)
        try:
            if job.keeps and not record.answer:
                record.answer = await self.generation.disk.run(self._kept, job.keeps, record)
            if not (record.answer and record.answer.has_ended):
                await self._answer_and_score(files, record, trace)
            elif job.score_key:
                previous = (
                    await anyio.to_thread.run_sync(PreviousAttempt, self.generation.stored, record)
                    if needs_trace(job)
                    else None
                )
                record.score = await self.scoring.score_again(
                    job, record.answer, previous, files, trace
                )
        except RunStopped as exc:
            self.stop.request(exc)
        except Exception as exc:  # noqa: BLE001
            if isinstance(exc, OSError) and is_disk_full(exc):
                self.stop.request(cannot_write(exc, "the run folder or TMPDIR"))
            elif message := shortage(exc):
                self.stop.request(RunStopped(StopReason.INTERRUPTED, message))
            else:
                trace("error", {"traceback": jsontext.repair_text(traceback.format_exc())})
                _fail(job, record, _explain(exc))
        finally:
            self._save(record, trace)
        # A worker holds one unsaved row at most, which bounds what a kill can lose.
        await self.writer.written()
        if files.name in (unfinished := self.generation.unfinished):
            await self.generation.disk.run(unfinished.settle, record)

    def _kept(self, row: Result, record: Record) -> Answer:
        """With its trace, in which this job's rules find the verdicts that were paid for."""
        run, there, artifacts = self.inputs.earlier.get(""), Place.of(row.trace or ""), []
        self.folder.clear(record.place)
        with contextlib.suppress(FileNotFoundError):
            if run and row.trace:
                self.folder.bring(run, there, record.place)
                artifacts = [path.removeprefix(there.artifact("")) for path in row.artifacts]
        return Answer(
            output=row.output,
            data=row.review.data if row.review else row.data,
            mark=row.review.mark if row.review else None,
            steps=row.steps,
            tool_calls=row.tool_calls,
            input_tokens=row.saved_input_tokens or row.input_tokens,
            output_tokens=row.saved_output_tokens or row.output_tokens,
            cost_usd=row.saved_usd or row.cost_usd,
            started_at=timestamp(),
            artifacts=artifacts,
            repo=row.repo,
            base_commit=row.base_commit,
            warnings=row.warnings,
            reused_from=row.run_id,
        )

    async def _answer_and_score(self, files: JobFiles, record: Record, trace: Recorder) -> None:
        async def save_answer() -> None:
            self.writer.add_answer(record)
            await self.writer.written()

        job, traced = files.job, partial(self.writer.traced, files.name)
        turn = await self.generation.generate(files, record, trace, save_answer, traced)
        if not (job.score_key and record.answer):
            return
        self.scoring.save_check(job, turn, trace)
        if record.answer.is_whole and (job.rules.judge_model or job.rules.scorers):
            trace("scoring", {})
            await save_answer()
        record.score = await self.scoring.score(job, record.answer, turn, trace)
        has_passed = record.answer.is_whole and record.score.passed
        if has_passed and self.generation.settings.keep_workspace == "failed":
            await anyio.to_thread.run_sync(self.folder.forget_kept, files.name, ["workspaces"])

    def _save(self, record: Record, trace: Recorder) -> None:
        self.put_mark_on(record)
        cause = None if record.is_finished else self.stop.cause or interruption("the caller")
        row = record.row("", *(pending_because(cause) if cause else ()))
        if not row.reused_from:  # whose trace has ended, and is shared with another run
            ending = {"status": row.status, "reason": row.reason, "error": row.error}
            trace("end", ending | {"passed": row.passed})
        self.writer.add_answer(record)
        self.writer.add_score(record)
        if not cause:
            self.writer.add_row(record)


def pending_because(cause: RunStopped) -> tuple[str, str]:
    """The reason and error of a pending row."""
    return cause.reason, jsontext.repair_text(f"{cause} Continue with --resume.")


def _fail(job: Job, record: Record, error: str) -> None:
    """A whole answer is kept, so that only its scoring is repeated."""
    answer = record.answer = record.answer or Answer(has_ended=False)
    if answer.is_whole and job.score_key:
        record.score = Score([Verdict(name, note=error) for name in job.rules.names], [], True)
    else:
        answer.has_ended, answer.reason, answer.error = True, Reason.INTERNAL_ERROR, error


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return "This machine ran out of file descriptors. Lower --concurrency, then --resume."
    said = jsontext.shorten(jsontext.repair_text(f"{type(error).__name__}: {error}"))
    if isinstance(error, OSError):
        return f"This machine failed the job ({said}). Fix that, then --resume."
    return f"A bug in batchrun: {said}. Please report it, with the traceback in the trace."
