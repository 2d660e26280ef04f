"""A run's dealings with the vendors: submitting the spool, and following each batch to its end.

Neither vendor takes an idempotency key. So a batch is in the ledger before it is sent, and one
whose reply was lost is sent again only when the vendor's own list has shown that it is not there.
That list is trusted `SETTLE_S` after the last byte went, and a vendor slower than that defeats it.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import anyio

from batchrun.core import jsontext
from batchrun.core.errors import RunStopped, TransientModelError, UsageError
from batchrun.core.job import Job
from batchrun.core.result import StopReason
from batchrun.core.stopping import Stop
from batchrun.llm.batches.anthropic import Anthropic
from batchrun.llm.batches.calls import Calls, Declined
from batchrun.llm.batches.collecting import MOST_OPEN, Collector, shorten_queue
from batchrun.llm.batches.costs import Allowance, batch_price
from batchrun.llm.batches.openai import OpenAI
from batchrun.llm.batches.queue import Queue
from batchrun.llm.batches.vendor import Batch, State, Upload, Vendor
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.metering import Budget
from batchrun.llm.prices import Price, find_price
from batchrun.llm.profiles import PROFILES
from batchrun.llm.servers import Servers
from batchrun.settings.sources import Config
from batchrun.store.folder import LEDGER

SETTLE_S = 300.0  # little beside a batch's hours, or its price
_UPLOAD_SETTLE_S = 10.0  # a file that is missed costs nothing
_INTERRUPTED_GRACE_S = 1.0
_ENVELOPE_BYTES = 200
VENDORS: dict[str, type[OpenAI | Anthropic]] = {"openai": OpenAI, "anthropic": Anthropic}

Say = Callable[[str], None]


class _Route(NamedTuple):
    calls: Calls
    vendor: Vendor


class BatchClient:
    def __init__(
        self, queue: Queue, servers: Servers, config: Config, budget: Budget, say: Say, warn: Say
    ) -> None:
        self.trouble: RunStopped | None = None  # why nothing more is submitted
        self.states: dict[str, State] = {}  # by the batch's name
        self._queue, self._servers, self._config = queue, servers, config
        self._budget, self._say, self._warn = budget, say, warn
        self._routes: dict[str, _Route] = {}
        self._losses = 0
        self._has_told_of_budget = False

    async def aclose(self) -> None:
        for route in self._routes.values():
            await route.calls.aclose()

    def most_bytes(self, model: str) -> int:
        """Of one request."""
        return VENDORS[self._servers.by_model[model].endpoint.family].most_bytes - _ENVELOPE_BYTES

    async def submit(self, in_flight: int) -> None:
        """Send as much of the spool as the budget and the account's queue allow."""
        queue, allowance = self._queue, Allowance(self._budget, in_flight)
        for earlier in queue.batches if allowance.is_limited else ():
            price = self._price(earlier)
            for guess, cap in queue.open_sizes(earlier):
                allowance.hold(guess, cap, price)
        for model, protocol in queue.spooled_kinds():
            while not self.trouble and (batch := self._cut(model, protocol, allowance)):
                self._budget.stop.check()
                await _unbroken(partial(self._send, batch), self._budget.stop)
                if not batch.id:
                    return
        if allowance.is_short and not queue.batches:
            self.trouble = self.trouble or allowance.exhausted(queue.count_spooled())
        elif allowance.is_short and not self._has_told_of_budget:
            self._has_told_of_budget = True
            self._warn(
                f"{queue.count_spooled():,} request(s) wait for a later batch, since the budget "
                "would not cover all if each met its cap. Lower --max-tokens, or raise the budget."
            )

    def _cut(self, model: str, protocol: str, allowance: Allowance) -> Batch | None:
        """The next batch of one kind, which is not yet in the ledger."""
        batch = Batch(
            name=os.urandom(10).hex(),
            address=self._servers.by_model[model].endpoint.address,
            model=model,
            protocol=protocol,
            requests=0,
            size_bytes=0,
        )
        vendor, price = self._route(batch).vendor, self._price(batch)
        room = vendor.most_requests
        if most_open := self._queue.fact(MOST_OPEN):
            room = min(room, most_open - sum(each.requests for each in self._queue.batches))
        for request in islice(self._queue.spooled(model, protocol), max(room, 0)):
            size = batch.size_bytes + len(vendor.entry(batch, batch.requests + 1, request.body))
            if size > vendor.most_bytes or not allowance.admits(request.guess, request.cap, price):
                break
            batch.requests, batch.size_bytes = batch.requests + 1, size
        return batch if batch.requests else None

    async def _send(self, batch: Batch) -> None:
        queue, (calls, vendor) = self._queue, self._route(batch)

        def entries() -> Iterator[bytes]:
            requests = islice(queue.spooled(batch.model, batch.protocol), batch.requests)
            return (vendor.entry(batch, n, each.body) for n, each in enumerate(requests, 1))

        def before_end() -> None:
            batch.sent_at = time.time()
            queue.save(batch)

        queue.intend(batch)
        self._say(f"Submitting {batch.requests:,} request(s) to {batch.address}.")
        upload = Upload(entries, batch.size_bytes, before_end)
        try:
            batch.handle, batch.sent_at = await vendor.prepare(batch, upload), None
            queue.save(batch)
            batch.id, self._losses = await vendor.create(batch, upload), 0
        except TransientModelError as exc:
            self._say(f"Looking for the submission, since it is in doubt. {exc}")
            self._losses += 1
            if batch.sent_at:
                batch.sent_at = time.time()
            if self._losses > self._config.settings.retries:
                self.trouble = calls.give_up(exc)
        except (Declined, RunStopped) as exc:  # so nothing was made
            is_full, batch.sent_at = isinstance(exc, Declined) and exc.is_queue_full, None
            self.trouble = (
                shorten_queue(queue, batch, str(exc)) if is_full else _refusal(exc, batch)
            )
        queue.save(batch)
        queue.unspool(batch)

    async def follow(self, batch: Batch, cancels: bool) -> list[int] | None:
        """Take *batch* as far as it can go now. If that is its end, returns its jobs' positions."""
        try:
            if batch.leftovers is None:
                if not batch.id and not await self._look_for(batch):
                    return None
                if batch.id and not await self._collect(batch, batch.id, cancels):
                    return None
        except Declined as exc:
            if not (cancels and exc.is_missing):
                raise _lost_track(exc, batch) from exc
            self._warn(f"{describe(batch)} is given up, since the server does not know it.")
        return self._queue.waiting(batch)

    async def close(self, batch: Batch) -> None:
        try:
            await self._route(batch).vendor.tidy(batch)
        except Declined as exc:
            self._warn(f"The files of {describe(batch)} were not deleted. {exc} Delete them there.")
        self._queue.forget(batch)

    async def _look_for(self, batch: Batch) -> bool:
        """Returns whether it is now known if the batch exists. If so, it has its id."""
        if batch.sent_at is None:
            return True
        vendor = self._route(batch).vendor
        settle_s = min(SETTLE_S, self._config.settings.outage_timeout)
        if batch.handle is None:
            settle_s = min(settle_s, _UPLOAD_SETTLE_S)
        if batch.suspects is None:
            # By the absolute value, a clock that was set back cannot make this wait for long.
            is_settled = abs(time.time() - batch.sent_at) >= settle_s
            batch.id, suspects = (None, []) if batch.handle is None else await vendor.find(batch)
        else:
            is_settled, suspects = True, batch.suspects
        left = []
        for suspect in suspects:
            if (is_ours := not batch.id and await self._is_ours(batch, suspect)) is None:
                left.append(suspect)
            elif is_ours:
                batch.id = suspect
        if batch.id or is_settled:
            batch.suspects = left
            self._queue.save(batch)
        return bool(batch.id) or (is_settled and not left)

    async def _is_ours(self, batch: Batch, suspect: str) -> bool | None:
        """None while only its results could tell."""
        if any(each.id == suspect for each in self._queue.batches):
            return False
        calls, vendor = self._route(batch)

        async def by_its_first(state: State) -> bool:
            async with contextlib.aclosing(vendor.answers(state)) as answers:
                async for first in answers:
                    return batch.line_of(first.custom_id) is not None
            raise TransientModelError("No result of the batch arrived.")

        try:
            if not (state := await vendor.state(suspect)).has_ended:
                return None
            return await calls.persist(partial(by_its_first, state), TransientModelError)
        except Declined as exc:
            if not exc.is_missing:
                raise
            return False

    async def _collect(self, batch: Batch, batch_id: str, cancels: bool) -> bool:
        """Returns whether it had ended."""
        calls, vendor = self._route(batch)
        self.states[batch.name] = state = await vendor.state(batch_id)
        if cancels and not batch.is_cancelled:
            try:
                if not state.has_ended and not state.phase.startswith("cancel"):
                    await vendor.cancel(batch_id)
            except Declined:
                if not (state := await vendor.state(batch_id)).has_ended:
                    raise
            batch.is_cancelled = True
            self._queue.save(batch)
        if state.has_ended:
            spent = self._budget.spent
            collector = Collector(batch, self._queue, calls.endpoint, self._price(batch), spent)
            await calls.persist(partial(collector.collect, vendor, state), TransientModelError)
            self.trouble = self.trouble or collector.trouble
        return state.has_ended

    def _route(self, batch: Batch) -> _Route:
        if (key := f"{batch.family} {batch.address}") not in self._routes:
            calls = Calls(endpoint_of(batch, self._servers), self._config, self._say)
            self._routes[key] = _Route(calls, VENDORS[batch.family](calls))
        return self._routes[key]

    def _price(self, batch: Batch) -> Price | None:
        if batch.model in self._servers.prices:
            return batch_price(self._servers.prices[batch.model])
        endpoint, rates = self._route(batch).calls.endpoint, self._config.settings.price
        return batch_price(find_price(batch.model, endpoint, rates, False))


