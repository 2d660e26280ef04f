"""The first stage: from a job to its answer, in as many attempts as it may have."""

import time
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.core.errors import CannotGoOn, WorkerLost
from batchrun.core.job import Job
from batchrun.core.messages import Json, Model, NoModel, Recorder
from batchrun.core.recording import Recording
from batchrun.core.result import Outcome, Reason, timestamp
from batchrun.core.threads import Disk
from batchrun.environment.context import Engine
from batchrun.environment.progress import Lasting, Progress, Wait
from batchrun.llm.job_model import JobModel
from batchrun.llm.metering import Budget
from batchrun.llm.servers import Servers
from batchrun.runner import edits
from batchrun.runner.earlier import Earlier
from batchrun.runner.job_files import JobFiles
from batchrun.runner.provenance import Provenance
from batchrun.settings.declarations import Settings
from batchrun.store.folder import Place
from batchrun.store.reader import StoredRun
from batchrun.store.records import LIMIT_BEHIND, Answer, Record
from batchrun.store.unfinished import JobsUnfinished, UnfinishedArea

_WORTH_ANOTHER = (Reason.TIMEOUT, Reason.SERVER_ERROR, Reason.INVALID_OUTPUT)
_MAX_LOST_WORKERS = 3


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    servers: Servers
    budget: Budget
    engine: Engine
    provenance: Provenance
    stored: StoredRun
    unfinished: UnfinishedArea
    disk: Disk
    is_resumed: bool
    killed_at: Mapping[str, float]  # of the jobs that were at work when the run was last killed
    new_model: Callable[[Job, Servers, Budget, Recorder], JobModel] = JobModel
    cannot_go_on: str | None = None  # why no turn does

    async def generate(
        self, files: JobFiles, into: Record, record: Recorder, save: Wait, traced: Wait
    ) -> Outcome:
        """Set `into.answer`, also if this is cut off.

        *save* is awaited when the answer must be safe, and *traced* when the trace must.
        """
        earlier = await self.disk.run(Earlier, self.stored, into) if into.answer else None
        if earlier:
            earlier.recording.killed_at = self.killed_at.get(files.job.id)
        attempts = _Attempts(self, files, into, record, save, traced, earlier)
        try:
            await attempts.make()
        finally:
            attempts.take_stock()
        return attempts.outcome

    def may_keep_files(self, job: Job) -> bool:
        has_artifacts = job.environment.outputs or job.environment.is_built
        return bool(has_artifacts) or self.settings.keep_workspace != "never"


