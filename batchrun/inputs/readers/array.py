"""A JSON array, an item at a time. Each goes on as it was written, to be checked as a line is."""

import contextlib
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
    """Those of an array, or of an object that `has_rows_under_a_key`."""
    with decoded(file) as text:
        window = _Window(text)
        is_an_object = window.sign() == "{"
        items = (item for _, item in _in_lists(window)) if is_an_object else window.elements()
        for number, item in enumerate(items, 1):
            line = item.replace("\n", " ").encode(errors="surrogateescape")
            if line.startswith(b"{"):
                yield Row(number, line)
            else:
                fault = 'this is not an object, such as {"prompt": "..."}.'
                yield Row(number, b"[%b]" % line, fault)
        if window.sign():
            raise window.fault("Text follows the array")


def has_rows_under_a_key(file: IO[bytes]) -> bool:
    """Whether it is one object with exactly one list of objects, and is not itself a job."""
    lists: set[str] = set()
    with decoded(file) as text, contextlib.suppress(Unreadable):
        window = _Window(text)
        found = {key for key, _ in _in_lists(window)} if window.sign() == "{" else lists
        if not window.sign() and window.keys.isdisjoint(("prompt", "messages")):
            lists = found
    file.seek(0)
    if len(lists) > 1 and file.readline(3).strip() == b"{":  # and so it is no line of JSONL
        raise Unreadable(f"it has {len(lists)} lists of objects, and not one. Keep one of them.")
    file.seek(0)
    return len(lists) == 1


def _in_lists(window: "_Window") -> Iterator[tuple[str, str]]:
    """The items of an object's lists that begin with an object, each with its list's key."""
    window.takes("{")
    while window.sign() == '"':
        window.keys.add(key := json.loads(window.item()))
        if not window.takes(":"):
            raise window.fault("Expecting :")
        if window.sign() == "[":
            items, is_of_objects = window.elements(), None
            for item in items:
                is_of_objects = item.startswith("{") if is_of_objects is None else is_of_objects
                if is_of_objects:
                    yield key, item
        else:
            window.item()
        window.takes(",")
    if not window.takes("}"):
        raise window.fault("Expecting , or }")


class _Window:
    def __init__(self, source: TextIO) -> None:
        self._source, self._text, self._at, self._lines_before = source, "", 0, 0
        self.keys: set[str] = set()  # of the outer object, if there is one

    def elements(self) -> Iterator[str]:
        self.takes("[")
        for number in itertools.count():
            if self.takes("]"):
                return
            if number and not self.takes(","):
                raise self.fault("Expecting , or ]")
            yield self.item()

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
