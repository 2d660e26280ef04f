"""A JSON array, an item at a time. Each goes on as it was written, to be checked as a line is."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, TextIO

from batchrun.core import jsontext
from batchrun.inputs.lines import MAX_LINE_BYTES
from batchrun.inputs.readers.rows import Row, Unreadable, decoded

_CHUNK_CHARS = 2**16
_next_sign = re.compile(r"[^ \t\n]").search
_scan = json.JSONDecoder(parse_int=len).raw_decode  # only to find where an item ends


def rows(file: IO[bytes]) -> Iterator[Row]:
    with decoded(file) as text:
        window = _Window(text)
        window.takes("[")
        for number in itertools.count(1):
            if window.takes("]"):
                break
            if number > 1 and not window.takes(","):
                raise window.fault("Expecting , or ]")
            item = window.item().replace("\n", " ").encode(errors="surrogateescape")
            if item.startswith(b"{"):
                yield Row(number, item)
            else:
                yield Row(
                    number, b"[%b]" % item, 'this is not an object, such as {"prompt": "..."}.'
                )
        if window.sign():
            raise window.fault("Text follows the array")


class _Window:
    def __init__(self, source: TextIO) -> None:
        self._source, self._text, self._at, self._lines_before = source, "", 0, 0

    def _widen(self) -> bool:
        if more := self._source.read(max(_CHUNK_CHARS, len(self._text) - self._at)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def sign(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _next_sign(self._text, self._at)):
            self._at = len(self._text)
            if not self._widen():
                return ""
        self._at = found.start()
        return found[0]

    def takes(self, sign: str) -> bool:
        is_next = self.sign() == sign
        self._at += is_next
        return is_next

    def item(self) -> str:
        self.sign()
        while True:
            try:
                end = _scan(self._text, self._at)[1]
            except RecursionError:
                raise self.fault(jsontext.TOO_DEEP) from None
            except json.JSONDecodeError as exc:
                may_go_on = exc.msg.startswith("Unterminated") or exc.pos > len(self._text) - 10
                if may_go_on and len(self._text) - self._at > MAX_LINE_BYTES:
                    raise self.fault("An item is over 32 MiB") from exc
                if not (may_go_on and self._widen()):
                    self._at = exc.pos
                    raise self.fault(exc.msg.removesuffix(" at")) from exc
            else:
                # A number may go on past the window's edge.
                if end < len(self._text) - 2 or not self._widen():
                    item, self._at = self._text[self._at : end], end
                    return item

    def fault(self, cause: str) -> Unreadable:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        rest = self._text[self._at : self._at + 20]
        where = f"before {rest!r}" if rest else "where the file ends"
        return Unreadable(f"the JSON array cannot be read: {cause}, {where}. Correct it.", line)
