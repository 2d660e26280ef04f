"""A job's model: its conversation made a request, which passes through each sender in turn."""

from collections.abc import Callable
from functools import partial

from batchrun.core import modelname
from batchrun.core.clock import Clock
from batchrun.core.errors import Refused
from batchrun.core.job import Job
from batchrun.core.messages import Conversation, Recorder, Reply, Usage
from batchrun.providers.protocols.registry import under_its_line
from batchrun.providers.request import Request
from batchrun.traffic.bargaining import Bargain
from batchrun.traffic.blame import Case
from batchrun.traffic.exchange import Exchange, Sender
from batchrun.traffic.metering import Budget, Metered
from batchrun.traffic.replicas import Routed
from batchrun.traffic.sending import Contained, Direct, Paced, Retried, Timed
from batchrun.traffic.servers import Servers
from batchrun.traffic.tracing import Traced


class JobModel:
    def __init__(
        self, job: Job, servers: Servers, budget: Budget, record: Recorder, has_failed_before: bool
    ) -> None:
        self.usage = Usage()
        self._job = under_its_line(job)
        self._has_failed_before = has_failed_before
        self._server = server = servers.by_model[job.model]
        self._bargain = Bargain(server.agreed, record)
        sender: Sender = Traced(Direct(), record)
        sender = Timed(Metered(sender, budget, servers.prices[job.model], self.usage))
        if len(server.replicas.all) > 1:
            sender = Routed(sender, server.replicas, record)
        # The gate comes first, since which replica has room is known only after the wait.
        sender = Paced(sender, server.gate)
        longest_wait_s = server.rules.outage_timeout_s
        self._retried = Retried(sender, server.gate, budget.stop, record, longest_wait_s)
        self._sender = Contained(self._retried, server.gate, budget.stop)

    @property
    def retries(self) -> int:
        return self._retried.retries

    async def reply(self, conversation: Conversation, clock: Clock) -> Reply:
        job, server = self._job, self._server
        name = modelname.split(job.model)[1]
        request = Request(job, conversation, name, server.endpoint, server.rules.stream)
        return await self._bargain.reply(request, partial(self._send, clock))

    async def _send(
        self, clock: Clock, request: Request, has_fallback: Callable[[Refused], bool]
    ) -> Reply:
        is_later_step = len(request.conversation.history) > len(self._job.messages)
        case = Case(self._job.source_id, is_later_step, self._has_failed_before)
        exchange = Exchange(request, clock, case, self._server.replicas.all[0].connection)
        exchange.has_fallback = has_fallback
        return await self._sender.send(exchange)
