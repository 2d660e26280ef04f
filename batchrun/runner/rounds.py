"""A run by batch. Jobs take their usual path, as far as the replies collected so far reach.

A job that needs one more is put off, and leaves no row and no trace. Its request is submitted, and
when that batch has ended the job starts again. So a correction or a retry is just a later round.
"""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import anyio.lowlevel
import anyio.to_thread
from msgspec.structs import replace

from batchrun.core.errors import RunStopped
from batchrun.core.job import Job
from batchrun.core.messages import Json
from batchrun.core.result import StopReason
from batchrun.llm.batches.client import BatchClient, describe, endpoint_of
from batchrun.llm.batches.queue import Queue, Spooled
from batchrun.llm.batches.replay import Replay
from batchrun.llm.metering import Budget
from batchrun.runner.earlier import BY_BATCH
from batchrun.runner.invocation import Invocation
from batchrun.runner.job_runner import JobRunner, Writer
from batchrun.runner.plan import Plan
from batchrun.runner.preflight import Prepared
from batchrun.store.folder import RunFolder
from batchrun.store.records import Record
from batchrun.store.writer import RunWriter

FIRST_POLL_S = 0.25
_LONGEST_POLL_S = 60.0
_LOOKING_POLL_S = 2.0
_LONGEST_LOOK_S = 15.0  # for a batch in doubt, by a run that is not to wait
_POLL_GROWTH = 1.3


class Rounds:
    def __init__(
        self, invocation: Invocation, prepared: Prepared, folder: RunFolder, plan: Plan
    ) -> None:
        """This blocks."""
        self._invocation, self._prepared, self._folder = invocation, prepared, folder
        self._settings = invocation.config.settings
        self._told = ""
        self.queue = Queue(plan.lookup.ledger)
        try:
            for batch in self.queue.batches:
                endpoint_of(batch, prepared.servers)
        except BaseException:
            self.queue.close()
            raise

    async def work_through(
        self, work: Callable[[bytearray], Awaitable[None]], wanted: bytearray, budget: Budget
    ) -> None:
        """*work* is given each round's jobs, and passes them to `run`."""
        observer, servers = self._invocation.observer, self._prepared.servers
        config, stop = self._invocation.config, self._invocation.stop
        self._client = BatchClient(
            self.queue, servers, config, budget, observer.status, observer.warn
        )
        try:
            await self._rounds(work, wanted)
        except RunStopped as exc:
            stop.request(exc)
        finally:
            with anyio.CancelScope(shield=True):
                await self._client.aclose()

    async def run(
        self,
        runner: JobRunner,
        writer: RunWriter,
        job: Job,
        record: Record,
    ) -> None:
        settings, replies = self._settings, await writer.between_writes(self.queue.replies, record)
        is_answered = record.answer and record.answer.has_ended
        if job.problem or job.keeps or is_answered or not (replies or settings.batch):
            return await runner.run(job, record)
        if replies:  # whose cost is counted again as they are read
            record.answer = None
        draft = _Draft(writer)
        model = partial(
            Replay,
            spool=partial(draft.defer, self.queue, record),
            replies=replies,
            most_bytes=self._client.most_bytes(job.query.model) if settings.batch else None,
        )
        if not settings.batch:  # so it cannot be put off
            draft.release()
        generation = replace(runner.generation, new_model=model, cannot_go_on=BY_BATCH)
        await replace(runner, writer=draft, generation=generation).run(job, record)
        if draft.is_deferred and generation.may_keep_files(job):
            await anyio.to_thread.run_sync(self._folder.forget_kept, record.place.name)
        return None

    def with_what_is_open(self, cause: RunStopped | None) -> RunStopped | None:
        """Tell of the batches that outlive this invocation: in *cause*, or else in a warning."""
        batches = [batch for batch in self.queue.batches if batch.leftovers is None]
        if not batches:
            return cause
        names = ", ".join(map(describe, batches[:3])) + ", ..." * (len(batches) > 3)
        requests = sum(batch.requests for batch in batches)
        told = f"{requests:,} request(s) stay with the vendor, in {names}."
        if cause is None:
            self._invocation.observer.warn(f"{told} --resume collects them.")
        return cause and RunStopped(cause.reason, f"{cause} {told}", cause.signal)

    async def _rounds(
        self, work: Callable[[bytearray], Awaitable[None]], wanted: bytearray
    ) -> None:
        queue, client, settings = self.queue, self._client, self._settings
        if unwanted := sum(at is None or not wanted[at] for at in queue.positions()):
            self._invocation.observer.warn(
                f"{unwanted:,} submitted request(s) are of jobs that were since edited, removed or "
                f"not selected. Their replies are kept in {self._folder.path}, and used if "
                "--resume runs those jobs again."
            )
        unsent = bytearray(wanted)
        for batch in queue.batches:
            for position in queue.waiting(batch):
                unsent[position] = 0
        ready: bytearray | None = unsent
        while ready is not None:
            await work(ready)
            self._invocation.stop.check()
            if not settings.cancel:
                await client.submit(self._prepared.concurrency)
            ready = await self._wait_for_an_end(wanted)
        if queue.batches and not client.trouble:
            raise RunStopped(StopReason.BATCH_OPEN, "The batch has not ended yet.")
        if settings.cancel:
            raise RunStopped(StopReason.INTERRUPTED, "The batch was given up (--cancel).")
        if client.trouble:
            raise client.trouble

    async def _wait_for_an_end(self, wanted: bytearray) -> bytearray | None:
        """The jobs of the next batches to end, or None if there is nothing to wait for."""
        queue, client, wait_s = self.queue, self._client, FIRST_POLL_S
        began = anyio.current_time()
        while queue.batches:
            ready = None
            for batch in list(queue.batches):
                if (positions := await client.follow(batch, self._settings.cancel)) is not None:
                    ready = ready or bytearray(len(wanted))
                    for position in positions:
                        ready[position] = wanted[position]
                    await client.close(batch)
            if ready is not None:
                return ready
            self._tell_counts()
            is_looking = any(not b.id and b.suspects is None for b in queue.batches)
            may_leave = not is_looking or anyio.current_time() > began + _LONGEST_LOOK_S
            if may_leave and (client.trouble or not self._settings.wait):
                break
            await anyio.sleep(min(wait_s, _LOOKING_POLL_S) if is_looking else wait_s)
            wait_s = min(wait_s * _POLL_GROWTH, _LONGEST_POLL_S)
        return None

    def _tell_counts(self) -> None:
        batches = self.queue.batches
        states = [state for batch in batches if (state := self._client.states.get(batch.name))]
        phases = ", ".join(sorted({state.phase[:20] for state in states})) or "not yet found"
        told = (
            f"Batch {phases}: {sum(state.succeeded for state in states):,} of "
            f"{sum(batch.requests for batch in batches):,} done, "
            f"{sum(state.failed for state in states):,} failed"
        )
        if told != self._told:
            self._invocation.observer.status(told)
        self._told = told