class _Attempts:
    def __init__(
        self,
        run: Generation,
        files: JobFiles,
        into: Record,
        record: Recorder,
        save: Wait,
        traced: Wait,
        earlier: Earlier | None,
    ) -> None:
        self._run, self._files, self._job, self._into = run, files, files.job, into
        self._record, self._save, self._traced, self._earlier = record, save, traced, earlier
        self._started_at, self._started = timestamp(), time.monotonic()
        self.outcome, self._number, self._has_ended = Outcome(), 1, False
        self._model: JobModel | None = None
        self._afresh = earlier and earlier.afresh

    async def make(self) -> None:
        run, job = self._run, self._job
        if job.problem:
            self._record("job", _describe(job, 0))
            self.outcome.fail(Reason.INVALID_JOB, job.problem)
        else:
            if job.query.model:
                self._model = run.new_model(job, run.servers, run.budget, self._record)
            model: Model = self._model or NoModel()
            lost, recording = 0, self._recording()
            while True:
                was_lost = not await self._attempt(model, recording)
                if not self._tries_again(was_lost, lost := lost + was_lost):
                    break
                self._number, recording = self._number + 1, None
                self._record("retry", {"error": self.outcome.error, "next_attempt": self._number})
                self.outcome = Outcome()
                if self._has_ended:  # what was saved says nothing of the next attempt
                    await self._answered(False)
        self._has_ended = True

    def _recording(self) -> Recording | None:
        """The turn to go on with, if there is one."""
        earlier = self._earlier
        if not (earlier and (recording := earlier.recording).steps):
            return None
        if recording.can_go_on and not self._run.cannot_go_on:
            self._number = recording.attempt
            return recording
        why = "an outside agent cannot go on" if self._job.query.agent_command else None
        self._afresh = earlier.warning(why or self._run.cannot_go_on or "it was begun otherwise")
        return None

    async def _attempt(self, model: Model, recording: Recording | None) -> bool:
        """Returns whether its worker lived to the end."""
        run, job, name = self._run, self._job, self._files.name
        progress = Progress(self._answered)
        if not run.cannot_go_on:
            unfinished = JobsUnfinished(run.unfinished, Place(name))
            progress = Lasting(
                self._answered, self._traced, self._record, unfinished, run.disk, recording
            )
        if not recording:
            marks = {"turn": progress.turn, "afresh": self._afresh}
            self._record(
                "job", _describe(job, self._number) | {k: v for k, v in marks.items() if v}
            )
            if name in run.unfinished:
                await run.disk.run(run.unfinished.forget, name)
        if (self._number > 1 or run.is_resumed) and run.may_keep_files(job):
            await run.disk.run(self._files.folder.forget_kept, name)
        if job.query.coding_agent:
            [best, *_] = run.servers.protocols_for_agents(job.query.model)
            job = replace(job, query=replace(job.query, agent_protocol=best))
        try:
            await run.engine(job, model, self._record, self._files, self.outcome, progress)
        except WorkerLost as exc:
            self.outcome.error = str(exc)
            return False
        except CannotGoOn as exc:
            assert self._earlier
            self._afresh, self.outcome = self._earlier.warning(str(exc)), Outcome()
            return await self._attempt(model, None)
        return True

    def _tries_again(self, was_lost: bool, lost: int) -> bool:
        last = self.outcome
        if not was_lost:
            is_within = self._number - lost < self._run.settings.attempts
            return is_within and last.reason in _WORTH_ANOTHER
        if lost == _MAX_LOST_WORKERS:
            message = f"The job was cut off {lost} times. {last.error} Fix that, then --resume."
            last.fail(Reason.INTERNAL_ERROR, message)
        return lost < _MAX_LOST_WORKERS

    async def _answered(self, is_so: bool = True) -> None:
        self._has_ended = is_so
        self.take_stock()
        await self._save()

    def take_stock(self) -> None:
        job, last, model, earlier = self._job, self.outcome, self._model, self._earlier
        self._into.answer = answer = Answer(
            has_ended=self._has_ended,
            output=last.output,
            data=last.data,
            steps=last.steps,
            tool_calls=last.tool_calls,
            artifacts=[path.split("/", 2)[2] for path in last.artifacts],
            warnings=[self._afresh, *last.warnings] if self._afresh else list(last.warnings),
            started_at=self._started_at,
        )
        if commit := last.base_commit:
            answer.repo = (job.environment.from_repo or "").rpartition("@")[0] or None
            answer.base_commit = commit
        took_s = time.monotonic() - self._started
        if (
            earlier
            and not (last.steps or self._afresh)
            and self._number == earlier.recording.attempt
        ):
            answer.steps = earlier.recording.steps  # its workspace was not ready in time
        if self._has_ended and last.reason:
            answer.reason, answer.error = last.reason, last.error
            answer.limit = job.setting(name) if (name := LIMIT_BEHIND.get(last.reason)) else None
        if job.query.has_stand_in:
            answer.attempts, answer.made_with = self._number, self._run.provenance.of_answer(job)
        if model:
            usage, answer.attempts, answer.retries = model.usage, self._number, model.retries
            if earlier:  # whose cost the job still bears
                (usage := replace(earlier.usage)).add(model.usage)
            if earlier and earlier.recording.steps:
                answer.started_at = earlier.started_at
                answer.retries += earlier.answer.retries
                took_s += max(
                    earlier.answer.duration_s or 0.0,
                    earlier.recording.used_s + earlier.recording.cut_off_s,
                )
            answer.input_tokens, answer.output_tokens = usage.input_tokens, usage.output_tokens
            answer.cached_tokens = usage.cached_tokens
            answer.cache_saved_usd = usage.cache_saved_usd and round(usage.cache_saved_usd, 10)
            answer.cost_usd = None if usage.cost_usd is None else round(usage.cost_usd, 10)
            provenance = self._run.provenance
            answer.address, answer.endpoint = model.address, provenance.endpoint_of(job)
            answer.made_with = provenance.of_answer(job)
        answer.duration_s = round(took_s, 4)


def _describe(job: Job, attempt: int) -> Json:
    fingerprint = keys.fingerprint(job.request_key, job.score_key)
    named = {"attempt": attempt, "id": job.id, "fingerprint": fingerprint}
    limits = msgspec.structs.asdict(job.limits) | {"max_tokens": job.query.max_tokens}
    return {**named, "request_key": job.request_key, **edits.describe(job), "limits": limits}
