"""How the SDK's client reaches a server.

The SDK's own stdio transport starts the process too. This one takes any pipes, so that the
process can be in a sandbox, or tied to the runner's life.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import httpx2
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from batchrun.agent.mcp.listing import McpEntry
from batchrun.agent.mcp.process import Pipes, write_all

MAX_MESSAGE_BYTES = 32 * 2**20
_KEPT_BYTES = 2**14
_CONNECT_S = 30.0


class Diagnostics:
    """What is known of a server beside its messages, to explain a failure."""

    def __init__(self) -> None:
        self.said = b""  # the end of its standard error, and of any other stray output
        self.ending = ""
        self.status: int | None = None  # of the latest HTTP refusal
        self.has_hung_up = anyio.Event()

    def hear(self, data: bytes) -> None:
        self.said = (self.said + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]


@contextlib.asynccontextmanager
async def over_http(entry: McpEntry, diagnostics: Diagnostics) -> AsyncIterator[Any]:
    async def note(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            diagnostics.status = None if response.is_success else response.status_code

    if entry.type == "sse":
        async with sse_client(
            entry.url, entry.headers, _CONNECT_S, 86_400, max_sse_event_size=MAX_MESSAGE_BYTES
        ) as streams:
            yield streams
        return
    async with (
        httpx2.AsyncClient(
            headers=entry.headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_S),  # each call has its own
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [note]},
        ) as client,
        streamable_http_client(
            entry.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


@contextlib.asynccontextmanager
async def over_pipes(
    process: AbstractAsyncContextManager[Pipes], diagnostics: Diagnostics
) -> AsyncIterator[Any]:
    heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
    with heard, incoming, outgoing, unsent:
        async with process as pipes, anyio.create_task_group() as tasks:
            tasks.start_soon(_read_messages, pipes, heard, diagnostics)
            tasks.start_soon(_write_messages, pipes.stdin, unsent)
            tasks.start_soon(_read_errors, pipes, diagnostics)
            try:
                yield incoming, outgoing
            finally:
                tasks.cancel_scope.cancel()


async def _chunks(descriptor: int, pipes: Pipes) -> AsyncIterator[bytes]:
    """Until the server's end, even if a child of it holds the pipe open."""
    while True:
        has_exited = pipes.exit_code() is not None
        with anyio.move_on_after(0.5):
            await anyio.wait_readable(descriptor)
        try:
            if not (chunk := os.read(descriptor, 2**16)):
                return
            yield chunk
        except BlockingIOError:
            if has_exited:
                return


async def _read_errors(pipes: Pipes, diagnostics: Diagnostics) -> None:
    async for chunk in _chunks(pipes.stderr, pipes):
        diagnostics.hear(chunk)


async def _read_messages(
    pipes: Pipes, heard: ObjectSendStream[SessionMessage | Exception], diagnostics: Diagnostics
) -> None:
    pending = bytearray()
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        async for chunk in _chunks(pipes.stdout, pipes):
            pending += chunk
            if len(pending) > MAX_MESSAGE_BYTES:
                diagnostics.ending = f"it sent a message of over {MAX_MESSAGE_BYTES // 2**20} MiB"
                break
            if b"\n" in chunk:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if message := _parse(line, diagnostics):
                        await heard.send(message)
        else:
            await anyio.sleep(0.05)  # for its last words and its exit code
            code = pipes.exit_code()
            diagnostics.ending = "it exited" + (f" with code {code}" if code else "")
    diagnostics.has_hung_up.set()
    await heard.aclose()


def _parse(line: bytearray, diagnostics: Diagnostics) -> SessionMessage | None:
    try:
        text = line.decode(errors="replace")
        return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
    except ValueError:  # a banner, or a stray print
        diagnostics.hear(bytes(line) + b"\n")
        return None


async def _write_messages(descriptor: int, unsent: ObjectReceiveStream[SessionMessage]) -> None:
    async for item in unsent:
        text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        await write_all(descriptor, f"{text}\n".encode())