class _Draft:
    """Holds a job's trace back until the job has all its replies, and drops it otherwise."""

    def __init__(self, writer: Writer) -> None:
        self.is_deferred = False
        self._writer = writer
        self._events: list[tuple[str, str, Json]] | None = []

    def defer(self, queue: Queue, record: Record, request: Spooled) -> None:
        queue.spool(record, request)
        self.is_deferred = True

    def release(self) -> None:
        events, self._events = self._events, None
        for event in events or ():
            self._writer.add_event(*event)

    def add_event(self, name: str, kind: str, fields: Json) -> None:
        if self._events is None:
            self._writer.add_event(name, kind, fields)
        else:
            self._events.append((name, kind, fields))

    def add_answer(self, record: Record) -> None:
        if not self.is_deferred and record.answer and record.answer.has_ended:
            self.release()
        if self._is_open:
            self._writer.add_answer(record)

    def add_score(self, record: Record) -> None:
        if self._is_open:
            self._writer.add_score(record)

    def add_row(self, record: Record) -> None:
        if self._is_open:
            self._writer.add_row(record)

    async def written(self) -> None:
        await (self._writer.written() if self._is_open else anyio.lowlevel.checkpoint())

    async def traced(self, name: str) -> None:
        raise AssertionError("a turn by batch is not resumed from its trace")

    @property
    def _is_open(self) -> bool:
        return self._events is None and not self.is_deferred
