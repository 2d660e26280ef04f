"""One try at a job: lay out a workspace, take the turn, keep what it made, check, clean up."""

import contextlib
from collections.abc import AsyncIterator, Iterator

import anyio

from batchrun.agent.stand_ins import stand_in
from batchrun.agent.turn import run_turn
from batchrun.core.clock import Clock
from batchrun.core.errors import CheckCutOff, JobFailed
from batchrun.core.job import Job
from batchrun.core.messages import Model, Recorder
from batchrun.core.result import LIMITS, MAY_GO_ON, Outcome, Reason, Verdict
from batchrun.environment.allocator import DiskFull
from batchrun.environment.artifacts import ArtifactCollector
from batchrun.environment.changes import Baseline
from batchrun.environment.context import AttemptContext
from batchrun.environment.progress import Progress
from batchrun.environment.staging import Transfer
from batchrun.environment.starting.start import Start
from batchrun.environment.starting.states import States
from batchrun.scoring.answer import Submission
from batchrun.scoring.isolation import check_the_work, is_isolated
from batchrun.scoring.stage import decide
from batchrun_sandbox.workspace import NO_ROOM


async def run_attempt(
    states: States,
    job: Job,
    model: Model,
    record: Recorder,
    transfer: Transfer,
    outcome: Outcome,
    progress: Progress,
) -> None:
    """Fill in *outcome*. However this ends, artifacts are kept and the workspace is removed.

    If *outcome* already has an answer, no turn is taken, and only the check runs.
    """
    is_answered = outcome.output is not None
    is_plain = not (job.needs_folder or job.environment.outputs or job.query.has_stand_in)
    if is_plain and not is_answered:  # most jobs of a large run
        host, clock = states.host, Clock(job.limits.timeout)
        context = AttemptContext(job, host, host.workspaces.new(), clock, progress)
        with _failing(outcome):
            await run_turn(context, model, record, outcome)
        return
    async with _allocated(states, job, transfer, record, outcome, progress) as (context, start):
        collector = ArtifactCollector(start, context.workspace, outcome)
        baseline, outputs, has_ended = None, job.environment.outputs, False
        try:
            with _failing(outcome):
                baseline = await progress.lay_out(start, context.workspace)
                await start.fit_policy(context.workspace)
                for warning in start.warnings:
                    outcome.warn(warning)
                if is_answered:
                    await start.restore(context.workspace)
                elif job.query.has_stand_in:
                    await stand_in(context, start, record, outcome)
                elif job.query.agent_command:
                    from batchrun.agent.outside.turn import OutsideTurn

                    await OutsideTurn(context, model, record, outcome).run()
                else:
                    await run_turn(context, model, record, outcome)
            has_ended = True
        except DiskFull:
            outputs = ()  # they may be cut short
            raise
        finally:
            had_processes = context.workspace.has_processes
            if not (has_ended and job.checks_live and _is_checked(job, outcome)):
                await _end_processes(context)
            if _needs_checkpoint(job, outcome, has_ended) and not await progress.save_files():
                context.workspace.is_left = not has_ended and context.host.allocator.has_enough()
            # Before the check, whose hidden files are not the job's.
            if not is_answered and (outputs or job.environment.from_repo or start.checkout):
                event = await states.host.disk.run(collector.keep_artifacts, outputs, baseline)
                if event:
                    record("patch", event)
        when = "never" if is_answered else states.host.settings.keep_workspace
        if when != "never" and baseline:
            await states.host.disk.run(collector.note_turns_end, baseline)
        is_cut_off = True  # then the files let a resume repeat the check, and not the turn
        try:
            if baseline and _is_checked(job, outcome):
                record("scoring", {"services": True} if context.workspace.has_processes else {})
                await progress.answered()
                progress.disown()
                await _check(context, start, baseline, record, outcome)
                has_missed = outcome.check and outcome.check.passed is False
                if has_missed and had_processes and not job.checks_live:
                    outcome.warn_of_check(
                        "The check ran after the job's processes were ended. "
                        "With check_live, its services stay up."
                    )
            is_cut_off = False
        except DiskFull:
            when = "never"
            raise
        finally:
            await _end_processes(context)
            is_wanted = when == "always" or is_cut_off or _may_not_pass(job, outcome)
            is_kept = when != "never" and is_wanted
            if is_kept and (event := await states.host.disk.run(collector.keep_workspace)):
                record("workspace", event)
        if progress.has_changes and not (outcome.reason or job.rules.check):
            await progress.answered()  # until then, a resume needs the files


