"""A job's model: every request paced, counted, traced and retried, whatever the provider."""

import time

import anyio
from msgspec.structs import replace

from batchrun.core import jsontext, modelname
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed, RateLimited, TransientModelError
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Json, Recorder, Reply, Usage
from batchrun.core.request_log import RequestLog
from batchrun.core.result import Reason, Spent
from batchrun.core.stopping import Stop
from batchrun.providers.base import Request
from batchrun.providers.protocols.registry import PROTOCOLS, build_body
from batchrun.settings.declarations import Settings
from batchrun.traffic.costs import check_budget
from batchrun.traffic.gate import Ticket, backoff_s
from batchrun.traffic.servers import Servers

_LONGEST_BACKOFF_S = 8.0


class JobModel:
    def __init__(
        self,
        job: Job,
        servers: Servers,
        settings: Settings,
        spent: Spent,
        stop: Stop,
        record: Recorder,
    ) -> None:
        self.usage = Usage()
        self.retries = 0
        self._job = job
        self._server = servers.by_model[job.model]
        self._price = servers.prices[job.model]
        self._settings = settings
        self._spent = spent
        self._stop = stop
        self._record = record
        self._protocol = self._server.endpoint.protocol(job)
        self._wire = PROTOCOLS[self._protocol]
        self._log = RequestLog(self._protocol, self._wire.HISTORY_FIELD, job.system)

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        job, server = self._job, self._server
        name = modelname.split(job.model)[1]
        request = Request(job, conversation, name, server.endpoint, self._settings.stream)
        if request.enforces_schema and not job.batch_line:
            # Servers each enforce their own subset of JSON Schema. The answer is checked here
            # anyway, so a refused schema is simply left out.
            key = (name, jsontext.encode(conversation.schema))
            if key not in server.refused_schemas:
                try:
                    return await self._send_until_answered(request, clock)
                except JobFailed as exc:
                    if exc.reason is not Reason.BAD_REQUEST:
                        raise
                    self._record("retry", {"error": str(exc), "without": "constrained output"})
            request = replace(request, conversation=replace(conversation, schema=None))
            reply = await self._send_until_answered(request, clock)
            server.refused_schemas.add(key)
            return reply
        try:
            return await self._send_until_answered(request, clock)
        except JobFailed as exc:
            server.note_refusal(exc)
            raise

    async def _send_until_answered(self, request: Request, clock: Clock) -> Reply:
        body = build_body(self._protocol, request)
        data = jsontext.encode(body)
        ticket = Ticket(len(data), self._job.limits.max_tokens)
        failures = refusals = 0
        while True:
            outcome, text = await self._send(request, body, data, ticket, clock)
            if isinstance(outcome, Reply):
                return outcome
            wait_s = 0.0
            if await self._server.gate.is_own_fault(ticket, outcome):
                if failures == self._settings.retries:
                    fix = "Check the server's log, then --resume."
                    message = f"{outcome} Gave up after {failures + 1} tries. {fix}"
                    raise JobFailed(Reason.SERVER_ERROR, message, text) from outcome
                asked_s = min(outcome.retry_after_s or 0, self._settings.outage_timeout)
                wait_s = max(asked_s, backoff_s(failures, _LONGEST_BACKOFF_S))
                failures += 1
            if isinstance(outcome, RateLimited):
                # The gate deals with a busy server. This is for one request refused over and over.
                wait_s = backoff_s(refusals - 2, _LONGEST_BACKOFF_S) if refusals > 1 else 0.0
                refusals += 1
            else:
                self.retries += 1
            self._record("retry", {"error": str(outcome), "text": text, "wait_s": round(wait_s, 3)})
            await anyio.sleep(wait_s)

    async def _send(
        self, request: Request, body: Json, data: bytes, ticket: Ticket, clock: Clock
    ) -> tuple[Reply | TransientModelError, str]:
        """One try. Returns its reply or passing error, and the text that had come."""
        server, reader = self._server, self._wire.reader(request)
        self._check_may_send()
        await server.gate.enter(ticket)
        reply, error, is_answered = None, None, False
        try:
            self._check_may_send()
            await server.connection.open()
            started = time.monotonic()
            with clock.running():
                self._record("request", self._log.describe(body, request.conversation.system))
                reply = await server.connection.send(self._wire.PATH, data, reader)
            is_answered = server.has_succeeded = True
        except TransientModelError as exc:
            error = exc
            return exc, reader.text
        except JobFailed as exc:
            is_answered = exc.reason is not Reason.TIMEOUT
            exc.text = reader.text
            raise
        finally:
            # A reply that broke off may still have been paid for.
            tokens = self._count(reply.usage if reply else reader.usage, ticket, reply)
            server.gate.leave(ticket, tokens, is_answered, error)
        self._record("response", _describe(reply, time.monotonic() - started))
        return reply, reply.text

    def _check_may_send(self) -> None:
        self._stop.check()
        check_budget(self._spent, self._settings)

    def _count(self, usage: Usage, ticket: Ticket, reply: Reply | None) -> int:
        counted = usage
        if usage.input_tokens is None and usage.output_tokens is None:
            if reply is None:
                return 0
            # The row says unknown, but budgets and --tpm must still hold, so they go by size.
            counted = Usage(ticket.guess, (len(reply.text) + len(reply.thinking)) // 4 + 1)
        cost = usage.cost_usd
        if cost is None and self._price:
            cost = self._price(counted)
            usage.cost_usd = cost if counted is usage else None
        self.usage.add(usage)
        self._spent.tokens += counted.tokens
        self._spent.usd += cost or 0.0
        return counted.tokens


def _describe(reply: Reply, duration_s: float) -> Json:
    return {
        "text": reply.text,
        "thinking": reply.thinking,
        "tool_calls": reply.tool_calls,
        "finish_reason": reply.finish_reason,
        "usage": reply.usage,
        "context_tokens": reply.context_tokens,
        "duration_s": round(duration_s, 4),
    }
