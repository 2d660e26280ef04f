"""A stdio server's process, which ends with this one however that ends.

It joins the process group of a keeper: a shell that waits on a pipe, and kills the group once
the pipe closes. A process that leaves the group is out of its reach.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

import anyio

from batchrun.agent.mcp.listing import Entry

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
async def started(entry: Entry, environ: Mapping[str, str]) -> AsyncIterator[Pipes]:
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