def endpoint_of(batch: Batch, servers: Servers) -> Endpoint:
    """The run's own endpoint. The ledger alone is not trusted to say where a key goes."""
    for server in filter(None, (servers.by_model.get(batch.model), *servers.by_model.values())):
        if (server.endpoint.family, server.endpoint.address) == (batch.family, batch.address):
            return server.endpoint
    raise UsageError(
        f"This run has submitted {describe(batch)} for {batch.model} to {batch.address}, which no "
        f"selected job uses now. Resume with that model and address, or delete {LEDGER} from the "
        "run folder to give up all that was submitted. The rows stay."
    )


def describe(batch: Batch) -> str:
    return jsontext.shorten(batch.id, 80) if batch.id else "a batch whose id is not known yet"


def _refusal(error: Declined | RunStopped, batch: Batch) -> RunStopped:
    if isinstance(error, RunStopped):
        return error
    what = "has no batch API" if error.is_missing else "refused the batch"
    fix = "Check the address" if error.is_missing else "Correct that"
    message = f"{batch.address} {what}. {error} {fix}, or run without --batch."
    return RunStopped(StopReason.UNSUPPORTED, message)


def _lost_track(error: Declined, batch: Batch) -> RunStopped:
    fix = (
        "Use the key that submitted it" + ", or give it up with --batch --cancel" * error.is_missing
    )
    message = f"{batch.address} refused a call about {describe(batch)}. {error} {fix}."
    return RunStopped(StopReason.UNSUPPORTED, message)


