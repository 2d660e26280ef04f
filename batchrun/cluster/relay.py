"""The pool of workers, held by a child process.

When Ray loses its head or this machine's node, it ends the process that is connected to it, with
no exception to catch. So that process is not the one that has the rows to write.
"""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio

from batchrun.cluster.pool import Pool
from batchrun.core.errors import RunStopped
from batchrun.core.result import StopReason

_EXIT_S = 3.0
_LOST = "The connection to Ray is lost: its head or this node has died. Start them again."


class Relay:
    """Calls the methods of a `Pool` in the child."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Ray lets workers import from the folder of the driver's script.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, sys.argv[0]],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the run, which still needs the workers
            )
        self._opening = asyncio.create_task(asyncio.open_connection(sock=self._socket))
        self._listening = asyncio.create_task(self._listen())

    async def call(self, method: str, *arguments: object) -> Any:
        _, writer = await asyncio.shield(self._opening)
        if self._listening.done():
            raise RunStopped(StopReason.SERVER_DOWN, _LOST)
        number = next(self._numbers)
        _send(writer, (number, method, arguments))
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            result = await answer
        finally:
            del self._waiting[number]
        if isinstance(result, Exception):
            raise result
        return result

    async def _listen(self) -> None:
        reader, _ = await self._opening
        try:
            async for number, result in _messages(reader):
                self._settle(number, result)
        finally:
            for number in self._waiting:
                self._settle(number, RunStopped(StopReason.SERVER_DOWN, _LOST))

    def _settle(self, number: int, result: object) -> None:
        if (answer := self._waiting.get(number)) and not answer.done():
            answer.set_result(result)

    async def aclose(self) -> None:
        """The child takes the end of its input, also after a kill, as the sign to leave Ray."""
        try:
            with anyio.move_on_after(_EXIT_S, shield=True):
                _, writer = await self._opening
                writer.transport.abort()
                while self._child.poll() is None:
                    await anyio.sleep(0.02)
        finally:
            self._child.kill()
            self._child.wait()


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.writelines((len(data).to_bytes(8), data))


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            size = int.from_bytes(await reader.readexactly(8))
            yield pickle.loads(await reader.readexactly(size))


async def _serve() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)))
    pool = Pool()

    async def answer(number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            _send(writer, (number, await pool.call(method, *arguments)))
        except Exception as exc:  # noqa: BLE001
            _send(writer, (number, exc))

    async with anyio.create_task_group() as tasks:
        async for message in _messages(reader):
            tasks.start_soon(answer, *message)
        tasks.cancel_scope.cancel()
    await pool.aclose()


if __name__ == "__main__":
    del sys.argv[0]
    asyncio.run(_serve())
