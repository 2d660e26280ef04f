"""Where a provider is, which key it takes, and which protocol a job speaks to it."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.core.job import Job
from batchrun.settings.declarations import Settings

OPENAI_HOST = "api.openai.com"
ANTHROPIC_HOST = "api.anthropic.com"

# family: the variables for its address and key, and its default address
_SOURCES = {
    "ollama": ("OLLAMA_HOST", "OLLAMA_API_KEY", "127.0.0.1"),
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY", f"https://{OPENAI_HOST}/v1"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", f"https://{ANTHROPIC_HOST}"),
}


class Endpoint(msgspec.Struct, frozen=True):
    family: str
    url: str = ""
    host: str = ""
    key: str = ""
    key_variable: str = ""

    @property
    def address(self) -> str:
        """The URL without any password, for messages and records."""
        return public_url(self.url)

    @property
    def is_hosted_api(self) -> bool:
        return self.host in (OPENAI_HOST, ANTHROPIC_HOST)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def how_to_start(self) -> str:
        if self.family == "ollama":
            return "Start it with `ollama serve`, or correct OLLAMA_HOST or --base-url."
        return f"Start the server, or correct {_SOURCES[self.family][0]} or --base-url."

    def redact(self, text: str) -> str:
        """Remove secrets, which servers and libraries sometimes quote back."""
        parts = urlsplit(self.url)
        for secret in (self.key, parts.password, parts.query):
            if secret and len(secret) >= 6:
                text = text.replace(secret, "[hidden]")
        return text

    def protocol(self, job: Job) -> str:
        if self.family != "openai":
            return self.family
        if forced := modelname.split(job.model)[0].partition("-")[2]:
            return forced
        if job.batch_line and job.batch_line.protocol != "anthropic":
            return job.batch_line.protocol
        return "responses" if self.host == OPENAI_HOST else "chat"


def public_url(url: str) -> str:
    scheme, separator, rest = url.partition("?")[0].rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def locate(family: str, settings: Settings, environ: Mapping[str, str], is_main: bool) -> Endpoint:
    """The endpoint of *family*. --base-url and --api-key-env apply only to the run's *main* one."""
    if family == "local":
        return Endpoint(family)
    url_variable, key_variable, default_url = _SOURCES[family]
    source = "--base-url" if is_main and settings.base_url else url_variable
    given = (is_main and settings.base_url) or environ.get(url_variable, "")
    written = given.strip().strip("\"'").strip() or default_url
    try:
        parts = urlsplit(_ollama_url(written) if family == "ollama" else written)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https://")
        if not written.isprintable() or " " in written:
            raise ValueError("it holds a space")
    except ValueError as exc:
        raise UsageError(f"{source} {public_url(written)!r} is not an address: {exc}.") from exc
    path = parts.path.rstrip("/")
    # The path of each request adds /v1 or /api itself for these two.
    path = path if family == "openai" else path.removesuffix("/v1")

    is_named = is_main and settings.api_key_env is not None
    key_variable = (is_main and settings.api_key_env) or key_variable
    key = environ.get(key_variable, "").strip()
    endpoint = Endpoint(
        family, parts._replace(path=path).geturl(), parts.hostname, key, key_variable
    )
    if not key and is_named:
        # The name is not repeated, in case the key itself was given by mistake.
        raise UsageError(
            "--api-key-env names a variable that is not set. Set it, or use --env-file."
        )
    if not key and endpoint.is_hosted_api:
        raise UsageError(f"{endpoint.host} needs a key. Set {key_variable}, or use --env-file.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{key_variable} holds characters that no key has. Copy it again.")
    return endpoint


def _ollama_url(written: str) -> str:
    """Read an address as Ollama does: only one without a scheme defaults to port 11434."""
    scheme, separator, rest = written.rpartition("://")
    place, slash, path = rest.partition("/")
    if place == "ollama.com" and not separator:
        return f"https://{rest}"
    if place.count(":") > 1 and "[" not in place and "@" not in place:
        place = f"[{place}]"
    parts = urlsplit(f"//{place}")
    host = parts.hostname or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    port = f":{parts.port}" if parts.port else "" if separator else ":11434"
    user = "".join(place.rpartition("@")[:2])
    return f"{scheme or 'http'}://{user}{f'[{host}]' if ':' in host else host}{port}{slash}{path}"
