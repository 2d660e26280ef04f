"""A job's model in a batch run. It answers from the ledger, and spools what that cannot answer.

A job runs from its start each time that it has a new reply, and takes the same path each time.
"""

import hashlib
import json
from collections.abc import AsyncIterator, Callable

from msgspec.structs import asdict, replace

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed, Refused, RunStopped, TransientModelError
from batchrun.core.job import CAP_FIELDS, Job
from batchrun.core.messages import Finish, Recorder, Reply
from batchrun.core.result import Reason, Spent
from batchrun.core.stopping import Stop
from batchrun.core.threads import run_abandonable
from batchrun.llm import failures
from batchrun.llm.batches.costs import batch_price
from batchrun.llm.batches.queue import Collected, Spooled
from batchrun.llm.batches.vendor import NOT_RUN
from batchrun.llm.breaker import Tries
from batchrun.llm.exchange import Exchange
from batchrun.llm.fallbacks import Fallbacks, KnownFallbacks
from batchrun.llm.job_model import JobModel
from batchrun.llm.metering import Budget, Metered
from batchrun.llm.reading import Reader, ServerSaidError
from batchrun.llm.request import Request, Terms
from batchrun.llm.response_reader import ResponseReader
from batchrun.llm.sending import Traced
from batchrun.llm.servers import Servers


class Replay(JobModel):
    def __init__(
        self,
        job: Job,
        servers: Servers,
        budget: Budget,
        record: Recorder,
        *,
        spool: Callable[[Spooled], None],
        replies: list[Collected],
        most_bytes: int | None,
    ) -> None:
        """With no *most_bytes* for a request to spool, what the ledger lacks is asked live."""
        super().__init__(job, servers, budget, record)
        self._spool, self._replies, self._most_bytes = spool, replies, most_bytes
        # The fallbacks that other jobs have found since would change the path that this one took.
        self._fallbacks = Fallbacks(KnownFallbacks(), record)
        self._stored = _Stored()
        # The run paid for these replies when it collected them. Only the row has yet to.
        uncounted = Budget(Spent(), None, None, Stop())
        traced = Traced(self._stored, self._tracer)
        self._replayed = Metered(traced, uncounted, batch_price(self._price), self.usage)
        self._failures = 0

    @property
    def retries(self) -> int:
        return super().retries + self._failures

    async def _send(
        self, clock: Clock, request: Request, has_fallback: Callable[[Refused], bool]
    ) -> Reply:
        connection = self._server.replicas.all[0].connection
        exchange = Exchange(replace(request, stream=False), clock, Tries(), connection)
        step, cap, tries = _step_of(exchange), _cap_of(exchange), 0
        while found := next((each for each in self._replies if each.step == step), None):
            self._replies.remove(found)
            self._stored.reply, tries = found, tries + 1
            exchange.begin_try()
            try:
                reply = await self._replayed.send(exchange)
            except Refused as exc:
                has_fallback(exc)
                raise
            except TransientModelError as exc:
                self._note_failure(exc, tries, exchange.reader.text)
                continue
            except RunStopped as exc:  # which stopped the run that collected it
                self._record("retry", {"error": str(exc)})
                tries -= 1
                continue
            if reply.finish is not Finish.LENGTH or found.cap >= cap:
                return reply
            self._record("retry", {"error": f"The reply was cut at {found.cap} tokens."})
        if self._most_bytes is None:
            self._replies.clear()
            return await super()._send(clock, request, has_fallback)
        whole = (
            await run_abandonable(exchange.whole_body) if self._query.attached else exchange.body
        )
        body = jsontext.encode({name: value for name, value in whole.items() if name != "stream"})
        if len(body) > self._most_bytes:
            message = f"A request of {len(body):,} bytes does not fit in a batch. Shorten the job."
            raise JobFailed(Reason.BAD_REQUEST, message)
        guess = exchange.ticket.guess
        self._spool(Spooled(self._query.model, exchange.protocol, step, cap, guess, body))
        # This ends the attempt as any failure does, also on a cluster. Its row is not written.
        raise JobFailed(Reason.BAD_REQUEST, "The request waits for its batch.")

    def _note_failure(self, error: TransientModelError, tries: int, text: str) -> None:
        if tries > self._server.retries:
            message = f"{error} Gave up after {tries} tries. Run it again with --resume."
            raise JobFailed(Reason.SERVER_ERROR, message, text) from error
        self._failures += 1
        self._record("retry", {"error": str(error), "text": text, "wait_s": 0.0})


class _Stored:
    """A sender whose reply has come already."""

    reply: Collected

    async def send(self, exchange: Exchange) -> Reply:
        return await _read(self.reply.status, self.reply.body, exchange.reader, exchange.data)


async def _read(status: int, body: bytes | None, reader: Reader, asked: bytes) -> Reply:
    """Return or raise what a connection would have."""
    if status == NOT_RUN or body is None:
        raise TransientModelError("The batch ended before the request had run.")
    endpoint = reader.request.endpoint
    if status != 200:
        reader.salvage_usage(said := json.loads(body))
        raise failures.classify(status, said, {}, endpoint, asked)
    try:
        with ResponseReader(reader, "application/json") as receiving:
            await receiving.read(_as_chunks(body))
            return await receiving.reply()
    except ServerSaidError as exc:
        raise failures.classify(200, exc.body, {}, endpoint, asked) from exc


async def _as_chunks(body: bytes) -> AsyncIterator[bytes]:
    yield body


def _step_of(exchange: Exchange) -> str:
    """Which of a job's requests this is.

    Not a digest of the body, or a new cap or a new version of batchrun would pay for it again.
    """
    request = exchange.request
    said = [item.text if isinstance(item, Reply) else 0 for item in request.conversation.history]
    terms = {
        name: sorted(value) if isinstance(value, frozenset) else value
        for name, value in asdict(request.terms).items()
        if value != getattr(Terms(), name)
    }
    known_by = jsontext.encode([exchange.protocol, said, terms, request.schema_refusals])
    return hashlib.sha256(known_by).hexdigest()[:16]


def _cap_of(exchange: Exchange) -> int:
    """The most tokens that the reply may have, over all its choices."""

    def given(*names: str) -> int | None:
        values = map(exchange.body.get, names)
        return next((value for value in values if type(value) is int and 0 < value < 2**31), None)

    return (given(*CAP_FIELDS) or exchange.ticket.max_tokens) * (given("n") or 1)
