"""An image in a registry, read only from hosts that the user has granted."""

import base64
import contextlib
import io
import os
import re
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import httpx
import msgspec

from batchrun.core.errors import NotGranted, NotNow
from batchrun.environment.images import formats
from batchrun.environment.images.formats import MAX_DOCUMENT_BYTES, Descriptor, Image, Manifest
from batchrun_sandbox.hosts import Grant, is_local

_NAME = re.compile(
    r"(?P<host>localhost|[^/@\s]+[.:][^/@\s]+)/(?P<name>[a-z0-9][\w.-]*(?:/[a-z0-9][\w.-]*)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>\w+:\w+))?",
    re.ASCII,
)
_ACCEPTED = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)
_HUB = "registry-1.docker.io"
_HUB_ALIASES = (_HUB, "docker.io", "index.docker.io")
_WAITS_S = (0.5, 2.0, 6.0)
_MAX_HOPS = 8
_TIMEOUT_S = 60.0


class _Login(msgspec.Struct):
    auth: str = ""


class _Docker(msgspec.Struct, rename="camel"):
    auths: dict[str, _Login] = {}
    cred_helpers: dict[str, str] = {}
    creds_store: str = ""


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


def full_name(text: str) -> str | None:
    """With its host, as Docker reads it. None if it is no name of an image."""
    if text.startswith((".", "/")):
        return None
    host, slash, rest = text.partition("/")
    if not (slash and (host == "localhost" or re.search("[.:]", host))):
        host, rest = _HUB, text
    if host in _HUB_ALIASES:
        host, rest = _HUB, rest if "/" in rest else f"library/{rest}"
    return name if _NAME.fullmatch(name := f"{host}/{rest}") else None


def login_for(host: str, environ: Mapping[str, str]) -> str | None:
    """The value for Basic, from Docker's config or the helper that it names."""
    folder = environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    known_as = "https://index.docker.io/v1/" if host == _HUB else host
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        config = msgspec.json.decode(Path(folder, "config.json").read_bytes(), type=_Docker)
        for name in (known_as, f"https://{host}", f"http://{host}"):
            if (entry := config.auths.get(name)) and entry.auth:
                return entry.auth
        if helper := config.cred_helpers.get(known_as, config.creds_store):
            command = [f"docker-credential-{helper}", "get"]
            said = subprocess.run(
                command, input=known_as.encode(), capture_output=True, timeout=60, check=True
            )
            login = msgspec.json.decode(said.stdout, type=dict[str, str])
            return base64.b64encode(
                f"{login.get('Username')}:{login.get('Secret')}".encode()
            ).decode()
    return None


