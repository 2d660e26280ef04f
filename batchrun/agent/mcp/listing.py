"""The `{"mcpServers": {…}}` file. No message here repeats a value, since it may be a secret."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from batchrun.core import tool
from batchrun.core.errors import UsageError
from batchrun.settings.servers import headers as parse_headers

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]+|input:[^}]*)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth|cred|cookie|session|(^|_)pat$", re.I)
_URL_SECRET = re.compile(r"://[^/@:\s]*:([^/@\s]+)@|[?&][^=&\s]+=([^&\s]{12,})")
_HTTP = ("http", "streamable-http", "streamable_http", "streamableHttp")
_MIN_SECRET_CHARS = 6


class McpEntry(msgspec.Struct, kw_only=True):
    """One server. Keys that only other programs know are ignored."""

    name: str = ""
    folder: str = ""  # of the file that lists it
    type: str = ""
    command: str = ""
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    sandbox: bool = False
    start_timeout: Annotated[float, msgspec.Meta(gt=0)] = 60.0

    @property
    def argv(self) -> list[str]:
        return [self.command, *map(str, self.args)]

    @property
    def variables(self) -> dict[str, str]:
        return {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.env.items()}

    def mask(self, text: str, is_result: bool = False) -> str:
        """Without the entry's secrets. A result keeps what is plainly none, such as a folder."""
        named = (self.variables | self.headers).items()
        secrets = {value for name, value in named if not is_result or _SECRET_NAME.search(name)}
        secrets |= {value.split()[-1] for value in self.headers.values() if value in secrets}
        for value in (self.url, *self.argv, *self.variables.values()):
            secrets |= {"".join(groups) for groups in _URL_SECRET.findall(value)}
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_CHARS:
                text = text.replace(secret, "***").replace(json.dumps(secret)[1:-1], "***")
        return text


def read_entries(files: Iterable[str], environ: Mapping[str, str]) -> list[McpEntry]:
    entries: dict[str, McpEntry] = {}
    for file in dict.fromkeys(files):
        for name, fields in _servers_in(file).items():
            if isinstance(fields, dict) and fields.get("disabled") is True:
                continue
            try:
                entry = _entry(name, fields, Path(file).absolute().parent, environ)
            except ValueError as exc:
                raise UsageError(f"{file}, server {name!r}: {exc}. Correct it.") from exc
            if (first := entries.setdefault(tool.prefix_of(name), entry)) is not entry:
                raise UsageError(
                    f"{file}: the servers {first.name!r} and {name!r} would give their tools "
                    "the same names. Rename one."
                )
    return list(entries.values())


def _servers_in(file: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(file).read_bytes())
    except OSError as exc:
        raise UsageError(f"--mcp {file}: {exc.strerror}. Check the path.") from exc
    except (ValueError, RecursionError) as exc:
        raise UsageError(
            f"--mcp {file} is not JSON ({exc}). Remove any comment or trailing comma."
        ) from exc
    match content:
        case {"mcpServers": dict(servers)} | {"servers": dict(servers)} if servers:
            return servers
    raise UsageError(
        f"--mcp {file} lists no servers. "
        'Write {"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}.'
    )


def _entry(name: str, fields: Any, folder: Path, environ: Mapping[str, str]) -> McpEntry:
    if not isinstance(fields, dict):
        raise ValueError("it must be an object with a command or a url")
    fields = {"url": fields.get("serverUrl") or fields.get("httpUrl")} | fields | {"name": name}
    known = {k: v for k, v in fields.items() if k in McpEntry.__struct_fields__ and v is not None}
    entry = msgspec.convert(_filled(known, environ), McpEntry)
    if bool(entry.command) == bool(entry.url):
        raise ValueError("it needs either a command or a url")
    if entry.command:
        if "\0" in "".join([*entry.argv, entry.cwd, *entry.env, *entry.variables.values()]):
            raise ValueError("it holds a NUL")
        if not all(key and "=" not in key for key in entry.env):
            raise ValueError("env has a name that no variable can have")
        entry.type = "stdio"
        entry.folder = str(folder)
        return entry
    if entry.sandbox:
        raise ValueError("only a server with a command can run in the sandbox")
    if not entry.url.startswith(("http://", "https://")):
        raise ValueError("its url must begin with http:// or https://")
    if entry.type not in ("", "sse", *_HTTP):
        raise ValueError("with a url, its type must be http or sse")
    try:
        entry.headers = parse_headers(entry.headers)
    except ValueError as exc:
        raise ValueError(f"headers {exc}") from exc
    for header, value in entry.headers.items():
        if not (value and value.isascii() and value.isprintable()):
            raise ValueError(f"the header {header} must be one line of ASCII")
    is_sse = entry.type == "sse" or (not entry.type and entry.url.split("?")[0].endswith("/sse"))
    entry.type = "sse" if is_sse else "http"
    return entry


def _filled(value: Any, environ: Mapping[str, str]) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if (text := environ.get(found[1]) or found[2]) is None:
            raise ValueError(f"the variable {found[1]} is not set")
        return text

    if isinstance(value, dict):
        return {key: _filled(item, environ) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, environ) for item in value]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
