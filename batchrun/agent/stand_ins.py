"""Turns that need no model: an answer made elsewhere, and two agents.

Those show whether a check can pass, and whether it can fail.
"""

import math
import os

from batchrun.agent import answers
from batchrun.core.errors import JobFailed
from batchrun.core.messages import Recorder, Reply, Usage
from batchrun.core.result import Outcome, Reason
from batchrun.environment import task_files
from batchrun.environment.context import AttemptContext
from batchrun.environment.starting.start import Start
from batchrun_sandbox.errors import SandboxError


async def stand_in(
    context: AttemptContext, start: Start, record: Recorder, outcome: Outcome
) -> None:
    job, outcome.output = context.job, ""
    if job.query.answer is not None:
        return await _take(job.query.answer, context, record, outcome)
    if job.query.agent == "nop" or not (task := job.environment.task):
        return None
    folder, script = f".solution-{os.urandom(8).hex()}", job.query.agent_command or ""
    try:
        entries = task_files.below(folder, await start.transfer.fetch("solution"))
        await start.put(context.workspace.home(), entries)
        command, names = (
            task_files.running(script, task.solution_variables),
            {"BATCHRUN_FILES": folder},
        )
        done = await context.host.commands.run(
            context.workspace, command, math.inf, context.clock, b"", names
        )
    except (SandboxError, ValueError) as exc:
        raise JobFailed(Reason.AGENT_ERROR, f"The solution could not start: {exc}") from exc
    ending = {"exit_code": done.exit_code, "stopped": done.stopped}
    record("agent", {"command": script, "output": done.output, **ending})
    outcome.output = done.output
    if done.exit_code != 0:  # the tests still have the say
        outcome.warn(f"The solution ended with {done.stopped or f'exit {done.exit_code}'}.")
    return None


async def _take(text: str, context: AttemptContext, record: Recorder, outcome: Outcome) -> None:
    query, outcome.output = context.job.query, text
    record("answer", {"text": text})
    if not text.strip():
        raise JobFailed(Reason.EMPTY_ANSWER, "The row has no answer. Fill it in, or use --where.")
    reply = Reply(text=text, usage=Usage())
    if miss := await answers.accept(reply, query, query.schema, outcome, context.host.matcher):
        raise JobFailed(Reason.INVALID_OUTPUT, miss.cause)
