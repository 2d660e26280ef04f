"""Output of any length, held in bounded memory."""

import asyncio
import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator

_CHUNK_BYTES = 2**16
_LARGEST_PIPE_BYTES = 2**20


class Output:
    """Keeps the start and the end of what is added, *limit* bytes in all."""

    def __init__(self, limit: int) -> None:
        self._head_size = limit // 2
        self._tail_size = limit - self._head_size
        self._head = b""
        self._tail = b""
        self._total = 0

    @property
    def cut_bytes(self) -> int:
        return self._total - len(self._head) - len(self._tail)

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._tail_size :]

    def text(self) -> str:
        note = f"\n[... {self.cut_bytes} of {self._total} bytes cut ...]\n"
        middle = note.encode() if self.cut_bytes else b""
        return (self._head + middle + self._tail).decode(errors="replace")


class Pipe:
    """A named pipe that carries one command's output, which begins after the byte *mark*."""

    def __init__(self, path: str, output: Output, mark: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._path, self._output, self._mark = path, output, mark
        self._file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0)  # noqa: SIM115
        self.has_started = False
        self.is_open = True

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # A writer of our own keeps the pipe from reading as ended, before and between others.
        loop, writer = asyncio.get_running_loop(), os.open(self._path, os.O_WRONLY)
        loop.add_reader(self._file.fileno(), self._read)
        try:
            yield
        finally:
            loop.remove_reader(self._file.fileno())
            os.close(writer)

    def drain(self) -> bool:
        """Take in what has been written. Returns whether every writer has gone."""
        for _ in range(_LARGEST_PIPE_BYTES // _CHUNK_BYTES + 1):
            if not self._read():
                break
        return not self.is_open

    def abandon(self) -> None:
        """Its writers go on, and it is emptied only now and then."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETPIPE_SZ, _LARGEST_PIPE_BYTES)

    def discard(self) -> bool:
        """Throw away what has been written. Returns whether every writer has gone."""
        with contextlib.suppress(OSError, ValueError):  # closed by another thread
            if self._file.read(_LARGEST_PIPE_BYTES) == b"":
                self.close()
        return self._file.closed

    def close(self) -> None:
        self._file.close()

    def _read(self) -> bool:
        data: bytes | None = self._file.read(_CHUNK_BYTES)
        self.is_open = data != b""
        if data and not self.has_started and self._mark in data:
            self.has_started = True
            self._output.add(data.partition(self._mark)[2])
        elif data:
            self._output.add(data)
        return bool(data)
