"""The HTTP side of the gateway. It lets in model requests with the attempt's key, one at a time."""

import asyncio
import contextlib
import secrets
import socket
from http import HTTPStatus
from typing import Any, NamedTuple

import h11

from batchrun.agent.outside import replies
from batchrun.agent.outside.requests import PATHS
from batchrun.core import jsontext
from batchrun.core.messages import Recorder
from batchrun_sandbox.listening import Server

MAX_REQUEST_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**16
_MAX_RECORDED = 20

Response = tuple[int, str, bytes]  # status, content type and body


class Asked(NamedTuple):
    path: str
    data: bytes
    response: asyncio.Future[Response]


class Gateway:
    def __init__(self, model: str, record: Recorder) -> None:
        self.asked = asyncio.Queue[Asked | None]()
        self.turned_away: list[str] = []
        self._model, self._record = model, record
        self._key = f"sk-batchrun-{secrets.token_hex(16)}"
        self._server = Server()
        self._turn = asyncio.Lock()

    def open(self, listener: socket.socket) -> dict[str, str]:
        """Serve on *listener*. Returns the variables that lead an agent to it."""
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server.serve(listener, self._answer)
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

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER)

        async def hear() -> Any:
            while (event := http.next_event()) is h11.NEED_DATA:
                if http.they_are_waiting_for_100_continue:
                    writer.write(http.send(h11.InformationalResponse(status_code=100, headers=[])))
                http.receive_data(await reader.read(_CHUNK_BYTES))
            return event

        async def read_body(most: int) -> bytes | None:
            parts, size = [], 0
            while isinstance(event := await hear(), h11.Data):
                if (size := size + len(event.data)) <= most:
                    parts.append(event.data)
            return b"".join(parts) if size <= most else None

        with contextlib.suppress(h11.ProtocolError):
            if not isinstance(request := await hear(), h11.Request):
                return
            path = request.target.decode("latin-1").partition("?")[0]
            if response := self._objection(request, path):
                await read_body(0)
            else:
                # A body is read only in its turn, which bounds memory.
                async with self._turn:
                    response = await self._pass_on(path, await read_body(MAX_REQUEST_BYTES))
            status, kind, body = response
            head = {"content-type": kind, "content-length": str(len(body)), "connection": "close"}
            phrase = HTTPStatus(status).phrase
            start = h11.Response(status_code=status, reason=phrase, headers=list(head.items()))
            writer.write(http.send(start) + (b"" if request.method == b"HEAD" else body))

    async def _pass_on(self, path: str, data: bytes | None) -> Response:
        if data is None:
            return self._turn_away(413, "invalid_request_error", "The request is over 64 MiB.")
        asked = Asked(path, data, asyncio.get_running_loop().create_future())
        self.asked.put_nowait(asked)
        return await asked.response

    def _objection(self, request: h11.Request, path: str) -> Response | None:
        given = (v for name, v in request.headers if name in (b"authorization", b"x-api-key"))
        keys = (value.rpartition(b" ")[2] for value in given)
        if not any(secrets.compare_digest(key, self._key.encode()) for key in keys):
            message = "The key is not this attempt's. Send $OPENAI_API_KEY or $ANTHROPIC_API_KEY."
            return self._turn_away(401, "authentication_error", message)
        if request.method != b"POST" or path not in PATHS:
            wanted = jsontext.shorten(f"{request.method.decode()} {path}", 100)
            message = f"The gateway does not serve {wanted}, only POST to {', '.join(PATHS)}."
            return self._turn_away(404, "not_found_error", message)
        return None

    def _turn_away(self, status: int, kind: str, message: str) -> Response:
        if message not in self.turned_away and len(self.turned_away) < _MAX_RECORDED:
            self.turned_away.append(message)
            self._record("gateway", {"error": message})
        return status, replies.JSON, replies.error(message, kind)
