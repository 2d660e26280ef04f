"""A job's model: its conversation made a request, which passes through each sender in turn."""

from msgspec.structs import replace

from batchrun.core import jsontext, modelname
from batchrun.core.clock import Clock
from batchrun.core.errors import JobFailed
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Recorder, Reply, Usage
from batchrun.core.result import Reason
from batchrun.providers.request import Request
from batchrun.traffic.exchange import Exchange, Sender
from batchrun.traffic.metering import Budget, Metered
from batchrun.traffic.sending import Direct, Paced, Retried
from batchrun.traffic.servers import Servers
from batchrun.traffic.tracing import Traced


class JobModel:
    def __init__(self, job: Job, servers: Servers, budget: Budget, record: Recorder) -> None:
        self.usage = Usage()
        self._job = job
        self._record = record
        self._server = server = servers.by_model[job.model]
        sender: Sender = Traced(Direct(server.connection), record)
        sender = Paced(Metered(sender, budget, servers.prices[job.model], self.usage), server)
        rules = server.rules
        self._sender = Retried(sender, server.gate, record, rules.retries, rules.outage_timeout_s)

    @property
    def retries(self) -> int:
        return self._sender.retries

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        job, server = self._job, self._server
        name = modelname.split(job.model)[1]
        request = Request(job, conversation, name, server.endpoint, server.rules.stream)
        if request.enforces_schema and not job.batch_line:
            return await self._with_or_without_schema(request, clock)
        try:
            return await self._sender.send(Exchange(request, clock))
        except JobFailed as exc:
            server.note_refusal(exc)
            raise

    async def _with_or_without_schema(self, request: Request, clock: Clock) -> Reply:
        """Servers each enforce their own subset of JSON Schema. The answer is checked here
        anyway, so a refused schema is simply left out."""
        key = (request.model, jsontext.encode(request.conversation.schema))
        if key not in self._server.refused_schemas:
            try:
                return await self._sender.send(Exchange(request, clock))
            except JobFailed as exc:
                if exc.reason is not Reason.BAD_REQUEST:
                    raise
                self._record("retry", {"error": str(exc), "without": "constrained output"})
        request = replace(request, conversation=replace(request.conversation, schema=None))
        reply = await self._sender.send(Exchange(request, clock))
        self._server.refused_schemas.add(key)
        return reply
