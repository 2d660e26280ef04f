"""A job's model: its conversation made a request, which passes through each sender in turn."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from batchrun.core import modelname
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed, Refused, TransientModelError
from batchrun.core.job import CAP_FIELDS, Job
from batchrun.core.messages import Conversation, Recorder, Reply, Usage, text_of
from batchrun.core.pictures import without_pictures
from batchrun.core.result import Reason
from batchrun.core.threads import run_abandonable
from batchrun.llm.breaker import Failure, Tries
from batchrun.llm.exchange import Exchange, Sender
from batchrun.llm.fallbacks import Fallbacks
from batchrun.llm.metering import Budget, Metered
from batchrun.llm.profiles import PROFILES
from batchrun.llm.protocols.registry import under_its_line
from batchrun.llm.replicas import Routed
from batchrun.llm.request import Request
from batchrun.llm.sending import Direct, Paced, Retried, Timed, Traced, Tracer, Warmed
from batchrun.llm.servers import Servers
from batchrun.llm.vision import UNSURE

_HEALTH_CHECK_S = 60.0
_BLIND = "The model did not take a tool's pictures, so it got only the text."


class JobModel:
    def __init__(self, job: Job, servers: Servers, budget: Budget, record: Recorder) -> None:
        self.usage = Usage()
        self._query = under_its_line(job.query)
        self._is_blind = modelname.endpoint_of(job.query.model) == "local"  # to tools' pictures
        self._server = server = servers.by_model[job.query.model]
        self.address = server.endpoint.address or None  # where it was last answered
        self._fallbacks = Fallbacks(server.known_fallbacks, record)
        self._budget, self._record, self._price = budget, record, servers.prices[job.query.model]
        self._tracer = Tracer(record)
        sender = self._one_try(Traced(Direct(), self._tracer), record)
        if shared := job.query.shared_start:  # which the others then find in the cache
            sender = Warmed(sender, server.warmup, shared.key)
        if server.endpoint.profile.announces_limits:
            sender = Warmed(sender, server.warmup, job.query.model)
        self._retried = Retried(sender, server.gate, budget.stop, record, job.index)

    @property
    def retries(self) -> int:
        return self._retried.retries

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        ask = self._ask_with_pictures if conversation.has_pictures else self._ask
        try:
            reply = await ask(conversation, clock)
        except JobFailed as exc:
            if said := exc.http_error or getattr(exc.__cause__, "http_error", None):
                self._record("http_error", said)
            raise
        self._tracer.replied(reply, self._query, conversation, clock)
        return reply

    async def _ask_with_pictures(self, conversation: Conversation, clock: Clock) -> Reply:
        if not self._is_blind:
            try:
                return await self._ask(conversation, clock)
            except JobFailed as exc:
                if exc.reason is not Reason.BAD_REQUEST:
                    raise
                self._is_blind = True
                self._record("retry", {"error": str(exc)})
        history = without_pictures(conversation.history)
        reply = await self._ask(replace(conversation, history=history), clock)
        return replace(reply, warnings=(*reply.warnings, _BLIND))

    async def _ask(self, conversation: Conversation, clock: Clock) -> Reply:
        query, server = self._query, self._server
        name = modelname.split(query.model)[1]
        request = Request(query, conversation, name, server.endpoint, server.stream)
        if conversation.outside:
            request = as_the_agent_asks(request)
        return await self._fallbacks.reply(request, partial(self._send, clock))

    async def _send(
        self, clock: Clock, request: Request, has_fallback: Callable[[Refused], bool]
    ) -> Reply:
        is_later_step = len(request.conversation.history) > len(self._query.messages)
        exchange = Exchange(
            request, clock, Tries(is_later_step), self._server.replicas.all[0].connection
        )
        exchange.has_fallback = has_fallback
        has_files = self._query.attached or request.conversation.has_pictures
        reply = await (self._send_attached if has_files else self._deliver)(exchange)
        for replica in self._server.replicas.all[1:] and self._server.replicas.all:
            if replica.connection is exchange.connection:
                self.address = replica.endpoint.address
        if exchange.reader.is_from_ollama:
            _require_whole_prompt(exchange, reply)
        if not reply.tool_calls:
            self._server.health.note_worked(request)
        return reply

    async def _send_attached(self, exchange: Exchange) -> Reply:
        confirm = partial(self._server.vision.confirm, exchange.request.model)
        is_sure = exchange.protocol != "ollama" or await confirm(exchange.connection)
        await run_abandonable(exchange.load_attachments)
        reply = await self._deliver(exchange)
        is_sure = is_sure and not exchange.reader.is_from_ollama
        if is_sure or await confirm(exchange.connection):  # the server may have been down
            return reply
        return replace(reply, warnings=(*reply.warnings, UNSURE))

    def _one_try(self, sender: Sender, record: Recorder) -> Sender:
        server = self._server
        sender = Timed(Metered(sender, self._budget, self._price, self.usage))
        if has_replicas := len(server.replicas.all) > 1:  # each with limits of its own
            sender = Routed(sender, server.replicas, record)
        # The gate comes first, since which replica has room is known only after the wait.
        return Paced(sender, server.gate, self._budget, self._price, not has_replicas)

    async def _deliver(self, exchange: Exchange) -> Reply:
        return await self._retried.send(exchange, partial(self._check_health, exchange))

    async def _check_health(self, failed: Exchange) -> Failure | None:
        """The job pays for it, but it is no part of the job's conversation or time."""
        request = self._server.health.after(failed.request)
        check = Exchange(request, Clock(_HEALTH_CHECK_S), Tries(), failed.connection)
        error: Failure | None = None
        try:
            await self._one_try(Direct(), lambda kind, fields: None).send(check)
        except (TransientModelError, Refused) as exc:
            self._server.gate.slow_down(error := exc)
        except JobFailed as exc:
            if exc.reason is Reason.TIMEOUT and not check.reader.written:
                error = TransientModelError(f"There was no reply within {_HEALTH_CHECK_S:g} s.")
        self._record("control", {"error": error and str(error)})
        return error


