"""One try at a job: fill a fresh workspace, take the turn, keep the outputs, score, clean up."""

import math

import anyio.to_thread

from batchrun import jsontext
from batchrun.agent import answers, staging
from batchrun.agent.builtin import Bench
from batchrun.agent.outcome import Outcome
from batchrun.agent.site import Site
from batchrun.agent.toolbox import Toolbox
from batchrun.agent.turn import run_turn
from batchrun.clock import Clock
from batchrun.errors import JobFailed
from batchrun.job import Job
from batchrun.messages import Model, Recorder
from batchrun.result import Reason
from batchrun_sandbox.errors import SandboxError

_CANNOT_START = (126, 127)


async def run_attempt(
    site: Site,
    job: Job,
    model: Model,
    record: Recorder,
    transfer: staging.Transfer,
    outcome: Outcome,
) -> None:
    """Fill in *outcome*. However this ends, outputs are kept and the workspace is removed."""
    workspace = site.workspaces.new()
    bench = Bench(job, site, workspace, Clock(job.limits.timeout))
    try:
        try:
            if job.files or job.inputs:
                await _stage(bench, transfer)
            await run_turn(job, model, Toolbox(bench, record), bench.clock, record, outcome)
        except JobFailed as exc:
            outcome.fail(exc.reason, str(exc))
            outcome.output = exc.text or outcome.output
        finally:
            # Before the check, whose hidden files are not the job's outputs.
            if job.outputs:
                outcome.artifacts = await _keep(bench, job.outputs, "artifacts", transfer, outcome)
        if job.is_scored and outcome.reason is None:
            is_checked = job.check is None or await _check(bench, job.check, record, outcome)
            outcome.passed = is_checked and answers.meets_expectations(job, outcome.output or "")
        when = site.settings.keep_workspace
        if when == "always" or (when == "failed" and (outcome.reason or outcome.passed is False)):
            await _keep(bench, ("**",), "workspaces", transfer, outcome)
    finally:
        if workspace.folders:
            await site.disk.run(workspace.remove)


async def _stage(bench: Bench, transfer: staging.Transfer) -> None:
    try:
        await anyio.to_thread.run_sync(staging.fill, bench.workspace, bench.job.files, transfer)
    except (SandboxError, ValueError) as exc:
        message = jsontext.repair_text(f"The job's files cannot be put in place: {exc}")
        raise JobFailed(Reason.INVALID_JOB, message) from exc


async def _keep(
    bench: Bench, globs: tuple[str, ...], area: str, transfer: staging.Transfer, outcome: Outcome
) -> list[str]:
    max_bytes = bench.site.settings.max_workspace_size
    return await bench.site.disk.run(
        staging.keep, bench.workspace, globs, area, transfer, max_bytes, outcome
    )


async def _check(bench: Bench, command: str, record: Recorder, outcome: Outcome) -> bool:
    job, answer = bench.job, (outcome.output or "").encode()
    try:
        await bench.site.disk.run(staging.write_files, bench.workspace, job.check_files)
        timeout_s = job.limits.tool_timeout
        done = await bench.site.run(bench.workspace, command, timeout_s, Clock(math.inf), answer)
    except SandboxError as exc:
        outcome.fail(Reason.CHECK_ERROR, f"The check could not start: {exc}")
        return False
    ending = {"exit_code": done.exit_code, "stopped": done.stopped}
    record("check", {"command": command, "output": done.output, **ending})
    if done.exit_code in _CANNOT_START:
        said = f"exit {done.exit_code}: {jsontext.shorten(done.output)}"
        fix = "Correct it, or make its program readable with --venv or --allow-read."
        outcome.fail(Reason.CHECK_ERROR, f"The check could not start ({said}). {fix}")
    elif done.stopped:
        outcome.warn(f"The check was stopped: {done.stopped}.")
    return done.exit_code == 0
