"""An httpx transport on aiohttp, which takes a tenth of the CPU that httpx's own pool does.

It runs on the caller's loop and starts no thread, so any thread or forked child can use it.
"""

import base64
import errno
import io
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from urllib.parse import unquote, urlsplit

import aiohttp
import httpx
from yarl import URL

from batchrun.core.errors import UsageError
from batchrun.providers.endpoints import Endpoint
from batchrun.providers.protocols import anthropic_request
from batchrun.version import __version__

CONNECT_TIMEOUT_S = 5.0
_IDLE_S = 4.0  # many servers close a connection after 5
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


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
    headers = {"content-type": "application/json", "user-agent": f"batchrun/{__version__}"}
    if endpoint.family == "anthropic":
        headers["anthropic-version"] = anthropic_request.VERSION
    if endpoint.key and endpoint.family == "anthropic":
        headers["x-api-key"] = endpoint.key
    elif endpoint.key:
        headers["authorization"] = f"Bearer {endpoint.key}"
    if (parts := urlsplit(endpoint.url)).username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers | dict(endpoint.headers)


def _trust(environ: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if bundle := environ.get("SSL_CERT_FILE"):
        context.load_verify_locations(bundle)
    elif ssl.get_default_verify_paths().cafile is None:  # as with python.org's macOS builds
        return httpx.create_ssl_context()
    return context


def _connector(
    endpoint: Endpoint, proxy: URL | None, environ: Mapping[str, str]
) -> aiohttp.TCPConnector:
    trust = _trust(environ) if endpoint.url.startswith("https") else True
    if proxy is None or proxy.scheme in ("http", "https"):
        return aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=trust)
    from aiohttp_socks import ProxyConnector

    scheme = proxy.scheme.rstrip("ah")  # the letter asks the proxy to look names up
    address = str(proxy.with_scheme(scheme).with_port(proxy.port or 1080))
    return ProxyConnector.from_url(
        address, rdns=scheme != proxy.scheme, limit=0, keepalive_timeout=_IDLE_S, ssl=trust
    )


class Transport(httpx.AsyncBaseTransport):
    """Serves one endpoint, and sends that endpoint's headers rather than a request's own."""

    def __init__(
        self, endpoint: Endpoint, environ: Mapping[str, str], stall_timeout_s: float
    ) -> None:
        try:
            proxy = URL(found) if (found := proxy_for(endpoint, environ)) else None
            connector = _connector(endpoint, proxy, environ)
        except (OSError, ValueError) as exc:
            raise UsageError(
                f"Cannot set up HTTP: {type(exc).__name__}. "
                "Check SSL_CERT_FILE and the proxy variables."
            ) from exc
        self._proxy = proxy if type(connector) is aiohttp.TCPConnector else None
        # Not the session's own headers, which aiohttp would also show to a proxy.
        self._headers = _headers(endpoint)
        self._urls: dict[str, URL] = {}
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S, sock_read=stall_timeout_s),
            max_field_size=2**16,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (url := self._urls.get(written := str(request.url))) is None:
            url = self._urls[written] = URL(written, encoded=True).with_user(None)
        if isinstance(request.stream, httpx.ByteStream):
            data, sent = _payload(request.read()), self._headers
        else:  # an upload, which says what it is
            own = {name: request.headers[name] for name in ("content-type", "content-length")}
            data, sent = request.stream, self._headers | own  # type: ignore[assignment]
        try:
            response = await self._session.request(
                request.method,
                url,
                data=data,
                headers=sent,
                proxy=self._proxy,
                allow_redirects=False,
            )
        except Exception as exc:
            if isinstance(exc, _FAILURES) or _is_from_socks(exc):
                raise _before_reply(exc) from exc
            raise
        # Of a good reply only this header is read, and httpx is slow to take in the others.
        headers = [h for h in response.raw_headers if response.status != 200 or _is_type(h[0])]
        return httpx.Response(response.status, headers=headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


def _payload(body: bytes) -> bytes | io.BytesIO | None:
    # As a file, a large body is sent in pieces, and other jobs get their turn between them.
    return io.BytesIO(body) if len(body) > 2**19 else body or None


def _is_type(header: bytes) -> bool:
    return header.lower() == b"content-type"


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._break: Exception | None = None

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        content = self._response.content
        if self._break is None:
            try:
                if chunk := await content.readany():
                    return chunk
                raise StopAsyncIteration
            except _FAILURES as exc:
                self._break = exc
            # aiohttp reports a break ahead of the bytes that came before it.
            content.set_exception(None)  # type: ignore[arg-type]
            if chunk := content.read_nowait():
                return chunk
        kind = httpx.ReadTimeout if isinstance(self._break, TimeoutError) else httpx.ReadError
        raise kind("the connection closed before its end") from self._break

    async def aclose(self) -> None:
        self._response.release()


def _is_from_socks(error: Exception) -> bool:
    return type(error).__module__.startswith(("aiohttp_socks", "python_socks"))


def _before_reply(error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return OSError(error.errno, error.strerror)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return httpx.ConnectError(str(error.certificate_error))
    if isinstance(error, aiohttp.ClientConnectorError):
        return httpx.ConnectError(error.os_error.strerror or str(error.os_error))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx.ConnectError(f"the proxy answered HTTP {error.status}")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx.ConnectError(f"no answer within {CONNECT_TIMEOUT_S:g} s")
    if _is_from_socks(error):
        return httpx.ConnectError(f"the SOCKS proxy failed ({error})")
    if isinstance(error, TimeoutError):
        return httpx.ReadTimeout("silence")
    if isinstance(error, aiohttp.ClientResponseError):
        return httpx.RemoteProtocolError("what it sent is not HTTP")
    return httpx.RemoteProtocolError("the connection closed")
