"""The tools of a run's MCP servers."""

import contextlib
import importlib
import json
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from batchrun.agent.mcp import process
from batchrun.agent.mcp.listing import McpEntry, read_entries
from batchrun.agent.mcp.server import McpServer
from batchrun.core import jsontext, schemas, tool
from batchrun.core.errors import BatchrunError, ToolError, ToolUnavailable, UsageError, needing
from batchrun.core.job import BUILTIN_TOOLS
from batchrun.core.messages import Json
from batchrun.core.pictures import Picture, picture_of
from batchrun.core.tool import Tool
from batchrun.environment.context import AttemptContext
from batchrun.environment.host import Host, HostSettings, command_variables
from batchrun.settings.sources import Config

if TYPE_CHECKING:
    from batchrun.agent.mcp.connection import Connection


class McpTool(Tool):
    given_schema = None
    wants_context = False

    def __init__(self, server: McpServer, version: str, name: str, listed: Json) -> None:
        self.server, self.name, self.own_name = server, name, listed["name"]
        self.spec = {
            "name": name,
            "description": listed.get("description") or listed.get("title") or listed["name"],
            "parameters": parameters_of(listed["inputSchema"]),
        }
        # Without `env` and `headers`, so that a new token makes no other tool of it.
        self.origin = jsontext.encode([server.entry.argv, server.entry.url, version])

    def check(self, arguments: Json) -> Json:
        """The server checks them. Models write null for an argument that they mean to leave out."""
        required, known = (self.spec["parameters"][key] for key in ("required", "properties"))
        return {
            name: value
            for name, value in arguments.items()
            if value is not None or name in required or _takes_null(known.get(name))
        }


def _takes_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type")
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    is_named = "null" in (kinds if isinstance(kinds, list) else [kinds]) or schema.get("nullable")
    return bool(is_named or None in schema.get("enum", ()) or any(map(_takes_null, choices)))


class McpCalls:
    """One attempt's. It has sandboxed servers of its own, which start at the first call."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._confined: dict[McpServer, McpServer] = {}

    async def call(self, tool: McpTool, arguments: Json) -> tuple[str, tuple[Picture, ...]]:
        """The result's text and pictures."""
        context, server = self._context, tool.server
        if server.entry.sandbox:
            start = partial(process.started_confined, server.entry, context.host, context.workspace)
            server = self._confined.setdefault(server, McpServer(server.entry, start))
        timeout_s = context.job.limits.tool_timeout
        result = await server.call(tool.own_name, arguments, timeout_s, context.clock)
        text, pictures = read_result(result)
        text = server.entry.mask(text, is_result=True)
        if result.get("isError"):
            raise ToolError(text or "the tool failed, and did not say why.")
        return text, pictures

    async def aclose(self) -> None:
        if self._confined:
            await close_all(self._confined.values())


def servers_of(tools: Iterable[Tool]) -> set[McpServer]:
    return {tool.server for tool in tools if isinstance(tool, McpTool)}


async def start_servers(
    config: Config, taken: Iterable[str], stack: contextlib.AsyncExitStack
) -> dict[str, McpTool]:
    """Start every server, until *stack* closes. Returns their tools, or raises UsageError."""
    entries = read_entries(config.settings.mcp, config.environ)
    with needing("mcp"):
        importlib.import_module("mcp")
    _check_names(entries, [*BUILTIN_TOOLS, "all", "none", *taken])
    servers = [McpServer.unconfined(entry, config.environ) for entry in entries]
    stack.push_async_callback(close_all, servers)
    found: dict[McpServer, list[McpTool]] = {server: [] for server in servers}
    failures: list[BatchrunError] = []

    async def start(server: McpServer) -> None:
        try:
            is_confined = server.entry.sandbox
            connection = await (_try_out(server.entry, config) if is_confined else server.connect())
            found[server] = _tools_of(server, connection)
        except BatchrunError as exc:
            failures.append(exc)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for server in servers:
            tasks.start_soon(start, server)
    if failures:
        raise UsageError(f'{failures[0]}\nCorrect its entry, or mark it "disabled": true.')
    return {tool.name: tool for tools in found.values() for tool in tools}