async def run_shell(states: States, job: Job, transfer: Transfer, term: str) -> int:
    """A shell on the terminal, in the workspace that *job* restores. Raises JobFailed."""
    allocated = _allocated(states, job, transfer, lambda *_: None, Outcome(), Progress())
    async with allocated as (context, start):
        await start.lay_out(context.workspace)
        await start.restore(context.workspace)
        return await states.host.commands.interact(context.workspace, term)
    raise JobFailed(Reason.DISK_LIMIT, "TMPDIR is full. Set it to a larger disk.")


@contextlib.asynccontextmanager
async def _allocated(
    states: States,
    job: Job,
    transfer: Transfer,
    record: Recorder,
    outcome: Outcome,
    progress: Progress,
) -> AsyncIterator[tuple[AttemptContext, Start]]:
    with contextlib.closing(Start(states, job, transfer, record)) as start:
        async with states.host.allocator.allocate(job, outcome, progress.turn) as workspace:
            clock = Clock(job.limits.timeout)
            try:
                yield AttemptContext(job, states.host, workspace, clock, progress), start
            finally:
                if not workspace.is_left:
                    progress.disown()


def _needs_checkpoint(job: Job, outcome: Outcome, has_ended: bool) -> bool:
    if not has_ended:
        return not job.query.agent_command
    if outcome.reason in MAY_GO_ON and not job.query.agent_command:
        return True
    # For a check that is cut off. One that sees only the patch needs no more than that.
    return _is_checked(job, outcome) and not (job.environment.from_repo and is_isolated(job))


async def _check(
    context: AttemptContext, start: Start, baseline: Baseline, record: Recorder, outcome: Outcome
) -> None:
    job = context.job

    async def run(answer: Submission) -> Verdict:
        try:
            return await check_the_work(context, start, baseline, record, outcome, answer)
        except OSError as exc:
            if exc.errno in NO_ROOM and job.environment.from_repo:  # the patch has the work
                raise CheckCutOff("TMPDIR is full. Set it to a larger disk, and resume.") from exc
            raise

    with _failing(outcome):
        answer = outcome.output or "", outcome.data
        [outcome.check] = await decide(job, *answer, {"check": run}, context.host.matcher)


def _is_checked(job: Job, outcome: Outcome) -> bool:
    is_due = outcome.reason is None or (job.checks_always and outcome.reason in LIMITS)
    return bool(job.rules.check) and is_due


async def _end_processes(context: AttemptContext) -> None:
    if context.job.runs_commands:
        with anyio.CancelScope(shield=True):
            await context.host.commands.end(context.workspace)


def _may_not_pass(job: Job, outcome: Outcome) -> bool:
    """Rules other than the check come later. The runner drops the files if they pass."""
    has_missed = outcome.check is not None and not outcome.check.passed
    return bool(outcome.reason or has_missed or set(job.rules.names) - {"check"})


@contextlib.contextmanager
def _failing(outcome: Outcome) -> Iterator[None]:
    """Around work in the workspace, where a full disk is TMPDIR and not the run folder."""
    try:
        yield
    except JobFailed as exc:
        outcome.fail(exc.reason, str(exc))
        outcome.output = exc.text or outcome.output
    except OSError as exc:
        if exc.errno in NO_ROOM:
            raise DiskFull(*exc.args) from exc
        raise
