"""Attempts on a Ray cluster. Ray places the workers and notices their deaths."""

import contextlib
import importlib.util
import io
import itertools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import anyio
import anyio.to_thread
from msgspec.structs import replace

from batchrun.agent.own_tools import MODULE_PREFIX
from batchrun.cluster.worker import Input, Step, Worker
from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed, RunStopped, UsageError, WorkerLost
from batchrun.core.job import Job
from batchrun.core.messages import Json, Model, Recorder
from batchrun.core.outcome import Outcome
from batchrun.core.result import Reason, StopReason
from batchrun.core.threads import run_abandonable
from batchrun.core.tool import Tool
from batchrun.settings.declarations import Settings
from batchrun.workspace.staging import Transfer

_CONNECT_S = 30.0
_START_S = 120.0
_STRAGGLERS_S = 10.0
_COMMANDS_PER_CORE = 4
_STARTS = 3


@dataclass(eq=False)
class _Handle:
    actor: Any
    probe: Any
    starts_left: int
    attempts: int = 0


class Cluster:
    def __init__(
        self, settings: Settings, tools: Mapping[str, Tool], variables: Mapping[str, str] | None
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs the `ray` extra: pip install '.[ray]' on every node.")
        slots = settings.command_concurrency or _COMMANDS_PER_CORE
        self._settings = replace(settings, command_concurrency=slots)
        self._functions = [tool.function for tool in tools.values()]
        self._variables = variables
        self._keys = itertools.count()
        self._starting: list[_Handle] = []
        self._ready: list[_Handle] = []
        self._sandboxes: list[Json] = []
        self._ray: Any = None
        self._owns_connection = False

    async def start(self, concurrency: int, say: Callable[[str], None]) -> Json | None:
        """Start a worker for each core. Returns what their sandboxes are, taken together."""
        say(f"Connecting to Ray at {self._settings.ray}")
        try:
            with anyio.fail_after(_CONNECT_S):
                cores = await run_abandonable(self._connect)
        except (OSError, ValueError, RuntimeError) as exc:
            raise RunStopped(
                StopReason.SERVER_DOWN,
                f"Cannot join Ray at {self._settings.ray}: {jsontext.shorten(repr(exc))}. "
                "Start it with `ray start --head`, or correct --ray or RAY_AUTH_TOKEN.",
            ) from exc
        for _ in range(max(1, min(concurrency, cores))):
            self._add_worker()
        await self._least_busy(_START_S)
        with anyio.move_on_after(_STRAGGLERS_S):
            while await self._admit():
                await anyio.sleep(0.1)
        if not self._sandboxes:
            return None
        gaps = dict.fromkeys(gap for found in self._sandboxes for gap in found["not_enforced"])
        backends = sorted({found["backend"] for found in self._sandboxes})
        return {"backend": ",".join(backends), "not_enforced": list(gaps)}

    def _connect(self) -> int:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        if not ray.is_initialized():
            # Off the main thread Ray cannot take over SIGTERM, as intended, and warns of that.
            logging.getLogger("ray").setLevel(logging.ERROR)
            ray.init(self._settings.ray, log_to_driver=False, logging_level=logging.ERROR)
            self._owns_connection = True
        self._ray = ray
        # The user's files are not on the other nodes, so their code travels with the call.
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):
                self._ray.cloudpickle.register_pickle_by_value(module)
        return int(self._ray.cluster_resources().get("CPU", 1))

    def _add_worker(self, starts: int = _STARTS) -> None:
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_concurrency": 100_000}
        try:
            actor = (
                self._ray.remote(Worker).options(**options).remote(self._settings, self._functions)
            )
        except TypeError as exc:
            cause = jsontext.shorten(str(exc.__cause__ or exc))
            raise UsageError(
                f"Your tools cannot be sent to Ray ({cause}). Open such things inside them."
            ) from exc
        self._starting.append(_Handle(actor, actor.probe.remote(self._variables), starts - 1))

    async def _admit(self) -> int:
        """Take in the workers that have passed their probe. Returns how many are still to come."""
        for handle in list(self._starting):
            if handle in self._starting and self._ray.wait([handle.probe], timeout=0)[0]:
                self._starting.remove(handle)
                try:
                    sandbox = await handle.probe
                except self._ray.exceptions.RayError as exc:
                    # Ray goes on placing workers on a dead node until it has noticed the death.
                    if isinstance(exc, self._ray.exceptions.RayActorError) and handle.starts_left:
                        self._add_worker(handle.starts_left)
                        continue
                    cause = jsontext.shorten(str(getattr(exc, "cause", None) or exc)[-600:], 600)
                    raise UsageError(
                        f"A Ray worker cannot start: {cause} Every node needs this batchrun."
                    ) from exc
                self._sandboxes += [sandbox] if sandbox else []
                self._ready.append(handle)
        return len(self._starting)

    async def _least_busy(self, patience_s: float) -> _Handle:
        with anyio.move_on_after(patience_s):
            await self._admit()
            while not self._ready:
                await anyio.sleep(0.1)
                await self._admit()
            return min(self._ready, key=lambda handle: handle.attempts)
        message = f"Ray has had no free CPU for {patience_s:g} s. Check `ray status`."
        raise RunStopped(StopReason.SERVER_DOWN, message)

    async def run_attempt(
        self, job: Job, model: Model, record: Recorder, transfer: Transfer, outcome: Outcome
    ) -> None:
        try:
            inputs = await anyio.to_thread.run_sync(_read_inputs, transfer) if job.inputs else []
        except ValueError as exc:
            return outcome.fail(Reason.INVALID_JOB, f"The job's files cannot be read: {exc}")
        try:
            handle = await self._least_busy(self._settings.outage_timeout)
        except UsageError as exc:
            raise RunStopped(StopReason.SERVER_DOWN, str(exc)) from exc
        key, clock = next(self._keys), Clock(job.limits.timeout)
        handle.attempts += 1
        is_open = True
        try:
            step = await handle.actor.begin.remote(key, job, inputs)
            while await _absorb(step, record, transfer, outcome):
                clock.left_s = step.left_s
                try:
                    answer = await model.reply(step.conversation, clock)
                except JobFailed as exc:
                    step = await handle.actor.answer.remote(key, exc, clock.left_s)
                else:
                    step = await handle.actor.answer.remote(key, answer, clock.left_s)
            is_open = False
            if step.error:
                raise step.error
        except self._ray.exceptions.RayActorError as exc:
            is_open = False
            if handle in self._ready:
                self._ready.remove(handle)
                self._ray.kill(handle.actor)
                self._add_worker()
            raise WorkerLost("The Ray worker died; the job starts again on another.") from exc
        finally:
            handle.attempts -= 1
            if is_open:
                with anyio.move_on_after(1, shield=True), self._ignoring_ray_errors():
                    if last := await handle.actor.abort.remote(key):
                        await _absorb(last, record, transfer, outcome)

    def _ignoring_ray_errors(self) -> contextlib.suppress:
        return contextlib.suppress(self._ray.exceptions.RayError)

    def close(self) -> None:
        if self._ray is None:
            return
        if closing := [handle.actor.close.remote() for handle in self._ready]:
            self._ray.wait(closing, num_returns=len(closing), timeout=0.5)
        for handle in (*self._ready, *self._starting):
            self._ray.kill(handle.actor)
        if self._owns_connection:
            self._ray.shutdown()


def _read_inputs(transfer: Transfer) -> list[Input]:
    inputs = []
    for name, is_executable, file in transfer.inputs():
        with file:
            inputs.append((name, is_executable, file.read()))
    return inputs


async def _absorb(step: Step, record: Recorder, transfer: Transfer, outcome: Outcome) -> bool:
    """Take a worker's news into the run. Returns whether the attempt goes on."""
    for kind, fields in step.events:
        record(kind, fields)
    for field in outcome.__struct_fields__:
        setattr(outcome, field, getattr(step.outcome, field))
    outcome.artifacts = []
    for area, name, content in sorted(step.kept):
        with anyio.CancelScope(shield=True):
            path = await anyio.to_thread.run_sync(transfer.keep, area, name, io.BytesIO(content))
        outcome.artifacts += [path] if area == "artifacts" else []
    return step.conversation is not None