class Registry:
    def __init__(
        self,
        name: str,
        allowed: Sequence[str],
        is_open: bool,
        environ: Mapping[str, str],
        check: Callable[[], None],
    ) -> None:
        """If the network *is_open*, every host is granted but this machine and its link."""
        self._is_open, self._environ, tmpdir = is_open, environ, environ.get("TMPDIR") or "/tmp"
        parts = _NAME.fullmatch(name)
        assert parts
        self._parts, self._tmpdir, self._check = parts, tmpdir, check
        self._grants = list(map(Grant.parse, allowed))
        self._token = ""
        self._clients: dict[bool, httpx.Client] = {}
        self.pinned = ""  # once the image is found, a name that cannot come to mean another

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def image(self) -> Image:
        host, name, tag, digest = self._parts.groups()
        algorithm = formats.algorithm_of(digest) if digest else "sha256"
        self._fetch(f"manifests/{digest or tag or 'latest'}", top := io.BytesIO())
        found = formats.digest_of(top.getvalue(), algorithm)
        if digest and found != digest:
            raise formats.damaged("the registry's manifest does not match the digest")
        self.pinned = f"{host}/{name}@{found}"
        manifest = formats.decode(top.getvalue(), Manifest, "manifest")
        return formats.follow(manifest, self._manifest, self._blob)

    def _manifest(self, wanted: Descriptor) -> BinaryIO:
        self._fetch(f"manifests/{wanted.digest}", file := io.BytesIO())
        return file

    def _blob(self, wanted: Descriptor) -> BinaryIO:
        with tempfile.TemporaryFile(dir=self._tmpdir) as file:
            self._fetch(f"blobs/{wanted.digest}", file, wanted.size)
            file.flush()
            return open(os.dup(file.fileno()), "rb")

    def _fetch(self, path: str, into: BinaryIO, max_bytes: int = MAX_DOCUMENT_BYTES) -> None:
        for wait_s in _WAITS_S:
            with contextlib.suppress(_Busy):
                return self._fetch_once(path, into, max_bytes)
            for _ in range(round(wait_s * 10)):
                self._check()
                time.sleep(0.1)
            into.truncate(into.seek(0))
        return self._fetch_once(path, into, max_bytes)

    def _fetch_once(self, path: str, into: BinaryIO, max_bytes: int) -> None:
        host, name = self._parts["host"], self._parts["name"]
        try:
            url = httpx.URL(f"https://{host}/v2/{name}/{path}")
            url = url.copy_with(scheme="http") if _address(url).loopbacks else url
            with self._get(url, self._token) as reply:
                if reply.status_code != httpx.codes.UNAUTHORIZED:
                    return self._save(reply, into, max_bytes)
                challenge = reply.headers.get("www-authenticate", "")
            self._token = self._new_token(url, challenge)
            with self._get(url, self._token) as reply:
                return self._save(reply, into, max_bytes)
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, UnicodeError) as exc:
            cause = str(exc)[:200] or type(exc).__name__
            kind = _Busy if isinstance(exc, httpx.ReadError | httpx.RemoteProtocolError) else NotNow
            raise kind(f"{host} cannot be read ({cause!r}). Check it, and retry.") from exc

    def _new_token(self, url: httpx.URL, challenge: str) -> str:
        fields = {key.lower(): text for key, text in re.findall(r'(\w+)="([^"]*)"', challenge)}
        login = login_for(self._parts["host"], self._environ)
        basic = f"Basic {login}" if login else ""
        if challenge.lower().startswith("basic") and basic:
            return basic
        if not challenge.lower().startswith("bearer ") or "realm" not in fields:
            raise _refused(httpx.codes.UNAUTHORIZED)
        query = {"scope": f"repository:{self._parts['name']}:pull"}
        query |= {"service": fields["service"]} if "service" in fields else {}
        with self._get(url.join(fields["realm"]).copy_merge_params(query), basic) as reply:
            self._save(reply, body := io.BytesIO(), MAX_DOCUMENT_BYTES)
        given = formats.decode(body.getvalue(), _Token, "registry's token")
        return f"Bearer {given.token or given.access_token}"

    @contextlib.contextmanager
    def _get(self, url: httpx.URL, token: str) -> Iterator[httpx.Response]:
        origin = url.scheme, url.netloc
        for _ in range(_MAX_HOPS):
            headers = {"accept": f"{_ACCEPTED}, */*;q=0.1", "accept-encoding": "identity"}
            if token and (url.scheme, url.netloc) == origin:
                headers["authorization"] = token
            with self._client_for(url).stream("GET", url, headers=headers) as reply:
                if not reply.has_redirect_location:
                    yield reply
                    return
                url = url.join(reply.headers["location"])
        raise ValueError(f"the registry redirects more than {_MAX_HOPS} times. Check it.")

    def _client_for(self, url: httpx.URL) -> httpx.Client:
        address = _address(url)
        grants = [grant for grant in self._grants if grant.covers(address.host, address.port or 0)]
        if not grants and (not self._is_open or _leads_here(address.host)):
            shown, other = (
                address._replace(port=url.port),
                ", or --setup-network" * (not self._is_open),
            )
            raise NotGranted(f"it needs the host {shown}. Pass --allow-host {shown}{other}.")
        if grants and all(grant.is_wild for grant in grants) and _leads_here(address.host):
            raise ValueError(f"a wildcard may not lead to a local address, as {address} does.")
        if (is_remote := not address.loopbacks) and url.scheme != "https":
            raise ValueError(f"the registry points to {address} without HTTPS. Use another.")
        if is_remote not in self._clients:  # only a remote host is reached through HTTPS_PROXY
            self._clients[is_remote] = httpx.Client(
                verify=ssl.create_default_context(), trust_env=is_remote, timeout=_TIMEOUT_S
            )
        return self._clients[is_remote]

    def _save(self, reply: httpx.Response, into: BinaryIO, max_bytes: int) -> None:
        if reply.status_code != httpx.codes.OK:
            raise _refused(reply.status_code)
        for chunk in reply.iter_raw():
            self._check()
            if (max_bytes := max_bytes - into.write(chunk)) < 0:
                raise formats.damaged("the registry sent more than it should")


def _address(url: httpx.URL) -> Grant:
    host = url.raw_host.decode()
    port = url.port or (80 if url.scheme == "http" else 443)
    try:
        return Grant.parse(str(Grant(host, port)))
    except ValueError as exc:
        raise ValueError(f"{host[:80]!r} is not a host's name. Check the registry.") from exc


def _leads_here(host: str) -> bool:
    try:
        return any(is_local(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    except socket.gaierror:  # a proxy may know it
        return False


class _Busy(NotNow):
    """Worth another try at once."""


def _refused(status: int) -> ValueError:
    if status == httpx.codes.TOO_MANY_REQUESTS or status >= httpx.codes.INTERNAL_SERVER_ERROR:
        return _Busy(f"the registry answered {status}. Try again later.")
    return ValueError(f"the registry answered {status}. Check the name, and `docker login`.")