async def _try_out(entry: McpEntry, config: Config) -> "Connection":
    """Start a sandboxed server on an empty workspace, only to learn its tools."""
    settings = config.settings
    with contextlib.closing(Host(HostSettings.of(settings), {}, config.tmpdir)) as host:
        variables = command_variables(settings, config.environ)
        await host.enable_commands(variables, config.environ.get("PATH", ""))
        workspace = host.workspaces.new()
        server = McpServer(entry, partial(process.started_confined, entry, host, workspace))
        try:
            return await server.connect()
        except ToolUnavailable as exc:
            advice = "In the sandbox it sees only the system, --venv and --allow-read."
            raise UsageError(f"{exc}\n{advice}") from exc
        finally:
            with anyio.CancelScope(shield=True):
                await server.aclose()
                await host.commands.end(workspace)
                await host.disk.run(workspace.remove)


async def close_all(servers: Iterable[McpServer]) -> None:
    with anyio.CancelScope(shield=True):
        async with anyio.create_task_group() as tasks:
            for server in servers:
                tasks.start_soon(server.aclose)


def _tools_of(server: McpServer, connection: "Connection") -> list[McpTool]:
    name = server.entry.name
    if not (listed := connection.tools):
        raise UsageError(f"The MCP server {name} has no tools.")
    names = tool.names_of(name, [tool["name"] for tool in listed])
    try:
        return [McpTool(server, connection.version, names[tool["name"]], tool) for tool in listed]
    except (TypeError, ValueError, RecursionError) as exc:
        raise UsageError(f"The MCP server {name} has a tool whose schema is not valid.") from exc


def _check_names(entries: list[McpEntry], taken: list[str]) -> None:
    for entry in entries:
        prefix = tool.prefix_of(entry.name)
        for name in taken:
            if name == entry.name.lower() or f"{name}{tool.SEPARATOR}".startswith(prefix):
                raise UsageError(
                    f"The MCP server {entry.name} is named like the tool {name}. Rename it."
                )


_MAX_PICTURES = 8


def parameters_of(schema: Json) -> Json:
    """A schema that vendors take: a plain object at the top, and no references, as Ollama needs.

    It may allow more than the original. The server has the last word.
    """
    root = schemas.without_references(schema)
    properties: Json = {}
    for key in ("anyOf", "oneOf", "allOf"):
        for choice in root.get(key) or ():
            properties |= choice.get("properties", {}) if isinstance(choice, dict) else {}
    properties |= root.get("properties") or {}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": root.get("required") or [],
    }
    return parameters | {key: root[key] for key in ("additionalProperties",) if key in root}


def read_result(result: Json) -> tuple[str, tuple[Picture, ...]]:
    """Its text, which notes whatever is not text, and its pictures."""
    texts: list[str] = []
    pictures: list[Picture] = []
    for block in result.get("content", ()):
        match block:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                texts.append(text)
            case {"type": "resource_link"}:
                texts.append(f"[{block['name']}: {block['uri']}]")
            case {"data": str(data)} | {"resource": {"blob": str(data)}}:
                kind = block.get("resource", block).get("mimeType") or "data"
                note = f"{jsontext.shorten(kind, 60)}, {len(data.rstrip('=')) * 3 // 4:,} bytes"
                has_room = kind.startswith("image/") and len(pictures) < _MAX_PICTURES
                if picture := has_room and picture_of(data):
                    pictures.append(picture)
                texts.append(f"[{note}]" if picture else f"[{note}, not shown]")
    structured = result.get("structuredContent")
    if structured is not None and not _is_told(structured, texts):
        texts.append(jsontext.as_text(structured))
    return "\n".join(texts), tuple(pictures)


def _is_told(data: Any, texts: list[str]) -> bool:
    """Most servers send structured content as text too, which the model need not read twice."""
    said = list(map(_parsed, texts))
    # The SDK wraps a plain value, and gives a list as a text for each item.
    inner = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    return data in said or (bool(texts) and inner in (*said, *texts, said, texts))


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
