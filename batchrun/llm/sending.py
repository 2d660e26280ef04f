"""The senders that a request passes in turn: retried, paced, timed, traced and sent."""

import time
from collections import Counter
from functools import partial

import anyio
import msgspec

from batchrun.core.clock import Clock
from batchrun.core.errors import (
    JobFailed,
    RateLimited,
    Refused,
    RunStopped,
    TransientModelError,
)
from batchrun.core.job import Query
from batchrun.core.messages import Conversation, Finish, Json, Recorder, Reply
from batchrun.core.request_log import RequestLog
from batchrun.core.result import Reason, StopReason
from batchrun.core.stopping import Stop
from batchrun.llm.breaker import Failure, HealthCheck
from batchrun.llm.exchange import Exchange, Sender
from batchrun.llm.gate import Gate
from batchrun.llm.metering import Budget
from batchrun.llm.prices import Price

_LONGEST_WARMUP_S = 30.0
_MOST_WARMUP_FAILURES = 5


class Tracer:
    """Records each try's request, and the reply that the turn is given."""

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._log: RequestLog | None = None
        self._took_s = 0.0

    async def send(self, inner: Sender, exchange: Exchange) -> Reply:
        request, started = exchange.request, time.monotonic()
        if self._log is None or self._log.protocol != exchange.protocol:
            field = exchange.wire.HISTORY_FIELD
            self._log = RequestLog(exchange.protocol, field, request.query.system)
        self._record("request", self._log.describe(exchange.body, request.conversation.system))
        reply = await inner.send(exchange)
        self._took_s = round(time.monotonic() - started, 4)
        return reply

    def replied(self, reply: Reply, query: Query, conversation: Conversation, clock: Clock) -> None:
        event: Json = {
            "text": reply.text,
            "thinking": reply.thinking,
            "tool_calls": reply.tool_calls,
            "finish_reason": reply.finish_reason,
            "usage": reply.usage,
            "context_tokens": reply.context_tokens,
            "duration_s": self._took_s,
        }
        if not conversation.outside:  # whose answer is what the agent prints
            if reply.finish is not Finish.STOP:
                event["finish"] = reply.finish
            if reply.warnings:
                event["warnings"] = reply.warnings
            if _may_be_sent_back(reply, query):
                event |= {"echo": reply.echo, "used_s": clock.used_s}
            if reply.original:
                event["original"] = msgspec.Raw(reply.original)
            if query.batch_line:  # the shape that an export gives the reply
                event["batch_line"] = query.batch_line.protocol
        self._record("response", event)


def _may_be_sent_back(reply: Reply, query: Query) -> bool:
    if reply.tool_calls or reply.finish is Finish.PAUSE or query.follow_ups:
        return True
    # To be corrected: for its schema, or as a call that is written as text.
    return query.schema is not None or any(name in reply.text for name in query.tools)


class Traced(msgspec.Struct, frozen=True):
    inner: Sender
    tracer: Tracer

    async def send(self, exchange: Exchange) -> Reply:
        return await self.tracer.send(self.inner, exchange)


class Direct:
    async def send(self, exchange: Exchange) -> Reply:
        return await exchange.connection.send(exchange.wire.PATH, exchange.data, exchange.reader)


class Timed(msgspec.Struct, frozen=True):
    """Charges only the request itself to the job's time."""

    inner: Sender

    async def send(self, exchange: Exchange) -> Reply:
        await exchange.connection.open()
        with exchange.clock.running():
            return await self.inner.send(exchange)


class Paced(msgspec.Struct, frozen=True):
    """Waits for its turn."""

    inner: Sender
    gate: Gate
    budget: Budget
    price: Price | None
    hears_limits: bool

    async def send(self, exchange: Exchange) -> Reply:
        ticket = exchange.ticket
        await self.gate.enter(ticket)
        exchange.tokens = 0
        if self.hears_limits:
            exchange.reader.on_headers = partial(self.gate.hear, ticket)
        try:
            await self.budget.reserve(ticket, ticket.guess, ticket.max_tokens, self.price)
            return await self.inner.send(exchange)
        finally:
            self.budget.release(ticket)
            self.gate.leave(ticket, exchange.tokens)


