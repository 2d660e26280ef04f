"""A sandbox's only way out: an HTTP proxy, and a relay for each allowed loopback port.

It decides by the host and port that are asked for. It does not look inside a tunnel.
"""

import asyncio
import contextlib
import re
import socket
from collections.abc import Sequence
from functools import partial

from batchrun_sandbox.hosts import Grant, is_local
from batchrun_sandbox.listening import Acceptor, listen_beside, with_streams

_FIRST_PORT = 61080  # above those that the kernel hands out
_CONNECT_WAIT_S = 15.0
_CHUNK_BYTES = 2**16
_MAX_REFUSALS = 20
_REQUEST = re.compile(
    r"(?:CONNECT (?P<tunnel>[!-~]+)|(?P<method>[A-Z]+) http://(?:[^/?#@ ]*@)?(?P<host>[^/?# ]+)"
    r"(?P<path>[^ \r\n]*)) (?P<version>HTTP/1\.[01])"
)
_FOR_ONE_HOP = ("connection:", "keep-alive:", "proxy-")

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter


class _Refused(Exception):
    """With the status and the words that the client gets."""


class Proxy:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._grants = [Grant.parse(text) for text in allowed]
        self._relayed = {(ip, g.port or 0): g for g in self._grants for ip in g.loopbacks}
        taken = {port for _, port in self._relayed}
        self._port = next(port for port in range(_FIRST_PORT, 2**16) if port not in taken)
        self._refusals: dict[str, None] = {}
        self._server: Acceptor | None = None
        own = ",".join(
            dict.fromkeys(["localhost", "127.0.0.1", "::1", *dict(self._relayed.keys())])
        )
        url = f"http://127.0.0.1:{self._port}"
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": own}
        self.variables = lower | {name.upper(): value for name, value in lower.items()}

    async def open(self, pid: int) -> None:
        """Serve the sandbox that holds the process *pid*."""
        listeners = await listen_beside(pid, [("127.0.0.1", self._port), *self._relayed])
        self._server = Acceptor()
        for listener in listeners:
            grant = self._relayed.get(listener.getsockname()[:2])
            handler = partial(self._relay, grant) if grant else self._answer
            self._server.serve(listener, partial(with_streams, handler))

    def close(self) -> None:
        if server := self._server:
            self._server = None
            server.close()

    def take_refusals(self) -> str:
        """A line for each host that was refused since this was last asked."""
        refusals, self._refusals = self._refusals, {}
        return "".join(f"[{refusal}]\n" for refusal in refusals)

    async def _relay(self, grant: Grant, reader: Reader, writer: Writer) -> None:
        with contextlib.suppress(_Refused):
            await _splice(reader, writer, *await self._connect(grant))

    async def _answer(self, reader: Reader, writer: Writer) -> None:
        try:
            try:
                first, *headers = await _head(reader)
                if not (request := _REQUEST.fullmatch(first)):
                    raise ValueError(first)
                asked = Grant.parse(request["tunnel"] or request["host"])
                if asked.is_wild:
                    raise ValueError(first)
            except ValueError:
                raise _Refused(400, "This proxy takes CONNECT, or an http:// address.") from None
            port = asked.port or (443 if request["tunnel"] else 80)
            far_reader, far_writer = await self._connect(Grant(asked.host, port))
        except _Refused as refusal:
            status, words = refusal.args
            head = [f"HTTP/1.1 {status} {words}", f"Content-Length: {len(words) + 1}"]
            writer.write(_closing([*head, "Content-Type: text/plain"]) + f"{words}\n".encode())
            # Closing on an unread body would reset the connection, and lose these words.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    while await reader.read(_CHUNK_BYTES):
                        pass
            return
        if request["tunnel"]:
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            first = f"{request['method']} /{request['path'].removeprefix('/')} {request['version']}"
            headers = [line for line in headers if not line.lower().startswith("host:")]
            far_writer.write(_closing([first, f"Host: {asked}", *headers]))
        await _splice(reader, writer, far_reader, far_writer, is_plain=not request["tunnel"])

    async def _connect(self, asked: Grant) -> tuple[Reader, Writer]:
        grants = [grant for grant in self._grants if grant.covers(asked.host, asked.port or 0)]
        if not grants:
            raise self._refuse(f"{asked} was refused: --allow-host does not list it")
        try:
            resolve = asyncio.to_thread(
                socket.getaddrinfo, asked.host, asked.port, type=socket.SOCK_STREAM
            )
            found = [str(entry[4][0]) for entry in await resolve]
        except (OSError, UnicodeError):
            raise _Refused(502, f"{asked.host} has no address") from None
        # Anyone who can make a name below a wildcard chooses where it leads.
        if all(grant.is_wild for grant in grants) and any(map(is_local, found)):
            raise self._refuse(f"{asked} was refused: a wildcard may not lead to a local address")
        for address in found:  # and not the name, which could change its answer
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_CONNECT_WAIT_S):
                    return await asyncio.open_connection(address, asked.port)
        raise _Refused(502, f"{asked} does not answer")

    def _refuse(self, words: str) -> _Refused:
        if len(self._refusals) < _MAX_REFUSALS:
            self._refusals[words] = None
        return _Refused(403, words)


async def _head(reader: Reader) -> list[str]:
    try:
        return (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    except asyncio.LimitOverrunError as exc:
        raise ValueError("the head is too long") from exc


def _closing(head: list[str]) -> bytes:
    """One request a connection, since the next may be for another host."""
    kept = [line for line in head if not line.lower().startswith(_FOR_ONE_HOP)]
    return _joined([*kept, "Connection: close"])


def _joined(head: list[str]) -> bytes:
    return "\r\n".join([*head, "", ""]).encode("latin-1")


async def _splice(
    reader: Reader, writer: Writer, far_reader: Reader, far_writer: Writer, is_plain: bool = False
) -> None:
    async def send() -> None:
        if not await _copy(reader, far_writer):
            far_writer.transport.abort()

    sending = asyncio.create_task(send())
    try:
        with contextlib.suppress(ValueError):
            while is_plain:
                head = await _head(far_reader)
                is_plain = head[0][9:10] == "1"  # such as 100 Continue, which another follows
                writer.write(_joined(head) if is_plain else _closing(head))
            if await _copy(far_reader, writer):
                await sending
    finally:
        sending.cancel()
        far_writer.close()


async def _copy(source: Reader, target: Writer) -> bool:
    """Returns whether it reached the end."""
    try:
        while data := await source.read(_CHUNK_BYTES):
            target.write(data)
            await target.drain()
        target.write_eof()
    except (OSError, RuntimeError):  # uvloop's word for a transport that has closed
        return False
    return True
