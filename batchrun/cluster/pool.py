"""The workers, and every call to Ray. Ray places the workers and notices their deaths."""

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any

import anyio
import anyio.to_thread

from batchrun.cluster.worker import Answer, Needs, Step, Worker
from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, UsageError, WorkerLost
from batchrun.core.job import Job
from batchrun.core.messages import Json
from batchrun.core.result import Outcome, StopReason
from batchrun.core.threads import run_abandonable
from batchrun.settings.declarations import Settings

_CONNECT_S = 30.0
_START_S = 120.0
_STRAGGLERS_S = 10.0
_STARTS = 3


@dataclass(eq=False)
class _Handle:
    actor: Any
    probe: Any
    starts_left: int
    attempts: int = 0


class Pool:
    def __init__(self) -> None:
        self._starting: list[_Handle] = []
        self._ready: list[_Handle] = []
        self._by_attempt: dict[int, _Handle] = {}
        self._sandboxes: list[Json] = []
        self._ray: Any = None

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self, method)(*arguments)

    async def start(
        self, settings: Settings, functions: bytes, needs: Needs | None, most: int
    ) -> list[Json]:
        """Start a worker for each core. Returns what their sandboxes are."""
        self._settings, self._functions, self._needs = settings, functions, needs
        try:
            with anyio.fail_after(_CONNECT_S):
                cores = await run_abandonable(self._connect)
        except (OSError, ValueError, RuntimeError) as exc:
            raise RunStopped(
                StopReason.SERVER_DOWN,
                f"Cannot join Ray at {self._settings.ray}: {jsontext.shorten(repr(exc))}. "
                "Start it with `ray start --head`, or correct --ray or RAY_AUTH_TOKEN.",
            ) from exc
        for _ in range(max(1, min(most, cores))):
            self._add_worker()
        await self._least_busy(_START_S)
        with anyio.move_on_after(_STRAGGLERS_S):
            while await self._admit():
                await anyio.sleep(0.1)
        return self._sandboxes

    def _connect(self) -> int:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        if not ray.is_initialized():
            # Off the main thread Ray cannot take over SIGTERM, as intended, and warns of that.
            logging.getLogger("ray").setLevel(logging.ERROR)
            ray.init(self._settings.ray, log_to_driver=False, logging_level=logging.ERROR)
        self._ray = ray
        return int(self._ray.cluster_resources().get("CPU", 1))

    def _add_worker(self, starts: int = _STARTS) -> None:
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "max_concurrency": 100_000}
        actor = self._ray.remote(Worker).options(**options).remote(self._settings, self._functions)
        self._starting.append(_Handle(actor, actor.probe.remote(self._needs), starts - 1))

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

    async def begin(self, key: int, job: Job, outcome: Outcome) -> Step:
        try:
            handle = await self._least_busy(self._settings.outage_timeout)
        except UsageError as exc:
            raise RunStopped(StopReason.SERVER_DOWN, str(exc)) from exc
        self._by_attempt[key] = handle
        handle.attempts += 1
        return await self._step(key, handle.actor.begin, job, outcome)

    async def answer(self, key: int, answer: Answer, left_s: float) -> Step:
        return await self._step(key, self._by_attempt[key].actor.answer, answer, left_s)

    async def abort(self, key: int) -> Step | None:
        """What an attempt had done, unless it has ended."""
        last: Step | None = None
        if handle := self._forget(key):
            with contextlib.suppress(self._ray.exceptions.RayError):
                last = await handle.actor.abort.remote(key)
        return last

    async def _step(self, key: int, method: Any, *arguments: object) -> Step:
        try:
            step: Step = await method.remote(key, *arguments)
        except self._ray.exceptions.RayTaskError as exc:
            raise RuntimeError(str(exc)) from None  # Ray's own class cannot be pickled
        except self._ray.exceptions.RayError as exc:
            await self._replace(self._forget(key))
            raise WorkerLost("The Ray worker died, perhaps for want of memory.") from exc
        if not step.asks:
            self._forget(key)
        return step

    def _forget(self, key: int) -> _Handle | None:
        if handle := self._by_attempt.pop(key, None):
            handle.attempts -= 1
        return handle

    async def _replace(self, handle: _Handle | None) -> None:
        try:
            # Workers die with the head too, which must not count against their jobs.
            await run_abandonable(self._ray.nodes)
            if handle in self._ready:
                self._ready.remove(handle)
                self._ray.kill(handle.actor)
                self._add_worker()
        except (self._ray.exceptions.RayError, OSError) as exc:
            message = f"Ray's head does not answer: {jsontext.shorten(str(exc))}"
            raise RunStopped(StopReason.SERVER_DOWN, message) from exc

    async def aclose(self) -> None:
        if self._ray is None:
            return
        if closing := [handle.actor.close.remote() for handle in self._ready]:
            self._ray.wait(closing, num_returns=len(closing), timeout=0.5)
        for handle in (*self._ready, *self._starting):
            self._ray.kill(handle.actor)
