"""An outside agent's turn: its requests are steps, and what it prints is the answer."""

import math
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from batchrun.agent import answers
from batchrun.agent.outside import replies, requests
from batchrun.agent.outside.gateway import Gateway
from batchrun.agent.outside.requests import Asked, Response
from batchrun.agent.turn import incomplete, note_reply
from batchrun.core import jsontext, modelname
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.job import CAP_FIELDS
from batchrun.core.messages import Model, Recorder, Reply, Usage, text_of
from batchrun.core.result import Outcome, Reason
from batchrun.environment.context import AttemptContext
from batchrun_sandbox.agent import ExternalAgent
from batchrun_sandbox.errors import SandboxError

if TYPE_CHECKING:
    from batchrun_sandbox.command import Completed

MAX_ANSWER_BYTES = 16 * 2**20
_MAX_REFUSALS = 3  # in a row
_STOP_WAIT_S = 10.0
# The agent hears of these, since it may do better: say, shorten its history.
_MENDABLE = {
    Reason.BAD_REQUEST: "invalid_request_error",
    Reason.CONTEXT_OVERFLOW: "context_length_exceeded",
}


class OutsideTurn:
    def __init__(
        self, context: AttemptContext, model: Model, record: Recorder, outcome: Outcome
    ) -> None:
        self._context, self._job = context, context.job
        self._model, self._record, self._outcome = model, record, outcome
        self._name = modelname.split(context.job.query.model)[1] or context.job.query.model
        self._gateway = Gateway(self._name, record)
        self._agent = ExternalAgent(self._gateway.open, MAX_ANSWER_BYTES)
        self._new_messages = requests.NewMessages()
        self._tokens = self._refusals = 0
        self._flaw: JobFailed | None = None  # of the latest request or its reply
        self._done: Completed | None = None
        self._error: Exception | None = None  # the first, raised once the agent has ended

    async def run(self) -> None:
        """Fill in the outcome, or raise JobFailed."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._run_command)
                try:
                    await self._serve()
                except Exception as exc:  # noqa: BLE001
                    self._error = self._error or exc
                self._agent.stopped = "ended by batchrun"
                tasks.cancel_scope.deadline = anyio.current_time() + _STOP_WAIT_S
        finally:
            await self._gateway.aclose()
        self._outcome.output = self._agent.answer.text() or self._outcome.output
        if self._error:
            raise self._error
        await self._judge()

    async def _run_command(self) -> None:
        context, query = self._context, self._job.query
        command = query.agent_command or ""
        if query.agent:
            command = context.host.agent(query.agent).command(query.agent_protocol)
        said = (
            self._job.query.system,
            *(text_of(each["content"]) for each in self._job.query.messages),
        )
        prompt = "\n\n".join(filter(None, said)).encode()
        try:
            done = self._done = await context.host.commands.run(
                context.workspace, command, math.inf, Clock(math.inf), prompt, agent=self._agent
            )
            ending = {"exit_code": done.exit_code, "stopped": done.stopped}
            self._record("agent", {"command": command, "output": done.output, **ending})
        except SandboxError as exc:
            self._error = JobFailed(Reason.AGENT_ERROR, f"The agent could not start: {exc}")
        except Exception as exc:  # noqa: BLE001
            self._error = self._error or exc
        self._agent.stopped = "ended"
        self._gateway.asked.put_nowait(None)

    async def _serve(self) -> None:
        """Time passes here while the agent works. The model charges for a request itself."""
        while True:
            with self._context.clock.running():
                asked = await self._gateway.asked.get()
            if asked is None or self._agent.stopped:
                return
            asked.response.set_result(await self._step(asked))

    async def _step(self, asked: Asked) -> Response:
        job, limits, outcome = self._job, self._job.limits, self._outcome
        if outcome.steps >= limits.max_steps:
            message = f"No answer within {limits.max_steps} steps. Raise max_steps."
            raise JobFailed(Reason.STEP_LIMIT, message)
        if limits.max_total_tokens is not None and self._tokens >= limits.max_total_tokens:
            message = f"No answer within {limits.max_total_tokens} tokens. Raise max_total_tokens."
            raise JobFailed(Reason.TOKEN_LIMIT, message)
        try:
            conversation = requests.read(asked, job.query.max_tokens, outcome.warn)
            self._record("agent_messages", self._new_messages.of(conversation))
            reply = await self._model.reply(conversation, self._context.clock)
        except JobFailed as exc:
            self._flaw, self._refusals = exc, self._refusals + 1
            if exc.reason not in _MENDABLE or self._refusals == _MAX_REFUSALS:
                raise
            self._record("gateway", {"error": str(exc)})
            return 400, replies.JSON, replies.error(str(exc), _MENDABLE[exc.reason])
        line = conversation.outside
        assert line
        note_reply(reply, outcome)
        self._tokens += reply.usage.tokens
        cap = next(filter(None, map(line.body.get, CAP_FIELDS)), job.query.max_tokens)
        failure = incomplete(reply, replace(job.query, max_tokens=cap))
        self._flaw, self._refusals = JobFailed(*failure) if failure else None, 0
        if outcome.tool_calls + len(reply.tool_calls) > limits.max_tool_calls:
            message = f"No answer within {limits.max_tool_calls} tool calls. Raise max_tool_calls."
            raise JobFailed(Reason.TOOL_LIMIT, message)
        outcome.tool_calls += len(reply.tool_calls)
        return 200, *replies.write(line, reply, self._name)

    async def _judge(self) -> None:
        job, done, answer = self._job, self._done, self._agent.answer
        assert done
        if self._flaw:  # whatever the agent made of it
            raise self._flaw
        if done.exit_code != 0:
            how = f"was stopped ({done.stopped})" if done.stopped else f"gave exit {done.exit_code}"
            said = done.last_words or "(no errors printed)"
            parts = [f"The agent {how}.", *self._gateway.turned_away[-1:], f"It ended: {said}"]
            raise JobFailed(Reason.AGENT_ERROR, jsontext.repair_text(" ".join(parts)))
        if answer.cut_bytes:
            message = "The agent printed over 16 MiB. Send its log to standard error."
            raise JobFailed(Reason.TRUNCATED, message)
        self._outcome.output = text = answer.text()
        if not text.strip():
            message = "The agent printed nothing. Its standard output is the answer."
            raise JobFailed(Reason.EMPTY_ANSWER, message)
        printed, matcher = Reply(text=text, usage=Usage()), self._context.host.matcher
        if miss := await answers.accept(
            printed, job.query, job.query.schema, self._outcome, matcher
        ):
            message = f"{miss.cause} Describe it in the prompt."
            raise JobFailed(Reason.INVALID_OUTPUT, message)
