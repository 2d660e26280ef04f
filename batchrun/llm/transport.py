"""HTTP requests to one endpoint, by httpx on aiohttp, with batchrun's errors in place of theirs.

There is no `httpx.AsyncClient`: it would double the cost, for cookies and redirects that no
request may have. Loading this module takes a while, so it waits until there is a request.
"""

import errno
import functools
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextvars import ContextVar
from typing import Any

import aiohttp
import anyio
import anyio.lowlevel
import httpx
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

from batchrun.core.errors import Cut, Dropped, TransientModelError, Unreachable
from batchrun.llm.route import SOCKS, Route

_BETA = "anthropic-beta"
PIECE_BYTES = 2**18
_CONNECT_TIMEOUT_S, _VIA_PROXY_S = 5.0, 30.0
_IDLE_S = 4.0  # many servers close a connection after 5
_MAX_HEADER_BYTES = 2**16
_SILENT = "The server was silent for longer than --stall-timeout."
_NETWORK_ERRORS: tuple[type[Exception], ...] = (
    httpx.TransportError,
    aiohttp.ClientError,
    UnicodeError,
)
_parsed = functools.lru_cache(64)(httpx.URL)
_opened = ContextVar[list[object]]("the sockets that the present request has opened")


def _socket(address: Any) -> socket.socket:
    _opened.get([]).append(address)
    return socket.socket(*address[:3])


class Response:
    """Iterating gives the body as it comes, and raises Cut. Use it in `async with`."""

    def __init__(self, response: httpx.Response) -> None:
        self.status, self._response = response.status_code, response
        pairs = response.headers.raw
        self.headers = {name.lower().decode("latin-1"): v.decode("latin-1") for name, v in pairs}

    async def __aenter__(self) -> "Response":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._response.aclose()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        response = self._response
        is_packed = self.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        assert isinstance(response.stream, httpx.AsyncByteStream)
        try:
            async for chunk in response.aiter_bytes() if is_packed else response.stream:
                yield chunk
        except httpx.ReadTimeout as exc:
            raise Cut(_SILENT) from exc
        except httpx.DecodingError as exc:
            raise Cut("The reply broke off: it is not compressed as it says.") from exc
        except (httpx.TransportError, aiohttp.ClientError, HttpProcessingError) as exc:
            raise Cut("The reply broke off: the connection closed before its end.") from exc

    async def read_into(self, body: bytearray, limit: int) -> None:
        """Stops once *body* is past *limit*. After Cut, it holds what came before the break."""
        async for chunk in self:
            body += chunk
            if len(body) > limit:
                return