class Warmup:
    """Lets one request of a kind go alone, until its reply begins. If it fails, another does."""

    def __init__(self) -> None:
        self._firsts: dict[object, tuple[Exchange, anyio.Event] | None] = {}  # None once warm
        self._failures: Counter[object] = Counter()

    async def send(self, kind: object, exchange: Exchange, inner: Sender) -> Reply:
        if self._firsts.get(kind):
            with anyio.move_on_after(_LONGEST_WARMUP_S):
                while (first := self._firsts.get(kind)) and not first[0].reader.written:
                    with anyio.move_on_after(0.05):
                        await first[1].wait()
        if kind in self._firsts:
            self._firsts[kind] = None
            return await inner.send(exchange)
        self._firsts[kind] = exchange, (has_ended := anyio.Event())
        try:
            reply = await inner.send(exchange)
            self._firsts[kind] = None
            return reply
        finally:
            if self._firsts[kind]:
                self._failures[kind] += 1
                if self._failures[kind] <= _MOST_WARMUP_FAILURES:
                    del self._firsts[kind]  # so the next to wake goes first
                else:
                    self._firsts[kind] = None
            has_ended.set()


class Warmed(msgspec.Struct, frozen=True):
    inner: Sender
    warmup: Warmup
    kind: object

    async def send(self, exchange: Exchange) -> Reply:
        return await self.warmup.send(self.kind, exchange, self.inner)


class Retried:
    """Tries until the request is answered, or the breaker says that it is not to be."""

    def __init__(self, inner: Sender, gate: Gate, stop: Stop, record: Recorder, index: int) -> None:
        """*index* is the job's."""
        self.retries = 0
        self._inner, self._gate, self._stop = inner, gate, stop
        self._record, self._index = record, index

    async def send(self, exchange: Exchange, check: HealthCheck) -> Reply:
        try:
            return await self._send(exchange, check)
        except RunStopped as exc:
            # The job waits while other endpoints have work, and is then left pending.
            is_the_runs = self._stop.cause or exc.reason is StopReason.BUDGET
            if not is_the_runs and self._gate.shut(self._index, exc):
                await anyio.sleep_forever()
            raise

    async def _send(self, exchange: Exchange, check: HealthCheck) -> Reply:
        while True:
            left_s = exchange.clock.left_s
            try:
                reply = await self._inner.send(exchange)
            except (TransientModelError, Refused) as exc:
                if isinstance(exc, Refused) and exchange.has_fallback(exc):
                    raise
                if not await self._wait_for_another_try(exchange, exc, check):
                    exchange.clock.left_s = left_s  # the server's trouble is not the job's time
            except JobFailed as exc:
                exc.text = exchange.reader.text
                if exc.reason is not Reason.TIMEOUT:
                    self._gate.answered(exchange.ticket, ends_turn=False)
                raise
            else:
                self._gate.answered(exchange.ticket, ends_turn=not reply.tool_calls)
                return reply

    async def _wait_for_another_try(
        self, exchange: Exchange, error: Failure, check: HealthCheck
    ) -> bool:
        """Returns whether the try that failed has used a retry."""
        tries, text = exchange.ticket.tries, exchange.reader.text
        exchange.begin_try()
        self._gate.slow_down(error)
        try:
            retry = await self._gate.breaker.after(tries, error, check)
            self._stop.check()
        except BaseException:
            self._record("retry", {"error": str(error), "text": text})
            raise
        if retry is None and isinstance(error, Refused):
            raise error
        if retry is None:
            count = "1 try" if tries.count == 1 else f"{tries.count} tries"
            message = f"{error} Gave up after {count}. Check the server's log, then --resume."
            raise JobFailed(Reason.SERVER_ERROR, message, text) from error
        self.retries += not isinstance(error, RateLimited)
        self._record("retry", {"error": str(error), "text": text, "wait_s": round(retry.wait_s, 3)})
        await anyio.sleep(retry.wait_s)
        return retry.is_charged
