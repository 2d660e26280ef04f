"""Output of any length, held in bounded memory."""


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
