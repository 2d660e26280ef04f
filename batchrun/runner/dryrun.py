"""What a run would do, found out without generating anything or touching the run folder."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress
from pathlib import Path

import anyio
import anyio.lowlevel
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from batchrun import keys
from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.job import Job, Rules
from batchrun.core.messages import Json
from batchrun.environment.progress import are_files_left
from batchrun.llm.batches.queue import open_batches
from batchrun.llm.batches.vendor import Batch
from batchrun.llm.trial import look_for_models
from batchrun.runner import ledgers
from batchrun.runner.earlier import Earlier, why_none_goes_on
from batchrun.runner.estimate import estimate, request_of
from batchrun.runner.invocation import Invocation
from batchrun.runner.job_files import JobFiles
from batchrun.runner.observer import Observer
from batchrun.runner.opening import claim_for, make_plan
from batchrun.runner.plan import ASKING, Plan, RunReason
from batchrun.runner.preflight import Prepared, prepare
from batchrun.runner.recheck import without_a_turn
from batchrun.runner.reuse import Reuse
from batchrun.scoring.missing import probe_for
from batchrun.store.folder import RunFolder
from batchrun.store.lookup import Action
from batchrun.store.reader import StoredRun
from batchrun.store.unfinished import JobsUnfinished, UnfinishedArea


class Forecast(msgspec.Struct, frozen=True):
    jobs: int | None
    selected: int
    to_run: Counter[RunReason]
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
    go_on: dict[str, int]  # the jobs whose turns do, with the steps that they have


async def check_jobs(invocation: Invocation) -> Forecast:
    async with prepare(invocation) as prepared:
        claim = claim_for(invocation, prepared.jobs)
        claim.check_unlocked()
        folder, earlier = claim.find()
        run = StoredRun(folder.path) if earlier else None

        def plan_on_a_copy() -> tuple[Plan, Reuse, list[str], list[Batch], dict[str, int]]:
            with ledgers.private(run, invocation.config, prepared.jobs) as ledger:
                planned = make_plan(invocation, prepared, ledger, folder, run)
                go_on = dict(_going_on(planned[0], run, prepared)) if run else {}
                return *planned, open_batches(ledger), go_on

        try:
            plan, reuse, changed, batches, go_on = await anyio.to_thread.run_sync(plan_on_a_copy)
        except OSError as exc:
            raise UsageError(f"Cannot use {exc.filename}: {exc.strerror}. Check it.") from exc
        models, cost = {}, {}
        asking = bytes(map(operator.gt, plan.having(*ASKING), plan.is_submitted))
        submitted = Counter(
            RunReason(why) for why in compress(plan.why, plan.is_submitted) if why in ASKING
        )
        jobs = plan.checked(prepared.jobs.where(asking))
        pairs = zip(plan.why, reuse.to_score, strict=True)
        scoring = bytes(why == RunReason.SCORING or is_unscored for why, is_unscored in pairs)
        answered = plan.checked(prepared.jobs.where(scoring))
        with invocation.stop.cancelling():
            models = await look_for_models(prepared.servers, invocation.observer.warn)
            working = plan.having(*ASKING, RunReason.SCORING)
            await try_environments(
                prepared.jobs.where(working), prepared, folder, invocation.observer
            )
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
            go_on=go_on | reuse.going_on,
        )


def _going_on(plan: Plan, run: StoredRun, prepared: Prepared) -> Iterator[tuple[str, int]]:
    if why_none_goes_on(plan.settings) or not any(plan.having(*ASKING)):
        return
    area, workspaces = UnfinishedArea(RunFolder(run.path)), prepared.host.workspaces
    workspaces.belong_to(run.manifest.run_id)
    for position, record, *_ in plan.checked(plan.lookup.own_pairs(plan.keeps_scores)):
        if record.answer and plan.why[position] in ASKING and plan.actions[position] >= Action.KEEP:
            it = Earlier(run, record).recording
            if it.can_go_on and are_files_left(it, JobsUnfinished(area, record.place), workspaces):
                yield plan.jobs.at(position).id, it.steps


async def show_request(job_id: str, invocation: Invocation) -> Json:
    async with prepare(invocation) as prepared:
        is_batch = invocation.config.settings.batch
        return await anyio.to_thread.run_sync(request_of, job_id, prepared, is_batch)


_MAX_PROBLEMS = 20


async def try_environments(
    jobs: Iterable[Job], prepared: Prepared, folder: RunFolder, observer: Observer
) -> None:
    """Raises UsageError with what would fail."""
    seen, warned, problems = set[str](), set[str](), dict[str, str]()
    for job in jobs:
        if not (job.rules.check or job.environment.is_built):
            continue
        await anyio.lowlevel.checkpoint()
        trial = _trial_of(job)
        parts = msgspec.to_builtins([trial.environment, trial.rules])
        if (
            not (trial.rules.check or trial.environment.is_built)
            or (key := keys.of_value(parts)) in seen
        ):
            continue
        seen.add(key)
        name = jsontext.shorten(job.id, 60)
        if job.environment.setup_command:
            observer.status(f"Setting up job {name}")
        files = JobFiles(trial, "", prepared.jobs.inputs, folder)
        outcome = await without_a_turn(prepared.engine, trial, files, lambda *_: None)
        for warning in sorted({*outcome.warnings, *outcome.check_warnings} - warned):
            warned.add(warning)
            observer.warn(f"Job {name}: {warning}")
        if outcome.error:
            problems.setdefault(outcome.error, name)
        elif outcome.check and outcome.check.note:
            lacks = f"Its check needs {', '.join(outcome.check.note.split())}"
            fix = (
                "Install that, or provide it with setup_command, --venv, or --allow-read and --env."
            )
            problems.setdefault(f"{lacks}, which the sandbox does not have. {fix}", name)
        if len(problems) == _MAX_PROBLEMS:
            break
    if problems:
        raise UsageError("\n".join(f"Job {name}: {problem}" for problem, name in problems.items()))


def _trial_of(job: Job) -> Job:
    """*job* with no turn, and with a search for its check's programs in place of that."""
    where = job.environment
    bare = replace(where, files={}, inputs=(), inputs_digest=None, outputs=())
    commands = () if job.rules.has_reward else job.rules.check
    probe = "\n".join(filter(None, map(probe_for, commands)))
    return Job(
        id=job.id,
        index=job.index,
        source_id=job.source_id,
        limits=job.limits,
        environment=replace(where, outputs=()) if where.setup_command else bare,
        rules=Rules(check=(probe,) if probe else ()),
    )
