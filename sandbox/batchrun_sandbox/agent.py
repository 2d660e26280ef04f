"""A command that talks to the runner over a socket, and whose standard output is kept whole."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from batchrun_sandbox.output import Output


class Whole(Output):
    """Keeps the first *limit* bytes, which may be many."""

    def __init__(self, limit: int) -> None:
        super().__init__(0)
        self._limit, self._kept = limit, bytearray()

    @property
    def cut_bytes(self) -> int:
        return self._total - len(self._kept)

    def add(self, data: bytes) -> None:
        self._total += len(data)
        self._kept += data[: self._limit - len(self._kept)]

    def text(self) -> str:
        return self._kept.decode(errors="replace")


@dataclass
class ExternalAgent:
    # Takes over a listener that the command can reach, and returns the command's variables.
    receive: Callable[[socket.socket], Mapping[str, str]]
    max_answer_bytes: int
    stopped: str | None = None  # set it, and the sandbox ends with this as the cause
    answer: Whole = field(init=False)

    def __post_init__(self) -> None:
        self.answer = Whole(self.max_answer_bytes)
