"""From an endpoint's name to its addresses, each with its key, its headers and its protocol."""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

import msgspec

from batchrun.core import modelname
from batchrun.core.errors import UsageError
from batchrun.core.job import Query
from batchrun.llm import profiles
from batchrun.llm.profiles import PROFILES, Profile
from batchrun.settings.servers import PROTOCOLS, VARIABLE, public_url
from batchrun.settings.sources import Config

PROXY_ADVICE = (
    "Check HTTPS_PROXY, HTTP_PROXY or ALL_PROXY, which may be http://USER:PASSWORD@HOST:PORT."
)


class Endpoint(msgspec.Struct, frozen=True):
    family: str  # of protocols: openai, anthropic, ollama or local
    url: str = ""
    host: str = ""
    key: str = ""
    key_variable: str = ""
    profile: Profile = Profile()
    speaks: str = "chat"  # which of the openai family
    headers: tuple[tuple[str, str], ...] = ()
    url_source: str = "--base-url"  # where the address was set

    @property
    def address(self) -> str:
        """The URL without any password, for messages and records."""
        return public_url(self.url)

    @property
    def has_key(self) -> bool:
        return bool(self.key or "authorization" in dict(self.headers))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def how_to_reach(self, failure: object) -> str:
        cause = str(failure).lower()
        if "proxy" in cause and "certificate" not in cause:
            return PROXY_ADVICE
        if "certificate" in cause:
            return "If you trust who signed it, name their certificate in SSL_CERT_FILE."
        if "ssl" in cause or "tls" in cause:
            return f"TLS failed. If the server has none, start {self.url_source} with http://."
        start = "it with `ollama serve`" if self.family == "ollama" else "the server"
        return f"Start {start}, or correct {self.url_source}."

    def redact(self, text: str) -> str:
        """Remove secrets, which servers and libraries sometimes quote back."""
        parts = urlsplit(self.url)
        words = [word for _, value in self.headers for word in (value, *value.split()[1:])]
        for secret in (self.key, parts.password, parts.query, *words):
            if secret and len(secret) >= 6:
                text = text.replace(secret, "[hidden]")
        return text

    def protocol(self, query: Query) -> str:
        if self.family != "openai":
            return self.family
        if forced := modelname.FORCING.get(modelname.split(query.model)[0]):
            return forced
        if query.batch_line and query.batch_line.protocol != "anthropic":
            return query.batch_line.protocol
        return self.speaks


_FAMILIES = {"chat": "openai", "responses": "openai"}


def locate(name: str, config: Config, is_main: bool) -> list[Endpoint]:
    """One for each replica."""
    named, settings, environ = PROFILES.get(name, Profile()), config.settings, config.environ
    if named.protocol == "local":
        return [Endpoint("local", profile=named)]
    row, where = (settings.endpoints or {}).get(name, {}), config.where("endpoints") + f".{name}"
    forced = PROTOCOLS.get(row.get("protocol", ""))
    family = _FAMILIES.get(protocol := forced or named.protocol, protocol)

    source = named.url_variable or "--base-url"
    urls = [environ.get(named.url_variable, "").strip().strip("\"'").strip() or named.base_url]
    if is_main and settings.base_url:
        source, urls = "--base-url", [settings.base_url.strip().strip("\"'").strip()]
    elif "base_url" in row or name not in PROFILES:
        source, urls = f"{where}.base_url", row.get("base_url", [""])

    key_variable, named_by = named.key_variable, None
    if is_main and settings.api_key_env:
        key_variable, named_by = settings.api_key_env, "--api-key-env"
    elif "api_key_env" in row:
        key_variable, named_by = row["api_key_env"], f"{where}.api_key_env"
    key = _key(key_variable, named_by, environ)
    headers = _filled(row.get("headers", {}), f"{where}.headers", environ)
    token = "" if key else _key(named.token_variable, None, environ)
    usual = {name: _key(variable, None, environ) for name, variable in named.header_variables}
    usual |= {"authorization": token and f"Bearer {token}"}
    if is_main and settings.header:
        headers |= _filled(settings.header, config.where("header"), environ)

    found = []
    for url in urls:
        parts = _address(url, source, family, named.default_path)
        assert parts.hostname
        known = profiles.at_host(parts.hostname)
        is_vendor = name in PROFILES and name not in profiles.PROTOCOL_NAMES
        profile = named if is_vendor else known or Profile()
        if known is named and not (key or token or headers or parts.username):
            raise UsageError(
                f"{parts.hostname} needs a key. Set {key_variable}, or use --env-file."
            )
        own = {k: v for k, v in usual.items() if v and known in (None, named)}
        # Azure's older routes, which do not end in /v1, have only chat completions.
        is_modern = profile.protocol == "responses" and parts.path.endswith("/v1")
        found.append(
            Endpoint(
                family,
                parts.geturl(),
                parts.hostname,
                key,
                (token and named.token_variable)
                or key_variable
                or f"api_key_env for the endpoint {name}",
                profile=profile,
                speaks=forced or ("responses" if is_modern else "chat"),
                headers=tuple((own | headers).items()),
                url_source=source,
            )
        )
    return found


def _key(variable: str, named_by: str | None, environ: Mapping[str, str]) -> str:
    key = environ.get(variable, "").strip()
    if named_by and not key:
        # The name is not repeated, in case the key itself was given by mistake.
        raise UsageError(f"{named_by} names a variable that is not set. Set it, or use --env-file.")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds characters that no key has. Copy it again.")
    return key


def _filled(headers: Mapping[str, str], where: str, environ: Mapping[str, str]) -> dict[str, str]:
    filled = {}
    for name, written in headers.items():

        def value_of(match: re.Match[str], name: str = name, written: str = written) -> str:
            if not (variable := match[1] or match[2]):
                return "$"
            if not (value := environ.get(variable, "").strip()):
                # What follows a $ in the middle of a value may be part of a secret.
                which = match[0] if match[0] in written.split() else "a variable"
                fix = "Set it, or write $$ for a dollar sign."
                raise UsageError(f"{where}: {name} names {which}, which is not set. {fix}")
            return value

        filled[name] = text = VARIABLE.sub(value_of, written)
        if not (text.isascii() and text.isprintable()):
            raise UsageError(f"{where}: {name} holds more than printable ASCII. Correct it.")
    return filled


def _address(written: str, source: str, family: str, default_path: str) -> SplitResult:
    if not written:
        raise UsageError(f"{source} is not set. Set it to the server's address.")
    try:
        parts = urlsplit(_ollama_url(written) if family == "ollama" else written)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must start with http:// or https://")
        if not written.isprintable() or " " in written:
            raise ValueError("it holds a space")
    except ValueError as exc:
        raise UsageError(f"{source} {public_url(written)!r} is not an address: {exc}.") from exc
    path = parts.path.rstrip("/") or default_path
    # The path of each request adds /v1 or /api itself for the other two.
    return parts._replace(path=path if family == "openai" else path.removesuffix("/v1"))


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
