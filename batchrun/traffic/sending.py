"""The senders that wait: for a turn at the gate, for the server, and before another try."""

import anyio
import msgspec

from batchrun.core.errors import JobFailed, RateLimited, TransientModelError
from batchrun.core.messages import Recorder, Reply
from batchrun.core.result import Reason
from batchrun.providers.request import Connection
from batchrun.traffic.exchange import Exchange, Sender
from batchrun.traffic.gate import Gate, backoff_s
from batchrun.traffic.servers import Server

_LONGEST_BACKOFF_S = 8.0


class Direct(msgspec.Struct, frozen=True, gc=False):
    connection: Connection

    async def send(self, exchange: Exchange) -> Reply:
        return await self.connection.send(exchange.wire.PATH, exchange.data, exchange.reader)


class Paced(msgspec.Struct, frozen=True, gc=False):
    """Waits for its turn, and charges only the request itself to the job's time."""

    inner: Sender
    server: Server

    async def send(self, exchange: Exchange) -> Reply:
        gate, error, is_answered = self.server.gate, None, False
        await gate.enter(exchange.ticket)
        try:
            await self.server.connection.open()
            with exchange.clock.running():
                reply = await self.inner.send(exchange)
            is_answered = self.server.has_succeeded = True
            return reply
        except TransientModelError as exc:
            error = exc
            raise
        except JobFailed as exc:
            is_answered = exc.reason is not Reason.TIMEOUT
            exc.text = exchange.reader.text
            raise
        finally:
            gate.leave(exchange.ticket, exchange.tokens, is_answered, error)


class Retried(msgspec.Struct, gc=False):
    inner: Sender
    gate: Gate
    record: Recorder
    allowed: int
    longest_wait_s: float
    retries: int = 0

    async def send(self, exchange: Exchange) -> Reply:
        failures = refusals = 0
        while True:
            try:
                return await self.inner.send(exchange)
            except TransientModelError as exc:
                error, text = exc, exchange.reader.text
            wait_s = 0.0
            if await self.gate.is_own_fault(exchange.ticket, error):
                if failures == self.allowed:
                    fix = "Check the server's log, then --resume."
                    message = f"{error} Gave up after {failures + 1} tries. {fix}"
                    raise JobFailed(Reason.SERVER_ERROR, message, text) from error
                asked_s = min(error.retry_after_s or 0, self.longest_wait_s)
                wait_s = max(asked_s, backoff_s(failures, _LONGEST_BACKOFF_S))
                failures += 1
            if isinstance(error, RateLimited):
                # The gate deals with a busy server. This is for one request refused over and over.
                wait_s = backoff_s(refusals - 2, _LONGEST_BACKOFF_S) if refusals > 1 else 0.0
                refusals += 1
            else:
                self.retries += 1
            self.record("retry", {"error": str(error), "text": text, "wait_s": round(wait_s, 3)})
            await anyio.sleep(wait_s)
            exchange.begin_try()
