"""How an endpoint is reached: its URLs, its headers, any proxy, and whom TLS trusts."""

import base64
import contextlib
import ipaddress
import ssl
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from batchrun.core.errors import UsageError
from batchrun.llm.endpoints import Endpoint
from batchrun.llm.protocols import anthropic
from batchrun.version import __version__

SOCKS = ("socks4", "socks4a", "socks5", "socks5h")


class Route:
    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str]) -> None:
        self.endpoint, url = endpoint, urlsplit(endpoint.url)
        try:
            found = proxy_for(endpoint, environ)
            self.proxy = proxy = urlsplit(found) if found else None
            if proxy and not (
                proxy.scheme in ("http", "https", *SOCKS) and proxy.hostname and proxy.port != 0
            ):
                raise ValueError("not an address")
            endpoint.host.encode("idna")
            has_tls = "https" in (url.scheme, proxy and proxy.scheme)
            self.trust = _trust(environ) if has_tls else None
        except (OSError, ValueError) as exc:
            raise UsageError(
                f"Cannot set up HTTP: {type(exc).__name__}. "
                f"Check {endpoint.url_source}, SSL_CERT_FILE and the proxy variables."
            ) from exc
        self._root = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        self._query = url.query
        self.headers = {
            "accept": "*/*",
            "accept-encoding": "gzip",
            "content-type": "application/json",
            "user-agent": f"batchrun/{__version__}",
        }
        if endpoint.family == "anthropic":
            self.headers["anthropic-version"] = anthropic.VERSION
        if endpoint.key and endpoint.family == "anthropic":
            self.headers["x-api-key"] = endpoint.key
        elif endpoint.key:
            self.headers["authorization"] = f"Bearer {endpoint.key}"
        if url.username is not None:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            self.headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self.headers |= dict(endpoint.headers)

    def url_of(self, path: str, query: str = "") -> str:
        # Ollama's own paths stand beside its /v1.
        root = self._root.removesuffix("/v1") if path == "/api/show" else self._root
        query = "&".join(filter(None, (self._query, query)))
        return f"{root}{path}?{query}" if query else root + path


def proxy_for(endpoint: Endpoint, environ: Mapping[str, str]) -> str | None:
    """The proxy that the usual variables name for *endpoint*. Loopback never takes one."""

    def read(name: str) -> str:
        return environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")

    url = urlsplit(endpoint.url)
    if not (proxy := read(url.scheme) or read("all")) or endpoint.is_loopback:
        return None
    if any(
        _covers(entry, endpoint.host, url.port) for entry in read("no").replace(",", " ").split()
    ):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int | None) -> bool:
    """Whether an entry of NO_PROXY does: a network, or a name and all that end in it."""
    entry = entry.lower().removesuffix(f":{port}").strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host.rstrip('.')}".endswith(f".{entry.lstrip('*').strip('.')}")


def _trust(environ: Mapping[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if bundle := environ.get("SSL_CERT_FILE"):
        context.load_verify_locations(bundle)
    elif ssl.get_default_verify_paths().cafile is None:  # as with python.org's macOS builds
        import httpx

        context = httpx.create_ssl_context()
    return context
