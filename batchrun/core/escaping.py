"""Characters that a terminal would obey, written out so that it shows them."""

import io
import os
import re
from collections.abc import Callable
from typing import Any

# Control characters but for tab and newline, and those that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_json(text: str) -> str:
    """JSON stays JSON of the same value. By itself it escapes only the first 32 of these."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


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
