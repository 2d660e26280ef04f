"""Cutting a reply's bytes into frames, wherever the network happened to split them.

Only CR and LF end a line: U+2028 and its kin are legal inside JSON strings.
"""

from collections.abc import Iterator


class Lines:
    """One frame a line."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        return filter(bytes.strip, self._lines(chunk))

    def close(self) -> Iterator[bytes]:
        """Whatever the last line held, had it no ending."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        skip, self._after_cr = self._after_cr and chunk.startswith(b"\n"), chunk.endswith(b"\r")
        chunk = chunk[1:] if skip else chunk
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        if unfinished:
            self._partial.append(unfinished)
        return lines


class Events(Lines):
    """Server-sent events: one frame for the data of each."""

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        for line in self._lines(chunk):
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                frame, self._data = b"\n".join(self._data), []
                if frame.strip() not in (b"[DONE]", b""):  # it also follows errors
                    yield frame


class Whole(Lines):
    """A body that is not declared as a stream. It is one frame, unless it turns out to be one."""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._partial.append(chunk)
        return iter(())

    def close(self) -> Iterator[bytes]:
        body = b"".join(self._partial).strip()
        if body.startswith((b"data:", b"event:", b":")):
            return Events().feed(body + b"\n\n")
        if b"}\n{" in body:
            return Lines().feed(body + b"\n")
        return iter([body] if body else [])


def for_content_type(content_type: str) -> Lines:
    if "event-stream" in content_type:
        return Events()
    return Lines() if "ndjson" in content_type else Whole()
