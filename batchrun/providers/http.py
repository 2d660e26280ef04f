"""The one HTTP path. A request gives a whole reply or raises one of batchrun's own errors."""

import json
from typing import Any

import httpx

from batchrun.core.errors import (
    BatchrunError,
    Dropped,
    JobFailed,
    Refused,
    TransientModelError,
    Unreachable,
)
from batchrun.core.messages import Reply
from batchrun.core.result import Reason
from batchrun.providers import failures, listing
from batchrun.providers.endpoints import Endpoint
from batchrun.providers.intake import MAX_REPLY_BYTES, Intake
from batchrun.providers.reading import Reader, ServerSaidError

_MAX_ERROR_BYTES = 2**16


class HttpConnection:
    """Calls the transport itself: httpx's client adds only cookies, redirects and their cost."""

    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._urls: dict[str, httpx.URL] = {}

    async def open(self) -> None:
        """Connections are made as requests need them."""

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def send(self, path: str, body: bytes, reader: Reader) -> Reply:
        try:
            response = await self._start("POST", path, body, reader)
            with Intake(reader, response.headers.get("content-type", "")) as intake:
                try:
                    await intake.read(aiter(_chunks(response)))
                except httpx.TransportError:
                    # A break after the end marker can lose only the token counts.
                    if not reader.is_ending:
                        raise
                finally:
                    await response.aclose()
                return await intake.reply()
        except ServerSaidError as exc:
            raise failures.classify(200, exc.body, {}, self._endpoint, body) from exc
        except httpx.TransportError as exc:
            raise self._translate(exc) from exc

    async def list_models(self) -> list[str] | None:
        try:
            response = await self._start("GET", listing.path_for(self._endpoint), b"")
            said = await _read_json(response, MAX_REPLY_BYTES)
        except httpx.TransportError as exc:
            raise self._translate(exc) from exc
        except Refused:
            raise
        except JobFailed:
            return None
        return listing.names_in(said)

    async def has_vision(self, model: str) -> bool | None:
        try:
            response = await self._start("POST", "/api/show", json.dumps({"model": model}).encode())
        except (httpx.TransportError, BatchrunError):
            return None  # the job's own request will meet this, and deal with it
        match await _read_json(response, MAX_REPLY_BYTES):
            case {"capabilities": list(capabilities)}:
                return "vision" in capabilities
        return None

    async def _start(
        self, method: str, path: str, body: bytes, reader: Reader | None = None
    ) -> httpx.Response:
        if (url := self._urls.get(path)) is None:
            root, mark, query = self._endpoint.url.partition("?")
            url = self._urls[path] = httpx.URL(root + path + mark + query)
        request = httpx.Request(method, url, stream=httpx.ByteStream(body))
        response = await self._transport.handle_async_request(request)
        status = response.status_code
        if status == 200:
            return response
        said = await _read_json(response, _MAX_ERROR_BYTES)
        if reader:
            reader.salvage_usage(said)
        if method == "GET" and status in (403, 404, 405, 501):
            raise JobFailed(Reason.BAD_REQUEST, "The server does not list its models.")
        raise failures.classify(status, said, response.headers, self._endpoint, body)

    def _translate(self, error: httpx.TransportError) -> BatchrunError:
        cause = self._endpoint.redact(str(error))
        if isinstance(error, httpx.ConnectError):
            return Unreachable(f"Cannot connect to {self._endpoint.address}: {cause}.")
        if isinstance(error, httpx.TimeoutException):
            return TransientModelError("The server was silent for longer than --stall-timeout.")
        if isinstance(error, httpx.RemoteProtocolError):
            return Dropped(f"{self._endpoint.address} gave no reply: {cause}.")
        return TransientModelError(f"The reply broke off: {cause}.")


def _chunks(response: httpx.Response) -> httpx.AsyncByteStream:
    assert isinstance(response.stream, httpx.AsyncByteStream)
    return response.stream


async def _read_json(response: httpx.Response, limit: int) -> Any:
    """The start of a body, parsed if it is JSON and as text otherwise."""
    body = bytearray()
    try:
        async for chunk in _chunks(response):
            body += chunk
            if len(body) > limit:
                break
    except httpx.TransportError:
        pass  # the status still says what happened
    finally:
        await response.aclose()
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
