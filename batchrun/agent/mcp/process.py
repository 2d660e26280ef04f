"""A stdio server's process, which ends with this one however that ends.

It joins the process group of a keeper: a shell that waits on a pipe, and kills the group once
the pipe closes. A process that leaves the group is out of its reach.
"""

import contextlib
import os
import secrets
import shlex
import signal
import stat
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import NamedTuple

import anyio

from batchrun.agent.mcp.listing import McpEntry
from batchrun.core.clock import Clock
from batchrun.environment.host import Host
from batchrun_sandbox.workspace import Workspace

# The variables that a server gets unasked. No key is among them.
_INHERITED = (
    *("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)
_KEEPER = "trap '' HUP INT TERM; read _; kill -s TERM 0; sleep 1; kill -s KILL 0"
_GRACE_S = 0.5


class Pipes(NamedTuple):
    """Our ends of a server's streams, none of which blocks."""

    stdin: int
    stdout: int
    stderr: int
    exit_code: Callable[[], int | None]


async def write_all(descriptor: int, data: bytes) -> None:
    """If the reader has gone, the data is lost. Its output then ends, which is reported."""
    left = memoryview(data)
    while left:
        await anyio.wait_writable(descriptor)
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            continue
        except OSError:
            return


@contextlib.asynccontextmanager
async def started(entry: McpEntry, environ: Mapping[str, str]) -> AsyncIterator[Pipes]:
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    folder = os.path.join(entry.folder, os.path.expanduser(entry.cwd))
    with subprocess.Popen(
        ["/bin/sh", "-c", _KEEPER],
        stdin=pipe,
        stdout=nowhere,
        stderr=nowhere,
        cwd="/",
        env={"PATH": os.defpath},
        process_group=0,
    ) as keeper:
        try:
            server = subprocess.Popen(
                entry.argv,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                cwd=folder if entry.cwd or os.path.isdir(folder) else None,  # as on another node
                env={k: environ[k] for k in _INHERITED if k in environ} | entry.variables,
                process_group=keeper.pid,
            )
        except OSError:
            keeper.kill()
            raise
        with server:
            assert server.stdin and server.stdout and server.stderr
            ends = [file.fileno() for file in (server.stdin, server.stdout, server.stderr)]
            for end in ends:
                os.set_blocking(end, False)
            try:
                yield Pipes(ends[0], ends[1], ends[2], server.poll)
            finally:
                server.stdin.close()
                await _end(server, keeper.pid)


async def _end(server: subprocess.Popen[bytes], group: int) -> None:
    try:
        for number in (signal.SIGTERM, 0):
            with anyio.move_on_after(_GRACE_S, shield=True):
                while server.poll() is None:
                    await anyio.sleep(0.01)
            _signal(group, number)
    finally:
        _signal(group, signal.SIGKILL)
        server.kill()


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


# Opened for both reading and writing, a pipe does not wait for its other end.
_ENDS = {
    "IN": os.O_RDWR,
    "OUT": os.O_RDONLY,
    "ERR": os.O_RDONLY,
    "CODE": os.O_RDONLY,
    "LIFE": os.O_RDWR,
}
# The command arrives on the pipe, so that its variables are in no file and no list of processes.
# The server is killed when LIFE closes, and its exit code goes to CODE.
_START = """exec 3<"$IN" 4>"$OUT" 5>"$ERR" 6>"$CODE" 7<"$LIFE" >/dev/null 2>&1 || exit
unset IN OUT ERR CODE LIFE
{
    (exec <&3 >&4 2>&5 3<&- 4>&- 5>&- 6>&- 7<&-; IFS= read -r -d '' start; eval "$start") &
    server=$!
    exec 3<&- 4>&- 5>&-
    (read -r <&7; kill -KILL $server) &
    wait $server
    echo $? >&6
    kill -KILL %%
} &"""


@contextlib.asynccontextmanager
async def started_confined(
    entry: McpEntry, host: Host, workspace: Workspace
) -> AsyncIterator[Pipes]:
    names = {end: f".mcp-{secrets.token_hex(8)}" for end in _ENDS}
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as named:
            ends = []
            for end, flags in _ENDS.items():
                os.mkfifo(path := f"{workspace.scratch}/{names[end]}", 0o600)
                named.callback(_remove, path)
                # A job's background process could have put something else in its place.
                ends.append(os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW))
                held.callback(os.close, ends[-1])
                if not stat.S_ISFIFO(os.fstat(ends[-1]).st_mode):
                    raise ValueError("its pipe was replaced")
            wait_s = entry.start_timeout
            done = await host.commands.run(
                workspace, _START, wait_s, Clock(float("inf")), home_files=names
            )
        if done.exit_code != 0:
            raise ValueError(done.stopped or done.output or "its pipes could not be opened")
        variables = [shlex.quote(f"{name}={value}") for name, value in entry.variables.items()]
        start = f"export {' '.join(variables)}; " if variables else ""
        start += f"cd -- {shlex.quote(entry.cwd or '.')} && exec {shlex.join(entry.argv)}\0"
        await write_all(ends[0], start.encode())
        yield Pipes(ends[0], ends[1], ends[2], partial(_exit_code, ends[3], bytearray()))


def _exit_code(descriptor: int, heard: bytearray) -> int | None:
    with contextlib.suppress(BlockingIOError):
        heard += os.read(descriptor, 4 - len(heard))
    return int(heard) if heard.strip().isdigit() else None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
