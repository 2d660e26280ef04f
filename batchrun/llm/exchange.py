"""One request on its way to a server, and the seam through which it passes.

Each sender does one thing and hands the exchange to the next: retries, pacing, metering, tracing.
"""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.clock import Clock
from batchrun.core.errors import Refused
from batchrun.core.messages import Json, Reply
from batchrun.llm.breaker import Tries
from batchrun.llm.gate import Ticket
from batchrun.llm.protocols.registry import PROTOCOLS, build_body
from batchrun.llm.request import Connection, Request
from batchrun.llm.tokens import guess_tokens


class Exchange:
    """A request over all its tries. `reader` is that of the latest."""

    def __init__(
        self, request: Request, clock: Clock, tries: Tries, connection: Connection
    ) -> None:
        self.request = request
        self.clock = clock
        self.connection = connection
        self.protocol = request.endpoint.protocol(request.query)
        self.wire = PROTOCOLS[self.protocol]
        self.body = build_body(self.protocol, request)
        self.data = jsontext.encode(self.body)
        guess = guess_tokens(request.query, len(self.data))
        self.ticket = Ticket(tries, request.model, guess, request.query.max_tokens)
        self.tokens = 0  # used since it last passed the gate
        # Whether the caller has another form of the request, to try after this refusal.
        self.has_fallback: Callable[[Refused], bool] = lambda refusal: False
        self.begin_try()

    def load_attachments(self) -> None:
        """Put them, and tools' pictures, in `data`. `body`, which is traced, keeps its references.

        This blocks.
        """
        self.data = jsontext.encode(self.whole_body())

    def whole_body(self) -> Json:
        contents = tuple(each.read_base64() for each in self.request.query.attached)
        return build_body(
            self.protocol, replace(self.request, contents=contents, has_whole_pictures=True)
        )

    def begin_try(self) -> None:
        self.reader = self.wire.reader(self.request)


class Sender(Protocol):
    async def send(self, exchange: Exchange) -> Reply: ...
