"""A job's check: a command that judges its workspace."""

import math

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.messages import Recorder
from batchrun.core.outcome import Outcome
from batchrun.core.result import Reason
from batchrun.workspace import staging
from batchrun.workspace.context import AttemptContext
from batchrun_sandbox.errors import SandboxError

_CANNOT_START = (126, 127)


async def run_check(
    context: AttemptContext, command: str, record: Recorder, outcome: Outcome
) -> bool:
    job, answer = context.job, (outcome.output or "").encode()
    try:
        await context.host.disk.run(staging.write_files, context.workspace, job.check_files)
        timeout_s = job.limits.tool_timeout
        done = await context.host.run(
            context.workspace, command, timeout_s, Clock(math.inf), answer
        )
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
