import io
import os
from collections.abc import Callable
from typing import Any


class Sink(io.RawIOBase):
    """A file that stands for *descriptor*, and hands whatever is written to *take*."""

    def __init__(self, descriptor: int, take: Callable[[bytes], object]) -> None:
        self._descriptor, self._take = descriptor, take

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._take(taken := bytes(data))
        return len(taken)

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)