async def _unbroken(submit: Callable[[], Awaitable[None]], stop: Stop) -> None:
    """A deadline lets a submission end. An interruption gives it a moment."""
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                while not stop.is_interrupted:
                    await anyio.sleep(0.05)
                await anyio.sleep(_INTERRUPTED_GRACE_S)
                tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            try:
                await submit()
            except RunStopped as exc:
                stop.request(exc)
            tasks.cancel_scope.cancel()
    stop.check()


_MAX_NAMED = 5
# These speak OpenAI's protocol, but do not have its routes for files and batches.
_WITHOUT = [PROFILES[name] for name in ("openrouter", "deepseek", "gemini")]


def require_batchable(jobs: Iterable[Job], servers: Servers) -> None:
    """Raise UsageError if some of *jobs* cannot, naming the first for each cause."""
    named, counts = dict[str, list[str]](), Counter[str]()
    for job in jobs:
        if not job.problem and (cause := _why_not(job, servers)):
            counts[cause] += 1
            if counts[cause] <= _MAX_NAMED:
                named.setdefault(cause, []).append(repr(jsontext.shorten(job.id, 60)))
    lines = []
    for cause, ids in named.items():
        more = f" and {counts[cause] - len(ids):,} more" if counts[cause] > len(ids) else ""
        lines.append(f"--batch cannot send the job(s) {', '.join(ids)}{more}: {cause}")
    if lines:
        raise UsageError("\n".join(lines))


def _why_not(job: Job, servers: Servers) -> str | None:
    endpoint = servers.by_model[job.query.model].endpoint
    if endpoint.family not in VENDORS or endpoint.profile in _WITHOUT:
        fix = "Use an openai: or anthropic: model, or run without --batch."
        return f"the server of {job.query.model} has no batch API. {fix}"
    if job.query.agent_command:
        return "an agent_command would wait up to a day for each reply. Run without --batch."
    if job.query.tools:
        return (
            "they have tools, as job lines do by default, and each call could wait a day. "
            'Pass --tools none and drop "tools" from the lines, or run without --batch.'
        )
    return None