def _require_whole_prompt(exchange: Exchange, reply: Reply) -> None:
    """Ollama drops what does not fit, and says nothing. But a word takes at least one token."""
    texts = (text_of(message.get("content")) for message in exchange.body["messages"])
    if 0 < (read := reply.usage.input_tokens or 0) < sum(len(text.split()) for text in texts):
        raise JobFailed(
            Reason.CONTEXT_OVERFLOW,
            f"Ollama cut the prompt to {read} tokens. Use ollama:NAME, and raise --num-ctx.",
        )


_NAMES = {"chat": "chat completions", "responses": "Responses", "anthropic": "Anthropic Messages"}


def as_the_agent_asks(request: Request) -> Request:
    """Raises JobFailed if the job's endpoint speaks another protocol."""
    query, line = request.query, request.conversation.outside
    assert line
    cap = next(filter(None, map(line.body.get, CAP_FIELDS)), query.max_tokens)
    sampling = {k: line.body[k] for k in ("temperature", "seed") if line.body.get(k) is not None}
    messages = [each for each in request.conversation.history if isinstance(each, dict)]
    asking = replace(query, batch_line=line, messages=messages, max_tokens=cap, **sampling)
    # Of the user's own endpoints, we know only the protocol that they are declared with.
    is_built_in = modelname.endpoint_of(query.model) in PROFILES
    spoken = request.endpoint.protocol(asking if is_built_in else query)
    if spoken == line.protocol:
        return replace(request, query=under_its_line(asking), stream=bool(line.body.get("stream")))
    if spoken in _NAMES or line.protocol != "chat":
        raise JobFailed(
            Reason.BAD_REQUEST,
            f"The agent speaks {_NAMES[line.protocol]}, and {query.model} is asked over "
            f"{_NAMES.get(spoken, _NAMES['chat'])}. Set the agent to that, or change the model.",
        )
    if not messages:
        message = (
            f"The agent's messages cannot be translated for {query.model}. Use an openai: model."
        )
        raise JobFailed(Reason.BAD_REQUEST, message)
    return replace(request, query=asking)
