"""A server as jobs see it: there when it is called, and started again if it has gone."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING

import anyio

from batchrun.agent.mcp import process
from batchrun.agent.mcp.listing import McpEntry
from batchrun.agent.mcp.process import Pipes
from batchrun.core.clock import Clock
from batchrun.core.errors import ToolUnavailable, needing
from batchrun.core.messages import Json

if TYPE_CHECKING:
    from batchrun.agent.mcp.connection import Connection

_MAX_SENDS = 20  # each further one follows a death that some other call caused


class McpServer:
    def __init__(
        self, entry: McpEntry, start: Callable[[], AbstractAsyncContextManager[Pipes]]
    ) -> None:
        self.entry, self._start = entry, start
        self._current: Connection | None = None
        self._is_legacy = False

    @classmethod
    def unconfined(cls, entry: McpEntry, environ: Mapping[str, str] = os.environ) -> "McpServer":
        return cls(entry, partial(process.started, entry, environ))

    def __reduce__(self) -> tuple[object, ...]:
        """A Ray worker starts its own, with its node's variables."""
        return McpServer.unconfined, (self.entry,)

    async def connect(self) -> "Connection":
        """Raises ToolUnavailable if it cannot start."""
        with needing("mcp"):
            from batchrun.agent.mcp.connection import Connection

        if (old := self._current) and old.is_over:
            await asyncio.wait([old.task])  # it may hold a port or a lock
        if (connection := self._current) is None or (connection is old and old.is_over):
            connection = self._current = Connection(self.entry, self._start, self._is_legacy)
        try:
            await connection.ready()
        except ToolUnavailable:
            if connection.is_legacy or not (self.entry.command and connection.has_died):
                raise
            # Those on the Python SDK up to 1.9.0 die at a request that they do not know.
            self._is_legacy = True
            return await self.connect()
        return connection

    async def call(self, tool: str, arguments: Json, timeout_s: float, clock: Clock) -> Json:
        """Waiting for a start, or behind another job's call, costs the job none of its time."""
        from batchrun.agent.mcp.connection import NotSent

        for _ in range(_MAX_SENDS):
            with contextlib.suppress(NotSent):
                connection = await self.connect()
                await connection.wait_for_turn()
                with clock.running(), anyio.move_on_after(timeout_s):
                    return await connection.call(tool, arguments)
                raise ToolUnavailable(
                    f"The MCP server {self.entry.name} did not answer a call to {tool} "
                    f"within {timeout_s:g} s."
                )
        raise ToolUnavailable(f"The MCP server {self.entry.name} keeps stopping.")

    async def aclose(self) -> None:
        if connection := self._current:
            connection.close()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([connection.task])