class Transport:
    """Raises Unreachable, Dropped and Cut, or OSError if this machine has no descriptor left."""

    def __init__(self, route: Route, stall_timeout_s: float) -> None:
        self._route, self._stall_timeout_s = route, stall_timeout_s
        self._headers = httpx.Headers(route.headers)
        self._connect_s = _VIA_PROXY_S if route.proxy else _CONNECT_TIMEOUT_S
        self._timeouts = {"timeout": {"connect": self._connect_s, "read": stall_timeout_s}}
        self._socks_errors: tuple[type[Exception], ...] = ()
        self._kept = self._open(keeps_connections=True)

    async def request(
        self, method: str, path: str, body: bytes = b"", query: str = "", betas: str = ""
    ) -> Response:
        """*path* follows the endpoint's own. *betas* join those of the endpoint."""
        more, headers = {}, self._headers
        if betas:
            given = [*headers.get_list(_BETA), betas]
            (headers := headers.copy()).update(more := {_BETA: ",".join(given)})

        def send(via: AiohttpTransport) -> Awaitable[Response]:
            if len(body) > PIECE_BYTES:
                pieces = (body[at : at + PIECE_BYTES] for at in range(0, len(body), PIECE_BYTES))
                return self._stream(via, path, more, len(body), pieces)
            url, timeouts = self._url(path, query), self._timeouts
            return self._send(
                via, httpx.Request(method, url, headers=headers, content=body, extensions=timeouts)
            )

        _opened.set(opened := list[object]())
        try:
            return await send(self._kept)
        except Dropped:
            if opened:
                raise
        # A server may close a connection that was kept, just as it is used again.
        return await send(self._fresh)

    @functools.cached_property
    def _fresh(self) -> AiohttpTransport:
        return self._open(keeps_connections=False)

    async def upload(self, path: str, kind: str, size: int, pieces: Iterable[bytes]) -> Response:
        """On a new connection, since a kept one may be closing, and this cannot be repeated."""
        return await self._stream(self._fresh, path, {"content-type": kind}, size, pieces)

    async def aclose(self) -> None:
        for transport in filter(None, (self._kept, vars(self).get("_fresh"))):
            await transport.aclose()

    async def _stream(
        self,
        via: AiohttpTransport,
        path: str,
        more: dict[str, str],
        size: int,
        pieces: Iterable[bytes],
    ) -> Response:
        failures: list[Exception] = []

        async def paced() -> AsyncIterator[bytes]:
            try:
                for piece in pieces:
                    # aiohttp's own limit on silence begins only when all has been sent.
                    scope.deadline = anyio.current_time() + self._stall_timeout_s
                    yield piece
                    await anyio.lowlevel.checkpoint()
            except Exception as exc:  # which aiohttp would report as the network's
                failures.append(exc)
                raise

        (headers := self._headers.copy()).update(more | {"content-length": str(size)})
        request = httpx.Request(
            "POST", self._url(path), headers=headers, content=paced(), extensions=self._timeouts
        )
        with anyio.CancelScope() as scope:
            try:
                return await self._send(via, request)
            except TransientModelError:
                if failures:
                    raise failures[0] from None
                raise
        raise Cut(_SILENT)

    async def _send(self, via: AiohttpTransport, request: httpx.Request) -> Response:
        try:
            return Response(await via.handle_async_request(request))
        except _NETWORK_ERRORS + self._socks_errors as exc:
            raise self._translated(exc) from exc

    def _translated(self, error: Exception) -> Exception:
        """httpx-aiohttp calls nearly everything a ConnectError, so the cause decides."""
        cause = error.__cause__ if isinstance(error, httpx.TransportError) else error
        endpoint = self._route.endpoint
        match cause:
            case aiohttp.SocketTimeoutError():
                return Cut(_SILENT)
            case aiohttp.ConnectionTimeoutError():
                said = f"no answer within {self._connect_s:g} s"
            case aiohttp.ClientHttpProxyError():
                said = f"the proxy answered HTTP {cause.status}"
            case aiohttp.ClientConnectorCertificateError():
                said = str(cause.certificate_error)
            case aiohttp.ClientConnectorError(os_error=why):
                if why.errno in (errno.EMFILE, errno.ENFILE):
                    return OSError(why.errno, why.strerror)
                is_named = isinstance(why, ssl.SSLError | socket.gaierror) or not why.errno
                said = why.strerror or str(why) if is_named else os.strerror(why.errno or 0)
            case _ if isinstance(cause, self._socks_errors):
                said = f"the SOCKS proxy failed ({cause})"
            case aiohttp.ClientResponseError() | UnicodeError():
                return Dropped(f"{endpoint.address} gave no reply: what it sent is not HTTP.")
            case _:
                return Dropped(f"{endpoint.address} gave no reply: the connection closed.")
        said = endpoint.redact(said or "the connection closed during TLS")
        via = f" through the proxy {proxy.hostname}" if (proxy := self._route.proxy) else ""
        return Unreachable(f"Cannot connect to {endpoint.address}{via}: {said}.")

    def _url(self, path: str, query: str = "") -> httpx.URL:
        return _parsed(self._route.url_of(path, query))

    def _open(self, keeps_connections: bool) -> AiohttpTransport:
        route, proxy = self._route, self._route.proxy
        options: dict[str, Any] = {
            "limit": 0,
            "ssl": route.trust or True,
            "socket_factory": _socket,
        }
        options |= {"keepalive_timeout": _IDLE_S} if keeps_connections else {"force_close": True}
        if proxy and proxy.scheme in SOCKS:
            import aiohttp_socks as socks

            self._socks_errors = (
                socks.ProxyError,
                socks.ProxyConnectionError,
                socks.ProxyTimeoutError,
            )
            address = proxy._replace(scheme=proxy.scheme.rstrip("ah")).geturl()
            address += "" if proxy.port else ":1080"
            looks_up = proxy.scheme.endswith(("a", "h"))
            connector: aiohttp.TCPConnector = socks.ProxyConnector.from_url(
                address, rdns=looks_up, **options
            )
            proxy = None
        else:
            connector = aiohttp.TCPConnector(**options)
        session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        # The connector has the certificates.
        return AiohttpTransport(
            False, proxy=httpx.Proxy(proxy.geturl()) if proxy else None, client=session
        )
