"""A model server over HTTP. A request gives a whole reply or raises one of batchrun's errors."""

import contextlib
import json
from typing import TYPE_CHECKING, Any

from batchrun.core.errors import BatchrunError, Cut, JobFailed, Refused
from batchrun.core.messages import Reply
from batchrun.llm import failures
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.reading import Reader, ServerSaidError
from batchrun.llm.response_reader import MAX_REPLY_BYTES, ResponseReader
from batchrun.llm.route import Route

ANY_NAME = "*"
_PATHS = {"ollama": "/api/tags", "openai": "/models", "anthropic": "/v1/models?limit=1000"}


def path_for(endpoint: Endpoint) -> str:
    return _PATHS[endpoint.family]


def names_in(listing: Any) -> list[str] | None:
    match listing:
        case {"data": [{"owned_by": "llamacpp"}]}:
            return [ANY_NAME]  # it has one model loaded
        case {"data": list(models)} | {"models": list(models)}:
            return [str(m.get("id") or m.get("name")) for m in models if isinstance(m, dict)]
    return None


if TYPE_CHECKING:
    from batchrun.llm.transport import Response, Transport

_MAX_ERROR_BYTES = 2**16


class HttpConnection:
    def __init__(self, route: Route, stall_timeout_s: float) -> None:
        self._route, self._endpoint, self._stall_timeout_s = route, route.endpoint, stall_timeout_s
        self._opened: Transport | None = None

    @property
    def _transport(self) -> "Transport":
        if self._opened is None:
            from batchrun.llm.transport import Transport

            self._opened = Transport(self._route, self._stall_timeout_s)
        return self._opened

    async def open(self) -> None:
        self._opened = self._transport

    async def aclose(self) -> None:
        if self._opened:
            await self._opened.aclose()

    async def send(self, path: str, body: bytes, reader: Reader) -> Reply:
        line = reader.request.conversation.outside
        response = await self._transport.request(
            "POST", path, body, betas=line.betas if line else ""
        )
        if reader.on_headers:
            reader.on_headers(response.headers)
        if response.status != 200:
            reader.salvage_usage(said := await _read_json(response, _MAX_ERROR_BYTES))
            raise failures.classify(response.status, said, response.headers, self._endpoint, body)
        try:
            with ResponseReader(reader, response.headers.get("content-type", "")) as receiving:
                try:
                    async with response:
                        await receiving.read(aiter(response))
                except Cut:
                    # A break after the end marker can lose only the token counts.
                    if not reader.is_ending:
                        raise
                return await receiving.reply()
        except ServerSaidError as exc:
            raise failures.classify(200, exc.body, response.headers, self._endpoint, body) from exc

    async def list_models(self) -> list[str] | None:
        path, _, query = path_for(self._endpoint).partition("?")
        response = await self._transport.request("GET", path, query=query)
        if response.status == 200:
            return names_in(await _read_json(response, MAX_REPLY_BYTES))
        said = await _read_json(response, _MAX_ERROR_BYTES)
        if response.status in (403, 404, 405, 501):
            return None
        error = failures.classify(response.status, said, response.headers, self._endpoint)
        if isinstance(error, JobFailed) and not isinstance(error, Refused):
            return None
        raise error

    async def has_vision(self, model: str) -> bool | None:
        body = json.dumps({"model": model}).encode()
        try:
            response = await self._transport.request("POST", "/api/show", body)
        except BatchrunError:
            return None  # the job's own request will meet this, and deal with it
        match await _read_json(response, MAX_REPLY_BYTES):
            case {"capabilities": list(capabilities)}:
                return "vision" in capabilities
        return None


async def _read_json(response: "Response", limit: int) -> Any:
    """The start of a body, parsed if it is JSON and as text otherwise."""
    body = bytearray()
    # After a break, the status still says what happened.
    with contextlib.suppress(Cut):
        async with response:
            await response.read_into(body, limit)
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
