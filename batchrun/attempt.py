"""One try at a job: fill a fresh workspace, take the turn, keep the outputs, check, clean up."""

import contextlib
from collections.abc import Iterator
from functools import partial

import anyio.to_thread

from batchrun.agent.toolbox import Toolbox
from batchrun.agent.turn import run_turn
from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.job import Job
from batchrun.core.messages import Model, Recorder
from batchrun.core.outcome import Outcome
from batchrun.core.result import Reason
from batchrun.scoring.check import run_check
from batchrun.scoring.stage import decide
from batchrun.workspace import snapshot, staging
from batchrun.workspace.context import AttemptContext
from batchrun.workspace.host import Host
from batchrun.workspace.room import NoRoom
from batchrun_sandbox.errors import SandboxError
from batchrun_sandbox.workspace import NO_ROOM


async def run_attempt(
    host: Host,
    job: Job,
    model: Model,
    record: Recorder,
    transfer: staging.Transfer,
    outcome: Outcome,
) -> None:
    """Fill in *outcome*. However this ends, outputs are kept and the workspace is removed."""
    async with host.room.lend(job, outcome) as workspace:
        context = AttemptContext(job, host, workspace, Clock(job.limits.timeout))
        outputs = job.outputs
        try:
            with _failing(outcome):
                if job.files or job.inputs:
                    await _stage(context, transfer)
                if job.answered:
                    outcome.output, outcome.data = job.answered
                else:
                    toolbox = Toolbox(context, record)
                    await run_turn(job, model, toolbox, context.clock, record, outcome)
        except NoRoom:
            outputs = ()  # they may be cut short
            raise
        finally:
            # Before the check, whose hidden files are not the job's outputs.
            if outputs:
                outcome.artifacts = await _keep(context, outputs, "artifacts", transfer, outcome)
        when, before = "never" if job.answered else host.settings.keep_workspace, None
        if when != "never" and workspace.folders:
            before = await host.disk.run(snapshot.take, workspace)
        if job.check and outcome.reason is None:
            record("scoring", {})
            with _failing(outcome):
                rules = {"check": partial(run_check, context, record, outcome)}
                answer = outcome.output or "", outcome.data
                [outcome.check] = await decide(job, *answer, rules, host.matcher)
        if when == "always" or (when == "failed" and _may_not_pass(job, outcome)):
            kept = await _keep(context, ("**",), "workspaces", transfer, outcome)
            if workspace.folders:
                described = await host.disk.run(snapshot.describe, before or {}, workspace, kept)
                record("workspace", described)


def _may_not_pass(job: Job, outcome: Outcome) -> bool:
    """Rules other than the check come later. The runner drops the files if they pass."""
    has_missed = outcome.check is not None and not outcome.check.passed
    return bool(outcome.reason or has_missed or set(job.rules) - {"check"})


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
            raise NoRoom(*exc.args) from exc
        raise


async def _stage(context: AttemptContext, transfer: staging.Transfer) -> None:
    try:
        await anyio.to_thread.run_sync(staging.fill, context.workspace, context.job.files, transfer)
    except (SandboxError, ValueError) as exc:
        message = jsontext.repair_text(f"The job's files cannot be put in place: {exc}")
        raise JobFailed(Reason.INVALID_JOB, message) from exc


async def _keep(
    context: AttemptContext,
    globs: tuple[str, ...],
    area: str,
    transfer: staging.Transfer,
    outcome: Outcome,
) -> list[str]:
    max_bytes = context.host.settings.max_workspace_size
    return await context.host.disk.run(
        staging.keep, context.workspace, globs, area, transfer, max_bytes, outcome
    )
