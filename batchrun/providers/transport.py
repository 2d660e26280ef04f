"""An httpx transport on pyreqwest, which starts sooner and uses less CPU than the others.

The transport that pyreqwest ships holds back the first 64 KiB of a stream, so a reply that
stalls or times out would lose its text so far. This one hands over each chunk as it comes.
"""

import asyncio
import os
import urllib.request
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from pathlib import Path

import anyio.lowlevel
import httpx
from pyreqwest import exceptions
from pyreqwest.client import ClientBuilder
from pyreqwest.proxy import ProxyBuilder
from pyreqwest.request import StreamRequest
from pyreqwest.response import Response

from batchrun.errors import UsageError
from batchrun.providers import anthropic
from batchrun.providers.endpoints import Endpoint
from batchrun.version import __version__

CONNECT_TIMEOUT_S = 5.0
_WHOLE_BODY_BYTES = 2**16


def proxy_for(endpoint: Endpoint, environ: Mapping[str, str]) -> str | None:
    """The proxy that the usual variables name for *endpoint*. Loopback never takes one."""

    def read(name: str) -> str:
        return environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")

    scheme, _, rest = endpoint.address.partition("://")
    proxy = read(scheme) or read("all")
    bypasses = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    if not proxy or endpoint.is_loopback or bypasses(rest.partition("/")[0], {"no": read("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _headers(endpoint: Endpoint) -> dict[str, str]:
    headers = {"content-type": "application/json"}
    if endpoint.family == "anthropic":
        headers["anthropic-version"] = anthropic.VERSION
    if endpoint.key and endpoint.family == "anthropic":
        headers["x-api-key"] = endpoint.key
    elif endpoint.key:
        headers["authorization"] = f"Bearer {endpoint.key}"
    return headers


class Transport(httpx.AsyncBaseTransport):
    """Serves one endpoint, and sends that endpoint's headers rather than a request's own."""

    def __init__(
        self, endpoint: Endpoint, environ: Mapping[str, str], stall_timeout_s: float, stream: bool
    ) -> None:
        # A reply that is not streamed is handed over with its headers, in one wake-up.
        self._buffer_bytes = 1 if stream else _WHOLE_BODY_BYTES
        builder = (
            ClientBuilder()
            .user_agent(f"batchrun/{__version__}")
            .default_headers(_headers(endpoint))
            .follow_redirects(False)
            .connect_timeout(timedelta(seconds=CONNECT_TIMEOUT_S))
            .read_timeout(timedelta(seconds=stall_timeout_s))
            .pool_idle_timeout(timedelta(seconds=4))  # many servers close theirs after 5
            .no_proxy()
        )
        try:
            if proxy := proxy_for(endpoint, environ):
                builder = builder.proxy(ProxyBuilder.all(proxy))
            bundle = environ.get("SSL_CERT_FILE")
            # The library itself reads the one that the process started with.
            if bundle and bundle != os.environ.get("SSL_CERT_FILE"):
                builder = builder.add_root_certificate_pem(Path(bundle).read_bytes())
            self._client = builder.build()
        except (OSError, ValueError) as exc:
            raise UsageError(
                f"Cannot set up HTTP: {type(exc).__name__}. "
                "Check SSL_CERT_FILE and the proxy variables."
            ) from exc

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            exchange = (
                self._client.request(request.method, str(request.url))
                .body_bytes(request.read())
                .streamed_read_buffer_limit(self._buffer_bytes)
                .build_streamed()
            )
            response = await exchange.__aenter__()
        except exceptions.PyreqwestError as exc:
            raise _translate(exc) from exc
        except asyncio.CancelledError:
            await _restore_cancellation()
            raise
        # Of a good reply only this header is read, and httpx is slow to take in the others.
        headers = [("content-type", response.get_header("content-type") or "")]
        if response.status != 200:
            headers = list(response.headers.items())
        return httpx.Response(response.status, headers=headers, stream=_Body(exchange, response))

    async def aclose(self) -> None:
        await self._client.close()


class _Body(httpx.AsyncByteStream):
    def __init__(self, exchange: StreamRequest, response: Response) -> None:
        self._exchange = exchange
        self._reader = response.body_reader

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await self._reader.read_chunk()
        except exceptions.PyreqwestError as exc:
            raise _translate(exc, has_begun=True) from exc
        except asyncio.CancelledError:
            await _restore_cancellation()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return bytes(chunk)

    async def aclose(self) -> None:
        await self._exchange.__aexit__(None, None, None)


async def _restore_cancellation() -> None:
    """pyreqwest raises a CancelledError of its own, which anyio's scopes do not recognise."""
    await anyio.lowlevel.checkpoint_if_cancelled()


def _translate(error: exceptions.PyreqwestError, has_begun: bool = False) -> httpx.TransportError:
    causes = [cause["message"] for cause in getattr(error, "details", {}).get("causes") or ()]
    message = causes[-1] if causes else str(error)
    # The class alone does not tell a failed connection from one that was dropped later.
    if any("(Connect)" in cause for cause in causes):
        return httpx.ConnectError(message)
    if isinstance(error, exceptions.RequestTimeoutError):
        return httpx.ReadTimeout(message)
    if has_begun or any("body" in cause for cause in causes):
        return httpx.ReadError(message)
    return httpx.RemoteProtocolError(message)
