"""A job's check: a command that judges its workspace."""

import math
import time
from typing import TYPE_CHECKING

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.messages import Recorder
from batchrun.core.outcome import Outcome
from batchrun.core.result import NO_VERDICT, Reason
from batchrun.workspace import staging
from batchrun.workspace.context import AttemptContext
from batchrun_sandbox.errors import SandboxError

if TYPE_CHECKING:
    from batchrun_sandbox.command import Completed

_CANNOT_START = (126, 127)


async def run_check(
    context: AttemptContext, command: str, record: Recorder, outcome: Outcome
) -> bool:
    """Whether the check passes. Raises JobFailed if it gives no verdict."""
    job, host, answer = context.job, context.host, (outcome.output or "").encode()

    async def run(timeout_s: float) -> "Completed":
        try:
            await host.disk.run(staging.write_files, context.workspace, job.check_files)
            done = await host.commands.run(
                context.workspace, command, timeout_s, Clock(math.inf), answer
            )
        except SandboxError as exc:
            raise JobFailed(Reason.CHECK_ERROR, f"The check could not start: {exc}") from exc
        except JobFailed as exc:
            raise _no_verdict(str(exc)) from exc
        ending = {"exit_code": done.exit_code, "stopped": done.stopped}
        record("check", {"command": command, "output": done.output, **ending})
        return done

    began = time.monotonic()
    done = await run(job.limits.tool_timeout)
    if done.was_killed:
        # No exit code says who sent a signal. But code that kills itself does so again.
        again = await run(min(job.limits.tool_timeout, 3 * (time.monotonic() - began)))
        if again.exit_code != done.exit_code:
            raise _no_verdict(f"It was killed (exit {done.exit_code}).")
        outcome.warn(f"The check was killed twice alike (exit {done.exit_code}), so it is a miss.")
    elif done.exit_code in _CANNOT_START:
        said = f"exit {done.exit_code}: {jsontext.shorten(done.output)}"
        fix = "Correct it, or make its program readable with --venv or --allow-read."
        raise JobFailed(Reason.CHECK_ERROR, f"The check could not start ({said}). {fix}")
    elif done.stopped:
        outcome.warn(f"The check was stopped: {done.stopped}.")
    return done.exit_code == 0


def _no_verdict(cause: str) -> JobFailed:
    return JobFailed(Reason.CHECK_ERROR, f"{NO_VERDICT} {cause}")
