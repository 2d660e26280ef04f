"""Measuring JSON without building it. Parsed, `[[],[],...]` takes twenty times its size."""

MAX_VALUES = 1_000_000
TOO_MANY = f"it holds more than {MAX_VALUES:,} JSON values"
_WINDOW = 2**16


class Shape:
    """Follows JSON text that arrives in pieces, in time linear in their size."""

    def __init__(self) -> None:
        self.values = 0  # an array or object that is empty counts twice
        self.depth = 0
        self._in_string = False
        self._escape = b""

    @property
    def is_closed(self) -> bool:
        return self.values > 0 and self.depth <= 0 and not self._in_string

    def feed(self, piece: bytes | bytearray | str) -> None:
        for start in range(0, len(piece), _WINDOW):
            window = piece[start : start + _WINDOW]
            data = window.encode(errors="replace") if isinstance(window, str) else window
            data = (self._escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" if data.endswith(b"\\") else b""
            parts = data.split(b'"')
            bare = b"".join(parts[self._in_string :: 2])
            self._in_string ^= len(parts) % 2 == 0
            opened = bare.count(b"{") + bare.count(b"[")
            self.depth += opened - bare.count(b"}") - bare.count(b"]")
            self.values += opened + bare.count(b",")


def values_in(text: bytes | bytearray | str) -> int:
    shape = Shape()
    shape.feed(text)
    return shape.values


def has_too_many(text: bytes | bytearray | str) -> bool:
    return len(text) > MAX_VALUES and values_in(text) > MAX_VALUES
