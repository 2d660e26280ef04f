"""HTTP calls to a batch API. Only those that can make nothing twice are repeated."""

import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import anyio
import msgspec

from batchrun.core.errors import (
    BatchrunError,
    JobFailed,
    RateLimited,
    RunStopped,
    TransientModelError,
    Unreachable,
)
from batchrun.core.result import StopReason
from batchrun.llm import failures
from batchrun.llm.batches.vendor import Upload
from batchrun.llm.breaker import FIRST_CONTACT_S
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.failures import ErrorBody
from batchrun.llm.framing import Lines
from batchrun.llm.pace import backoff_s
from batchrun.llm.response_reader import MAX_REPLY_BYTES
from batchrun.llm.route import Route
from batchrun.llm.transport import PIECE_BYTES, Response, Transport
from batchrun.settings.sources import Config

T = TypeVar("T")

_LONGEST_BACKOFF_S = 30.0
QUEUE_IS_FULL = "token_limit_exceeded|enqueued token limit"
_FILE_IS_NOT_READY = (
    r"(cannot find|no such) file"
    r"|\bfile\b.{0,100}(not (yet |be )?(found|ready|processed|complete)|pending)"
)


class Declined(BatchrunError):
    """The server understood the call, and did not carry it out."""

    def __init__(self, status: int, message: str, said: ErrorBody) -> None:
        super().__init__(message)
        self.is_queue_full = said.says(QUEUE_IS_FULL)
        self.lacks_file = said.says(_FILE_IS_NOT_READY)
        self.is_missing = status in (404, 405, 410, 501)


class Item(msgspec.Struct):
    id: str


def segment(vendors_id: str) -> str:
    return quote(vendors_id, safe="")


class Calls:
    def __init__(self, endpoint: Endpoint, config: Config, say: Callable[[str], None]) -> None:
        self.endpoint = endpoint
        self._settings = config.settings
        self._say = say
        self._transport = Transport(Route(endpoint, config.environ), config.settings.stall_timeout)
        self._has_answered = False

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def ask(self, method: str, path: str, shape: type[T], **query: str | int) -> T:
        """Make a call that does no harm if it is made twice."""
        request = partial(self._transport.request, method, path, query=urlencode(query))
        return await self.persist(partial(self._json, request, shape), TransientModelError)

    async def make(self, path: str, upload: Upload) -> str:
        """Returns the new thing's id. After a TransientModelError it may exist or not."""
        return await self.persist(partial(self._make, path, upload), (RateLimited, Unreachable))

    async def lines(self, path: str) -> AsyncGenerator[Any]:
        """The values of a JSONL file."""
        cutter = Lines()
        async with self._reply(partial(self._transport.request, "GET", path)) as response:
            async for chunk in response:
                for line in cutter.feed(chunk):
                    yield self.read(line, object)
                if cutter.held > 2 * MAX_REPLY_BYTES:
                    raise TransientModelError("A line of the batch's results has no end.")
        for line in cutter.close():
            yield self.read(line, object)

    def read(self, said: Any, shape: type[T]) -> T:
        """*said* is JSON as bytes, or parsed."""
        try:
            if isinstance(said, bytes | bytearray):
                # Not msgspec, which refuses half a surrogate pair in an answer.
                said = json.loads(said.decode(errors="surrogateescape"))
            return said if shape is object else msgspec.convert(said, shape)
        except (ValueError, RecursionError) as exc:
            why = self.endpoint.redact(str(exc))
            raise TransientModelError(f"Its reply is not that of a batch API ({why}).") from exc

    async def persist(
        self,
        call: Callable[[], Awaitable[T]],
        transient: type[TransientModelError] | tuple[type[TransientModelError], ...],
    ) -> T:
        """Repeat *call* after errors of a *transient* kind, for as long as an outage may last."""
        began, tries, address = time.monotonic(), 0, self.endpoint.address
        while True:
            try:
                return await call()
            except transient as exc:
                patience_s = self._settings.outage_timeout
                if not self._has_answered:
                    patience_s = min(patience_s, FIRST_CONTACT_S)
                if (left_s := began + patience_s - time.monotonic()) <= 0:
                    raise self.give_up(exc) from exc
                self._say(f"Waiting for {address}. {exc}")
                wait_s = max(exc.retry_after_s or 0, backoff_s(tries, _LONGEST_BACKOFF_S))
                await anyio.sleep(min(wait_s, left_s))
                tries += 1

    def give_up(self, error: TransientModelError) -> RunStopped:
        is_busy = isinstance(error, RateLimited)
        reason = StopReason.RATE_LIMITED if is_busy else StopReason.SERVER_DOWN
        fix = self.endpoint.how_to_reach(error) if isinstance(error, Unreachable) else "Try later."
        return RunStopped(reason, f"{self.endpoint.address} is not serving batches. {error} {fix}")

    async def _make(self, path: str, upload: Upload) -> str:
        described = upload.content_type, upload.size_bytes, _in_pieces(upload)
        try:
            return (await self._json(partial(self._transport.upload, path, *described), Item)).id
        except Declined as exc:
            if exc.lacks_file:  # for some seconds after its upload
                raise RateLimited(str(exc)) from exc
            raise

    async def _json(self, request: Callable[[], Awaitable[Response]], shape: type[T]) -> T:
        async with self._reply(request) as response:
            return self.read(await _whole(response), shape)

    @contextlib.asynccontextmanager
    async def _reply(self, request: Callable[[], Awaitable[Response]]) -> AsyncIterator[Response]:
        async with await request() as response:
            self._has_answered = True
            if not 200 <= response.status < 300:
                raise self._failure(response, await _whole(response))
            yield response

    def _failure(self, response: Response, body: bytes) -> BatchrunError:
        status = response.status
        try:
            said = self.read(body, object)
        except TransientModelError:
            said = body.decode(errors="replace")
        error = failures.classify(status, said, response.headers, self.endpoint)
        words = failures.in_its_words(status, body_said := ErrorBody(said), self.endpoint)
        if not (isinstance(error, JobFailed) or body_said.says(QUEUE_IS_FULL)):
            return error
        if status >= 500 and status != 501:
            return TransientModelError(words)
        return Declined(status, words, body_said)


def _in_pieces(upload: Upload) -> Iterator[bytes]:
    held = bytearray()
    for piece in upload.pieces():
        held += piece
        while len(held) > PIECE_BYTES:
            yield bytes(held[:PIECE_BYTES])
            del held[:PIECE_BYTES]
    upload.before_end()
    yield bytes(held)


async def _whole(response: Response) -> bytes:
    await response.read_into(body := bytearray(), MAX_REPLY_BYTES)
    return bytes(body)
