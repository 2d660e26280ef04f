"""Sockets that commands reach on their own loopback, and that this process answers."""

import asyncio
import contextlib
import fcntl
import os
import socket
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import BinaryIO

import anyio.to_thread

from batchrun_sandbox import launcher
from batchrun_sandbox.errors import NotStarted
from batchrun_sandbox.launcher.binder import NS_GET_USERNS
from batchrun_sandbox.policy import SYSTEM_PATH

Address = tuple[str, int]
Handler = Callable[[socket.socket], Awaitable[None]]  # which closes the socket
StreamHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

MAX_CONNECTIONS = 128  # of one sandbox, since each takes descriptors that all jobs share
_WAIT_S = 20.0
_PAUSE_S = 0.1
_FIRST_FREE_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"


async def listen_beside(pid: int, addresses: Iterable[Address]) -> list[socket.socket]:
    """Listen in the network namespace of the process *pid*, which must not be our own."""
    try:
        return await anyio.to_thread.run_sync(_listen, pid, addresses)
    except (PermissionError, FileNotFoundError, TimeoutError) as exc:
        raise NotStarted(f"its network cannot be entered: {exc}") from exc


def _listen(pid: int, addresses: Iterable[Address]) -> list[socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs, _network_of(pid) as network:
        argv, env = launcher.command("binder")
        argv += [str(network.fileno()), *(str(part) for pair in addresses for part in pair)]
        with (
            subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[network.fileno()],
                cwd="/",
                env=env,
                start_new_session=True,
            ) as binder,
            contextlib.ExitStack() as on_failure,
        ):
            on_failure.callback(binder.kill)
            theirs.close()
            ours.settimeout(_WAIT_S)
            made = []
            while (heard := socket.recv_fds(ours, 4096, 1))[1]:
                made.append(on_failure.enter_context(socket.socket(fileno=heard[1][0])))
                made[-1].set_inheritable(False)
            if heard[0] != b"done":
                raise NotStarted(f"its network cannot be entered: {heard[0].decode()}")
            on_failure.pop_all()
    return made


def open_low_ports(pid: int) -> None:
    """Let the sandbox of *pid* bind port 80 with no capability, as Docker does. This blocks."""
    with (
        contextlib.suppress(OSError, subprocess.SubprocessError),
        _network_of(pid) as network,
        open(fcntl.ioctl(network, NS_GET_USERNS), "rb", 0) as owner,
    ):
        held = owner.fileno(), network.fileno()
        argv = ["nsenter", f"--user=/dev/fd/{held[0]}", f"--net=/dev/fd/{held[1]}"]
        argv += ["--preserve-credentials", "/bin/sh", "-c", f"echo 0 >{_FIRST_FREE_PORT}"]
        env, nothing = {"PATH": SYSTEM_PATH}, subprocess.DEVNULL
        subprocess.call(
            argv, stdin=nothing, stderr=nothing, pass_fds=held, env=env, timeout=_WAIT_S
        )


@contextlib.contextmanager
def _network_of(pid: int) -> Iterator[BinaryIO]:
    with open(f"/proc/{pid}/ns/net", "rb", 0) as network:
        if os.path.samestat(os.fstat(network.fileno()), os.stat("/proc/self/ns/net")):
            raise NotStarted("no network of its own was found")
        yield network


class Acceptor:
    """Answers a bounded number of connections at once. The others wait their turn."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, listener: socket.socket, handler: Handler) -> None:
        listener.setblocking(False)
        self._start(self._accept(listener, handler), listener)

    def close(self) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has ended, and its tasks with it
            self._loop.call_soon_threadsafe(self._cancel)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._tasks:
                self._cancel()
                await asyncio.wait(self._tasks)

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Awaitable[None], held: socket.socket) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: held.close())

    async def _accept(self, listener: socket.socket, handler: Handler) -> None:
        while True:
            await anyio.wait_readable(listener)
            await self._slots.acquire()
            try:
                connection = listener.accept()[0]
            except OSError:  # it has gone, or descriptors are short
                self._slots.release()
                await asyncio.sleep(_PAUSE_S)
            else:
                self._start(self._answer(connection, handler), connection)

    async def _answer(self, connection: socket.socket, handler: Handler) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                handed = connection.dup()
                connection.close()
                await handler(handed)
        finally:
            self._slots.release()


async def with_streams(handler: StreamHandler, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    try:
        await handler(reader, writer)
        writer.close()
        await writer.wait_closed()
    finally:
        writer.transport.abort()
