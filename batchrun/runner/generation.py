"""The first stage: from a job to its answer, in as many attempts as it may have."""

import time
from collections.abc import Callable

import anyio.to_thread
import msgspec

from batchrun import keys
from batchrun.core.errors import WorkerLost
from batchrun.core.job import Job
from batchrun.core.messages import Json, Recorder, Usage
from batchrun.core.result import Outcome, Reason, timestamp
from batchrun.environment.context import Answered, Engine
from batchrun.llm.job_model import JobModel
from batchrun.llm.metering import Budget
from batchrun.llm.servers import Servers
from batchrun.runner import edits
from batchrun.runner.job_files import JobFiles
from batchrun.runner.provenance import Provenance
from batchrun.settings.declarations import Settings
from batchrun.store.records import LIMIT_BEHIND, Answer, Record

_WORTH_ANOTHER = (Reason.TIMEOUT, Reason.SERVER_ERROR, Reason.INVALID_OUTPUT)
_MAX_LOST_WORKERS = 3


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    settings: Settings
    servers: Servers
    budget: Budget
    engine: Engine
    provenance: Provenance
    is_resumed: bool
    new_model: Callable[[Job, Servers, Budget, Recorder], JobModel] = JobModel

    async def generate(
        self,
        files: JobFiles,
        into: Record,
        record: Recorder,
        save: Answered,
    ) -> Outcome:
        """Set `into.answer`, also if this is cut off. *save* is awaited before a check."""
        job, earlier = files.job, into.answer
        started_at, started = timestamp(), time.monotonic()
        outcomes, has_ended, model = [Outcome()], False, None

        def take_stock() -> None:
            into.answer = answer = self._answer(job, outcomes, model, earlier, has_ended)
            answer.started_at, answer.duration_s = started_at, round(time.monotonic() - started, 4)

        async def answered(is_so: bool = True) -> None:
            nonlocal has_ended
            has_ended = is_so
            take_stock()
            await save()

        try:
            if job.problem:
                record("job", _describe(job, 0))
                outcomes[0].fail(Reason.INVALID_JOB, job.problem)
            else:
                model = self.new_model(job, self.servers, self.budget, record)
                lost = 0
                while True:
                    was_lost = not await self._attempt(files, model, record, outcomes, answered)
                    if not self._tries_again(outcomes, was_lost, lost := lost + was_lost):
                        break
                    record(
                        "retry", {"error": outcomes[-1].error, "next_attempt": len(outcomes) + 1}
                    )
                    outcomes.append(Outcome())
                    if has_ended:  # what was saved says nothing of the next attempt
                        await answered(False)
            has_ended = True
        finally:
            take_stock()
        return outcomes[-1]

    async def _attempt(
        self,
        files: JobFiles,
        model: JobModel,
        record: Recorder,
        outcomes: list[Outcome],
        answered: Answered,
    ) -> bool:
        """Returns whether its worker lived to the end."""
        job = files.job
        record("job", _describe(job, len(outcomes)))
        if (len(outcomes) > 1 or self.is_resumed) and self.may_keep_files(job):
            await anyio.to_thread.run_sync(files.folder.forget_kept, files.name)
        try:
            await self.engine(job, model, record, files, outcomes[-1], answered)
        except WorkerLost as exc:
            outcomes[-1].error = str(exc)
            return False
        return True

    def may_keep_files(self, job: Job) -> bool:
        has_artifacts = job.environment.outputs or job.environment.from_repo
        return bool(has_artifacts) or self.settings.keep_workspace != "never"

    def _tries_again(self, outcomes: list[Outcome], was_lost: bool, lost: int) -> bool:
        last = outcomes[-1]
        if not was_lost:
            return len(outcomes) - lost < self.settings.attempts and last.reason in _WORTH_ANOTHER
        if lost == _MAX_LOST_WORKERS:
            message = f"The job was cut off {lost} times. {last.error} Fix that, then --resume."
            last.fail(Reason.INTERNAL_ERROR, message)
        return lost < _MAX_LOST_WORKERS

    def _answer(
        self,
        job: Job,
        outcomes: list[Outcome],
        model: JobModel | None,
        earlier: Answer | None,
        has_ended: bool,
    ) -> Answer:
        """*earlier* is a turn that was cut off, whose cost the job still bears."""
        last = outcomes[-1]
        answer = Answer(
            has_ended=has_ended,
            output=last.output,
            data=last.data,
            steps=last.steps,
            tool_calls=last.tool_calls,
            artifacts=[path.split("/", 2)[2] for path in last.artifacts],
            warnings=list(last.warnings),
        )
        if has_ended and last.reason:
            answer.reason, answer.error = last.reason, last.error
            answer.limit = job.setting(name) if (name := LIMIT_BEHIND.get(last.reason)) else None
        if model:
            usage = model.usage
            if earlier:
                usage = Usage(earlier.input_tokens, earlier.output_tokens)
                usage.cached_tokens, usage.cost_usd = earlier.cached_tokens, earlier.cost_usd
                usage.add(model.usage)
            answer.attempts, answer.retries = len(outcomes), model.retries
            answer.input_tokens, answer.output_tokens = usage.input_tokens, usage.output_tokens
            answer.cached_tokens = usage.cached_tokens
            answer.cost_usd = None if usage.cost_usd is None else round(usage.cost_usd, 10)
            answer.address, answer.endpoint = model.address, self.provenance.endpoint_of(job)
            answer.made_with = self.provenance.of_answer(job)
        return answer


def _describe(job: Job, attempt: int) -> Json:
    fingerprint = keys.fingerprint(job.request_key, job.score_key)
    named = {"attempt": attempt, "id": job.id, "fingerprint": fingerprint}
    limits = msgspec.structs.asdict(job.limits) | {"max_tokens": job.query.max_tokens}
    return {**named, "request_key": job.request_key, **edits.describe(job), "limits": limits}
