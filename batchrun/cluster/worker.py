"""The Ray actor: it runs attempts on its own node, and hands each model request to the driver.

So keys, pacing and budgets stay in one place, and a worker needs no way to reach the model.
"""

import asyncio
import io
import os
import pickle
import tempfile
from collections.abc import Iterable, Mapping

import anyio
import anyio.to_thread
import msgspec

from batchrun.agent.mcp.tools import close_all, servers_of
from batchrun.attempt import run_attempt
from batchrun.core.clock import Clock
from batchrun.core.entries import Entry
from batchrun.core.errors import JobFailed
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Json, Reply
from batchrun.core.result import Outcome, timestamp
from batchrun.core.tool import Tool
from batchrun.environment.host import Host, HostSettings
from batchrun.environment.progress import Progress
from batchrun.environment.staging import Part
from batchrun.environment.starting.states import States
from batchrun.settings.declarations import Settings

# An entry's name, mode and content.
Sent = tuple[str, int, bytes]
Answer = Reply | JobFailed | list[Sent] | ValueError | None


class Needs(msgspec.Struct):
    """What the run's commands need of each node."""

    variables: Mapping[str, str]
    has_images: bool


class Step(msgspec.Struct):
    """What an attempt has done since it was last heard from. It has ended unless it asks."""

    outcome: Outcome
    events: list[tuple[str, Json]] = []
    kept: list[tuple[str, Sent]] = []
    conversation: Conversation | None = None
    left_s: float = 0.0
    wants: Part | None = None
    is_answered: bool = False  # and waits until the driver has saved that
    error: Exception | None = None

    @property
    def asks(self) -> bool:
        return self.conversation is not None or self.wants is not None or self.is_answered


class _Attempt:
    """An attempt's model, recorder and transfer, all three of which lead to the driver."""

    def __init__(self, states: States, job: Job, outcome: Outcome) -> None:
        self._step = Step(outcome)
        self.steps: asyncio.Queue[Step] = asyncio.Queue()
        self.answers: asyncio.Queue[tuple[Answer, float]] = asyncio.Queue()
        self.scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._run(states, job))

    async def _run(self, states: States, job: Job) -> Step:
        try:
            with self.scope:
                outcome, progress = self._step.outcome, Progress(self._answered)
                await run_attempt(states, job, self, self._record, self, outcome, progress)
        except Exception as exc:  # noqa: BLE001
            self._step.error = exc
        self.steps.put_nowait(self._step)
        return self._step

    async def _ask(self) -> tuple[Answer, float]:
        self.steps.put_nowait(self._step)
        self._step = Step(self._step.outcome)
        return await self.answers.get()

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        self._step.conversation, self._step.left_s = conversation, clock.left_s
        answer, clock.left_s = await self._ask()
        if isinstance(answer, JobFailed):
            raise answer
        assert isinstance(answer, Reply)
        return answer

    async def fetch(self, part: Part) -> Iterable[Entry]:
        self._step.wants = part
        answer, _ = await self._ask()
        if isinstance(answer, ValueError):
            raise answer
        assert isinstance(answer, list)
        return [Entry(name, mode, io.BytesIO(content)) for name, mode, content in answer]

    async def _answered(self) -> None:
        self._step.is_answered = True
        await self._ask()

    def _record(self, kind: str, fields: Json) -> None:
        self._step.events.append((kind, {**fields, "at": timestamp()}))

    def keep(self, area: str, entry: Entry) -> str:
        self._step.kept.append((area, (entry.name, entry.mode, entry.file.read())))
        return entry.name


class Worker:
    def __init__(self, settings: Settings, functions: bytes) -> None:
        made = [each if isinstance(each, Tool) else Tool(each) for each in pickle.loads(functions)]
        tools = {tool.name: tool for tool in made}
        self._mcp_servers = servers_of(made)
        self._host = Host(HostSettings.of(settings), tools, tempfile.gettempdir())
        self._settings = settings
        self._attempts: dict[int, _Attempt] = {}

    async def probe(self, needs: Needs | None) -> Json | None:
        """Get ready. With no *needs*, no job runs a command."""
        await anyio.to_thread.run_sync(self._host.workspaces.sweep)
        for server in self._mcp_servers:
            if not server.entry.sandbox:
                await server.connect()
        self._states = States(
            self._host, self._settings, needs.variables if needs else {}, os.environ
        )
        if needs is None:
            return None
        sandbox = await self._host.enable_commands(needs.variables, os.environ.get("PATH", ""))
        if needs.has_images:
            await self._states.images.require()
        return sandbox

    async def begin(self, key: int, job: Job, outcome: Outcome) -> Step:
        self._attempts[key] = _Attempt(self._states, job, outcome)
        return await self._next_step(key)

    async def answer(self, key: int, answer: Answer, left_s: float) -> Step:
        self._attempts[key].answers.put_nowait((answer, left_s))
        return await self._next_step(key)

    async def abort(self, key: int) -> Step | None:
        if (attempt := self._attempts.pop(key, None)) is None:
            return None
        attempt.scope.cancel()
        return await attempt.task

    async def close(self) -> None:
        await close_all(self._mcp_servers)
        self._host.close()
        self._states.close()

    async def _next_step(self, key: int) -> Step:
        step = await self._attempts[key].steps.get()
        if not step.asks:
            self._attempts.pop(key, None)
        return step
