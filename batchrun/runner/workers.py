"""The workers: each server has its own jobs and its own share of them, so none holds up another.

A job that has not started is one byte here, whichever server it waits for.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import compress, islice

import anyio
from anyio.abc import TaskGroup

from batchrun.core.errors import RunStopped
from batchrun.core.job import Job
from batchrun.core.stopping import Stop
from batchrun.inputs.reader import JobFile
from batchrun.llm.servers import Server, Servers

_SAMPLE = 25
_IS_SET = bytes([0, *[1] * 255])


def describe_jobs(jobs: JobFile, servers: Servers, has_worked: bool) -> None:
    """Tell each server's breaker how many jobs there are for it, and what most are like."""
    for server, wanted in _by_server(jobs, jobs.selected, servers).items():
        if server:
            server.gate.breaker.jobs = count = wanted.count(1)
            positions = islice(compress(range(jobs.count), wanted), 0, None, count // _SAMPLE + 1)
            server.health.sample = [jobs.at(position).query for position in positions]
    for server in servers.by_model.values():
        server.gate.breaker.has_worked = has_worked


class _Lane:
    """The jobs of one server. Bad lines have none."""

    def __init__(self, most: int, waiting: bytearray) -> None:
        self.most, self.unstarted = most, waiting.count(1)
        self.running = self.share = 0
        self.at_work: set[int] = set()
        self._waiting, self._last = waiting, -1

    def take(self) -> int:
        self._last = self._waiting.index(1, self._last + 1)
        self.unstarted -= 1
        return self._last


class Workers:
    def __init__(
        self, jobs: JobFile, total: int, stop: Stop, run: Callable[[Job], Awaitable[None]]
    ) -> None:
        self.total = total
        self._jobs = jobs
        self._stop = stop
        self._run = run
        self._lanes: list[_Lane] = []
        self._halted: dict[_Lane, RunStopped] = {}
        self._tasks: TaskGroup

    async def work_through(self, wanted: bytearray, servers: Servers) -> None:
        """Run the jobs whose byte in *wanted* is set, until none is left or the run stops."""
        for server, waiting in _by_server(self._jobs, wanted, servers).items():
            self._lanes.append(lane := _Lane(server.most_jobs if server else self.total, waiting))
            if server:
                server.gate.on_shut = partial(self._halt, lane)
        async with anyio.create_task_group() as self._tasks:
            self._share_out()

    def _halt(self, lane: _Lane, index: int, cause: RunStopped) -> bool:
        """Give the lane's workers to the others. Returns whether the job may wait for them."""
        if index not in lane.at_work:  # a job of another lane would keep that from finishing
            return False
        if lane not in self._halted:
            self._halted[lane] = cause
            self._lanes.remove(lane)
            lane.share = 0
            self._share_out()
        return not self._stop.cause

    async def _work(self, lane: _Lane, index: int) -> None:
        try:
            while not self._stop.cause:
                lane.at_work.add(index)
                await self._run(self._jobs.at(index))
                lane.at_work.remove(index)
                if not lane.unstarted or lane.running > lane.share:
                    break
                index = lane.take()
        finally:
            lane.running -= 1
        if not self._stop.cause:
            self._share_out()

    def _share_out(self) -> None:
        """Give each lane an equal share, and what one cannot use to the others."""
        needs = {lane: min(lane.most, lane.running + lane.unstarted) for lane in self._lanes}
        left, lanes = self.total, sorted(filter(needs.get, needs), key=needs.__getitem__)
        for done, lane in enumerate(lanes):
            lane.share = min(needs[lane], max(1, left // (len(lanes) - done)))
            left -= lane.share
            while lane.unstarted and lane.running < lane.share:
                lane.running += 1
                self._tasks.start_soon(self._work, lane, lane.take())
        if not lanes and (causes := list(self._halted.values())):
            self._stop.request(RunStopped(causes[0].reason, " ".join(map(str, causes))))


def _by_server(
    jobs: JobFile, wanted: bytearray, servers: Servers
) -> dict[Server | None, bytearray]:
    of_model = [servers.by_model.get(model) for model in jobs.model_numbers]
    if len(set(of_model)) == 1:
        return {of_model[0]: wanted.translate(_IS_SET)}
    lanes: dict[Server | None, bytearray] = defaultdict(lambda: bytearray(len(wanted)))
    for index, (is_wanted, number) in enumerate(zip(wanted, jobs.model_of, strict=True)):
        if is_wanted:
            lanes[of_model[number]][index] = 1
    return lanes
