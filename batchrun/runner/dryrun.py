"""What a run would do, found out without generating anything or touching the run folder."""

import operator
from collections import Counter
from itertools import compress
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.llm.batches.queue import open_batches
from batchrun.llm.batches.vendor import Batch
from batchrun.llm.trial import look_for_models
from batchrun.runner import ledgers
from batchrun.runner.estimate import estimate, request_of
from batchrun.runner.invocation import Invocation
from batchrun.runner.opening import claim_for, make_plan
from batchrun.runner.plan import ASKING, Plan, Why
from batchrun.runner.preflight import prepare
from batchrun.runner.rehearsal import rehearse
from batchrun.runner.reuse import Reuse
from batchrun.store.reader import StoredRun


class Forecast(msgspec.Struct, frozen=True):
    jobs: int
    selected: int
    to_run: Counter[Why]
    path: Path
    resumes: bool
    models: dict[str, str]
    sandbox: Json | None
    again: int  # finished jobs that would run again
    changed: list[str]
    restored: int
    reused_to_score: int
    estimate: Json
    submitted: int  # jobs that are not in `to_run`, since a batch has or had them
    batches: list[Batch]


async def check_jobs(invocation: Invocation) -> Forecast:
    async with prepare(invocation) as prepared:
        claim = claim_for(invocation, prepared.jobs)
        claim.check_unlocked()
        folder, earlier = claim.find()
        run = StoredRun(folder.path) if earlier else None

        def plan_on_a_copy() -> tuple[Plan, Reuse, list[str], list[Batch]]:
            with ledgers.private(run, invocation.config, prepared.jobs) as ledger:
                planned = make_plan(invocation, prepared, ledger, folder, run)
                return *planned, open_batches(ledger)

        try:
            plan, reuse, changed, batches = await anyio.to_thread.run_sync(plan_on_a_copy)
        except OSError as exc:
            raise UsageError(f"Cannot use {exc.filename}: {exc.strerror}. Check it.") from exc
        models, cost = {}, {}
        asking = bytes(map(operator.gt, plan.having(*ASKING), plan.is_submitted))
        submitted = Counter(
            Why(why) for why in compress(plan.why, plan.is_submitted) if why in ASKING
        )
        jobs = plan.checked(prepared.jobs.where(asking))
        pairs = zip(plan.why, reuse.to_score, strict=True)
        scoring = bytes(why == Why.SCORING or is_unscored for why, is_unscored in pairs)
        answered = plan.checked(prepared.jobs.where(scoring))
        with invocation.stop.cancelling():
            models = await look_for_models(prepared.servers, invocation.observer.warn)
            working = plan.having(*ASKING, Why.SCORING)
            await rehearse(prepared.jobs.where(working), prepared, folder, invocation.observer)
            cost = await anyio.to_thread.run_sync(
                estimate, jobs, answered, prepared, invocation.config.settings
            )
        invocation.stop.check()
        return Forecast(
            jobs=prepared.jobs.count,
            selected=prepared.jobs.selected_count,
            to_run=plan.counts() - submitted,
            path=folder.path,
            resumes=earlier is not None,
            models=models,
            sandbox=prepared.sandbox,
            again=plan.again.total(),
            changed=changed,
            restored=plan.restored,
            reused_to_score=reuse.to_score.count(True),
            estimate=cost,
            submitted=submitted.total(),
            batches=batches,
        )


async def show_request(job_id: str, invocation: Invocation) -> Json:
    async with prepare(invocation) as prepared:
        is_batch = invocation.config.settings.batch
        return await anyio.to_thread.run_sync(request_of, job_id, prepared, is_batch)
