"""The Ray actor: it runs attempts on its own node, and hands each model request to the driver.

So keys, pacing and budgets stay in one place, and a worker needs no way to reach the model.
"""

import asyncio
import io
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import anyio
import anyio.to_thread
import msgspec

from batchrun.agent.mcp.tools import close_all, servers_of
from batchrun.attempt import run_attempt
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Json, Reply
from batchrun.core.outcome import Outcome
from batchrun.core.result import timestamp
from batchrun.core.tool import Tool
from batchrun.settings.declarations import Settings
from batchrun.workspace.host import Host, HostSettings

Input = tuple[str, bool, bytes]


class Step(msgspec.Struct):
    """What an attempt has done since it was last heard from. It has ended unless it asks."""

    outcome: Outcome
    events: list[tuple[str, Json]] = []
    kept: list[tuple[str, str, bytes]] = []
    conversation: Conversation | None = None
    left_s: float = 0.0
    error: Exception | None = None


class _Attempt:
    """An attempt's model, recorder and transfer, all three of which lead to the driver."""

    def __init__(self, host: Host, job: Job, inputs: list[Input]) -> None:
        self._inputs = inputs
        self._step = Step(Outcome())
        self._steps: asyncio.Queue[Step] = asyncio.Queue()
        self.answers: asyncio.Queue[tuple[Reply | JobFailed, float]] = asyncio.Queue()
        self.scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._run(host, job))
        self.last = self._step

    async def _run(self, host: Host, job: Job) -> None:
        try:
            with self.scope:
                await run_attempt(host, job, self, self._record, self, self._step.outcome)
        except Exception as exc:  # noqa: BLE001
            self._step.error = exc
        self.last = self._step
        self._steps.put_nowait(self._step)

    async def next_step(self) -> Step:
        return await self._steps.get()

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        step, self._step = self._step, Step(self._step.outcome)
        step.conversation, step.left_s = conversation, clock.left_s
        self._steps.put_nowait(step)
        answer, clock.left_s = await self.answers.get()
        if isinstance(answer, JobFailed):
            raise answer
        return answer

    def _record(self, kind: str, fields: Json) -> None:
        self._step.events.append((kind, {**fields, "at": timestamp()}))

    def inputs(self) -> Iterator[tuple[str, bool, BinaryIO]]:
        while self._inputs:
            name, is_executable, content = self._inputs.pop(0)
            yield name, is_executable, io.BytesIO(content)

    def keep(self, area: str, name: str, file: BinaryIO) -> str:
        self._step.kept.append((area, name, file.read()))
        return name


class Worker:
    def __init__(self, settings: Settings, functions: bytes) -> None:
        made = [each if isinstance(each, Tool) else Tool(each) for each in pickle.loads(functions)]
        tools = {tool.name: tool for tool in made}
        self._mcp_servers = servers_of(made)
        self._host = Host(HostSettings.of(settings), tools, tempfile.gettempdir())
        self._attempts: dict[int, _Attempt] = {}

    async def probe(self, variables: Mapping[str, str] | None) -> Json | None:
        """Get ready. *variables* are for commands; None means that no job runs any."""
        await anyio.to_thread.run_sync(self._host.workspaces.sweep)
        for server in self._mcp_servers:
            if not server.entry.sandbox:
                await server.connect()
        if variables is None:
            return None
        return await self._host.enable_commands(variables, os.environ.get("PATH", ""))

    async def begin(self, key: int, job: Job, inputs: list[Input]) -> Step:
        self._attempts[key] = _Attempt(self._host, job, inputs)
        return await self._next_step(key)

    async def answer(self, key: int, answer: Reply | JobFailed, left_s: float) -> Step:
        self._attempts[key].answers.put_nowait((answer, left_s))
        return await self._next_step(key)

    async def abort(self, key: int) -> Step | None:
        if (attempt := self._attempts.pop(key, None)) is None:
            return None
        attempt.scope.cancel()
        await attempt.task
        return attempt.last

    async def close(self) -> None:
        await close_all(self._mcp_servers)
        self._host.close()

    async def _next_step(self, key: int) -> Step:
        step = await self._attempts[key].next_step()
        if step.conversation is None:
            self._attempts.pop(key, None)
        return step
