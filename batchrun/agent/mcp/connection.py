"""One life of a server: from its start until it is closed, dies or is found to hang."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import anyio
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import Implementation

from batchrun.agent.mcp.listing import McpEntry
from batchrun.agent.mcp.process import Pipes
from batchrun.agent.mcp.transports import Diagnostics, over_http, over_pipes
from batchrun.core import jsontext
from batchrun.core.errors import BatchrunError, ToolError, ToolUnavailable
from batchrun.core.messages import Json
from batchrun.version import __version__

MAX_TOOLS = 2000
_LIFE_SIGN_S = 2.0
_MAX_UNANSWERED = 3
_CLOSING_S = 3.0

# Or Python would print each of the SDK's complaints, and cron would mail them.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


class NotSent(ToolUnavailable):
    """The call had no effect, so a new connection may take it."""


class Connection:
    """Has a task of its own, since the SDK's client must be left by the task that entered it."""

    def __init__(
        self,
        entry: McpEntry,
        start: Callable[[], AbstractAsyncContextManager[Pipes]],
        is_legacy: bool,
    ) -> None:
        """*is_legacy* says to begin with the handshake that came before `server/discover`."""
        self.is_legacy = is_legacy or entry.type == "sse"
        self._entry, self._diagnostics = entry, Diagnostics()
        self.tools: list[Json] = []
        self.version = ""
        self._client: Client | None = None
        self._failure: BaseException | None = None
        self._settled, self._turn = anyio.Event(), anyio.Lock()
        self._in_flight = self._unanswered = 0
        self._is_doubted = self._is_closed = False
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._live(start))

    @property
    def is_over(self) -> bool:
        return self._is_closed or self.task.done() or self._diagnostics.has_hung_up.is_set()

    @property
    def has_died(self) -> bool:
        return self._diagnostics.ending.startswith("it exited")

    def close(self) -> None:
        """Begin to end it. `task` is done once it has ended."""
        self._is_closed = True
        self._diagnostics.has_hung_up.set()
        self._scope.deadline = anyio.current_time() + (_CLOSING_S if self._client else 0)

    async def ready(self) -> None:
        await self._settled.wait()
        if isinstance(self._failure, BatchrunError):  # the sandbox's
            raise self._failure
        if self._client is None:
            raise ToolUnavailable(self._explain("did not start", self._failure))

    async def wait_for_turn(self) -> None:
        """Hold a call back from a process that is stuck in another, and may have to be ended."""
        if self._entry.type == "stdio":
            async with self._turn:
                if (self._in_flight or self._is_doubted) and not self.is_over:
                    await self._await_life_sign()
        elif self._entry.type == "sse":  # whose stream may have broken unnoticed
            with anyio.move_on_after(_LIFE_SIGN_S) as waiting:
                await self._ping(waiting)
        if self.is_over:
            raise NotSent(self._explain("stopped", self._failure))

    async def call(self, tool: str, arguments: Json) -> Json:
        assert self._client
        self._in_flight += 1
        try:
            result = await self._client.call_tool(tool, arguments)
        except anyio.get_cancelled_exc_class():
            self._is_doubted = True
            self._unanswered += 1
            raise
        except SessionNotFoundError as exc:
            self.close()
            raise NotSent(self._explain("forgot the session", exc)) from None
        except Exception as exc:  # noqa: BLE001
            if not (isinstance(exc, ConnectionClosedError) or self.is_over):
                raise ToolError(self._entry.mask(self._cause(exc))) from None
            if self._entry.type != "http":  # where each call has a connection of its own
                self.close()
            raise ToolUnavailable(self._explain("stopped during a call", exc)) from None
        finally:
            self._in_flight -= 1
        self._unanswered = 0
        return result.model_dump(mode="json", by_alias=True, exclude_unset=True)

    async def _live(self, start: Callable[[], AbstractAsyncContextManager[Pipes]]) -> None:
        entry, diagnostics = self._entry, self._diagnostics
        client = Client(
            over_pipes(start(), diagnostics) if entry.command else over_http(entry, diagnostics),
            client_info=Implementation(name="batchrun", version=__version__),
            mode="legacy" if self.is_legacy else "auto",
            validate_tool_results=False,
            cache=None,
        )
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + entry.start_timeout
                async with client:
                    self.tools = await _list_tools(client)
                    self.version = client.server_info.version if client.server_info else ""
                    self._scope.deadline, self._client = float("inf"), client
                    self._settled.set()
                    await diagnostics.has_hung_up.wait()
            if self._client is None:
                diagnostics.ending = f"it did not answer within {entry.start_timeout:g} s"
        except Exception as exc:  # noqa: BLE001
            self._failure = exc
            while isinstance(self._failure, BaseExceptionGroup):
                self._failure = self._failure.exceptions[0]
        finally:
            self._is_closed = True
            self._settled.set()

    async def _await_life_sign(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._ping, tasks.cancel_scope)
            while self._in_flight:
                await anyio.sleep(0.02)
            if self._is_doubted:
                await anyio.sleep(_LIFE_SIGN_S)
                self.close()
            tasks.cancel_scope.cancel()
        if self._unanswered >= _MAX_UNANSWERED and not self._in_flight:
            self.close()  # it answers a ping, and nothing else

    async def _ping(self, waiting: anyio.CancelScope) -> None:
        assert self._client
        # Newer servers have no ping, but their refusal is as good a sign.
        with contextlib.suppress(Exception):
            try:
                await self._client.session.send_ping()
            except ConnectionClosedError:
                self.close()
        self._is_doubted = False
        waiting.cancel()

    def _explain(self, what: str, error: BaseException | None) -> str:
        cause = self._diagnostics.ending or self._cause(error) or "it was closed"
        text = f"The MCP server {self._entry.name} {what}: {self._entry.mask(cause).rstrip('.')}."
        said = self._entry.mask(self._diagnostics.said.decode(errors="replace"))
        if words := " ".join(said.split())[-400:]:
            text += f" It last wrote: {words}"
        return jsontext.repair_text(text)

    def _cause(self, error: BaseException | None) -> str:
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}"
        if isinstance(error, ConnectionClosedError) and error.__cause__:
            error = error.__cause__
        if response := getattr(error, "response", None):  # whose message has the whole address
            return f"HTTP {response.status_code}"
        text = (str(error) or type(error).__name__) if error else ""
        status = self._diagnostics.status
        is_http = isinstance(error, MCPError) and status
        return f"{text} (HTTP {status})" if is_http else text


async def _list_tools(client: Client) -> list[Json]:
    tools: list[Json] = []
    cursor = None
    if client.server_capabilities.tools is None:
        return tools
    for _ in range(MAX_TOOLS):
        page = await client.list_tools(cursor=cursor)
        tools += [tool.model_dump(mode="json", by_alias=True) for tool in page.tools]
        if len(tools) > MAX_TOOLS:
            break
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"it lists over {MAX_TOOLS:,} tools, or its list never ends")
