"""Attempts on a Ray cluster, as the run sees them: files out, requests and news back."""

import contextlib
import importlib.util
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping

import anyio
import anyio.to_thread
from msgspec.structs import replace

from batchrun.agent.mcp.tools import McpTool
from batchrun.cluster.pool import Pool
from batchrun.cluster.relay import Relay
from batchrun.cluster.worker import Answer, Needs, Sent, Step
from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.entries import Entry
from batchrun.core.errors import JobFailed, RunStopped, UsageError
from batchrun.core.job import Job
from batchrun.core.messages import Json, Model, Recorder
from batchrun.core.own_code import MODULE_PREFIX
from batchrun.core.result import Outcome
from batchrun.core.tool import Tool
from batchrun.environment.progress import Progress, Wait
from batchrun.environment.staging import Part, Transfer
from batchrun.settings.declarations import Settings

_COMMANDS_PER_CORE = 4


class Cluster:
    def __init__(self, settings: Settings, tools: Mapping[str, Tool], needs: Needs | None) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs the `ray` extra: pip install '.[ray]' on every node.")
        slots = settings.command_concurrency or _COMMANDS_PER_CORE
        self._settings = replace(settings, command_concurrency=slots)
        self._functions = _pickled(tools)
        self._needs = needs
        self._keys = itertools.count()
        # A caller that has joined Ray itself has chosen how, and lives and dies with it anyway.
        self._pool = Pool() if importlib.import_module("ray").is_initialized() else Relay()

    async def start(self, concurrency: int, say: Callable[[str], None]) -> Json | None:
        """Start a worker for each core. Returns what their sandboxes are, taken together."""
        say(f"Connecting to Ray at {self._settings.ray}")
        arguments = (self._settings, self._functions, self._needs, concurrency)
        sandboxes = await self._pool.call("start", *arguments)
        if not sandboxes:
            return None
        gaps = dict.fromkeys(gap for found in sandboxes for gap in found["not_enforced"])
        backends = sorted({found["backend"] for found in sandboxes})
        return {"backend": ",".join(backends), "not_enforced": list(gaps)}

    async def run_attempt(
        self,
        job: Job,
        model: Model,
        record: Recorder,
        transfer: Transfer,
        outcome: Outcome,
        progress: Progress,
    ) -> None:
        key, clock = next(self._keys), Clock(job.limits.timeout)
        is_open = True
        try:
            step = await self._pool.call("begin", key, job, outcome)
            while await _absorb(step, record, transfer, outcome):
                clock.left_s = step.left_s
                answer = await _answer(step, model, transfer, clock, progress.answered)
                step = await self._pool.call("answer", key, answer, clock.left_s)
            is_open = False
            if step.error:
                raise step.error
        finally:
            if is_open:
                with anyio.move_on_after(1, shield=True), contextlib.suppress(RunStopped):
                    if last := await self._pool.call("abort", key):
                        await _absorb(last, record, transfer, outcome)

    async def aclose(self) -> None:
        await self._pool.aclose()


def _pickled(tools: Mapping[str, Tool]) -> bytes:
    cloudpickle = importlib.import_module("ray.cloudpickle")
    # The user's files are not on the other nodes, so their code travels with the call.
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    try:
        sent = [tool if isinstance(tool, McpTool) else tool.function for tool in tools.values()]
        return bytes(cloudpickle.dumps(sent))
    except (TypeError, pickle.PicklingError) as exc:
        cause = jsontext.shorten(str(exc))
        raise UsageError(
            f"Your tools cannot be sent to Ray ({cause}). Open such things inside them."
        ) from exc


async def _answer(
    step: Step, model: Model, transfer: Transfer, clock: Clock, answered: Wait
) -> Answer:
    if step.is_answered:
        await answered()
        return None
    if step.wants:
        return await _read(transfer, step.wants)
    assert step.conversation is not None
    try:
        return await model.reply(step.conversation, clock)
    except JobFailed as exc:
        return exc


async def _read(transfer: Transfer, part: Part) -> list[Sent] | ValueError:
    def read(entries: Iterable[Entry]) -> list[Sent]:
        sent = []
        for name, mode, file in entries:
            with file:
                sent.append((name, mode, file.read()))
        return sent

    try:
        return await anyio.to_thread.run_sync(read, await transfer.fetch(part))
    except ValueError as exc:
        return ValueError(str(exc))


async def _absorb(step: Step, record: Recorder, transfer: Transfer, outcome: Outcome) -> bool:
    """Take a worker's news into the run. Returns whether the attempt goes on."""
    try:
        await _take_outcome(step, transfer, outcome)
    finally:
        for kind, fields in step.events:
            record(kind, fields)
    return step.asks


async def _take_outcome(step: Step, transfer: Transfer, outcome: Outcome) -> None:
    # The worker knows an artifact only by its name.
    paths = {path.split("/", 2)[-1]: path for path in outcome.artifacts}
    for field in outcome.__struct_fields__:
        setattr(outcome, field, getattr(step.outcome, field))
    names, outcome.artifacts = outcome.artifacts, []
    for area, (name, mode, content) in step.kept:
        entry = Entry(name, mode, io.BytesIO(content))
        with anyio.CancelScope(shield=True):
            path = await anyio.to_thread.run_sync(transfer.keep, area, entry)
        paths |= {name: path} if area == "artifacts" else {}
    outcome.artifacts = [paths[name] for name in names if name in paths]
