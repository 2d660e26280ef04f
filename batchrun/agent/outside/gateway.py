"""The HTTP side of the gateway. It lets in model requests with the attempt's key, one at a time."""

import asyncio
import logging
import secrets
import socket
from typing import Any

from aiohttp import web

from batchrun.agent.outside import replies
from batchrun.agent.outside.requests import PATHS, Asked, Response
from batchrun.core import jsontext
from batchrun.core.messages import Recorder
from batchrun_sandbox.listening import Acceptor

MAX_REQUEST_BYTES = 64 * 2**20
_MAX_RECORDED = 20
_SILENT = logging.Logger(__name__, logging.CRITICAL)  # what an agent sends is its own affair


class _OneConnection(web.Server):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.has_ended = asyncio.Event()

    def connection_lost(self, *arguments: Any) -> None:
        super().connection_lost(*arguments)
        self.has_ended.set()


class Gateway:
    def __init__(self, model: str, record: Recorder) -> None:
        self.asked = asyncio.Queue[Asked | None]()
        self.turned_away: list[str] = []
        self._model, self._record = model, record
        self._key = f"sk-batchrun-{secrets.token_hex(16)}"
        self._server = Acceptor()
        self._turn = asyncio.Lock()

    def open(self, listener: socket.socket) -> dict[str, str]:
        """Serve on *listener*. Returns the variables that lead an agent to it."""
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server.serve(listener, self._serve)
        # Both pairs, so that an agent of the wrong protocol hears so from here.
        return {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": self._key,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": self._key,
            "BATCHRUN_MODEL": self._model,
        }

    async def aclose(self) -> None:
        await self._server.aclose()

    async def _serve(self, connection: socket.socket) -> None:
        http = _OneConnection(
            self._answer,
            access_log=None,
            logger=_SILENT,
            auto_decompress=False,
            handler_cancellation=True,
        )
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(http, connection)
        try:
            await http.has_ended.wait()
        finally:
            transport.abort()
            await http.shutdown(0.001)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if not (response := self._objection(request)):
            # A body is read only in its turn, which bounds memory.
            async with self._turn:
                response = await self._pass_on(request, await _body_of(request))
        status, kind, body = response
        whole = web.Response(status=status, content_type=kind, body=body)
        whole.force_close()
        return whole

    async def _pass_on(self, request: web.BaseRequest, data: bytes | None) -> Response:
        if data is None:
            return self._turn_away(413, "invalid_request_error", "The request is over 64 MiB.")
        betas = ",".join(request.headers.getall("anthropic-beta", ()))
        asked = Asked(request.path, data, betas, asyncio.get_running_loop().create_future())
        self.asked.put_nowait(asked)
        return await asyncio.shield(asked.response)

    def _objection(self, request: web.BaseRequest) -> Response | None:
        given = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
        keys = (value.rpartition(" ")[2].encode(errors="replace") for value in given)
        if not any(secrets.compare_digest(key, self._key.encode()) for key in keys):
            message = "The key is not this attempt's. Send $OPENAI_API_KEY or $ANTHROPIC_API_KEY."
            return self._turn_away(401, "authentication_error", message)
        if request.method != "POST" or request.path not in PATHS:
            wanted = jsontext.shorten(jsontext.repair_text(f"{request.method} {request.path}"), 100)
            message = f"The gateway does not serve {wanted}, only POST to {', '.join(PATHS)}."
            return self._turn_away(404, "not_found_error", message)
        return None

    def _turn_away(self, status: int, kind: str, message: str) -> Response:
        if message not in self.turned_away and len(self.turned_away) < _MAX_RECORDED:
            self.turned_away.append(message)
            self._record("gateway", {"error": message})
        return status, replies.JSON, replies.error(message, kind)


async def _body_of(request: web.BaseRequest) -> bytes | None:
    if request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    try:
        return await request.clone(client_max_size=MAX_REQUEST_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        return None
