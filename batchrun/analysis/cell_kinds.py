"""Which columns of a table were numbers or dates, before they became text in JSON.

A column counts only if every cell of it would be shown again as it was written, so 007 stays text.
"""

import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from batchrun.core.messages import Json

_is_number = re.compile(r"(?=.{1,15}\Z)(?!-0\Z)-?(0|[1-9]\d*)(\.\d+)?", re.ASCII).fullmatch
_is_date = re.compile(r"(19[1-9]|[2-9]\d\d)\d-\d\d-\d\d([T ]\d\d:\d\d:\d\d)?", re.ASCII).fullmatch


def _number(text: str) -> Decimal | None:
    return Decimal(text) if _is_number(text) else None


def _date(text: str) -> date | None:
    try:
        if found := _is_date(text):
            return (datetime if found[2] else date).fromisoformat(text)
    except ValueError:
        pass
    return None


Reader = Callable[[str], object]
# CSV has no types. The others have numbers of their own, so their text is meant as text.
_READERS: dict[str, tuple[Reader, ...]] = {
    "csv": (_number, _date),
    "tsv": (_number, _date),
    "xlsx": (_date,),
    "parquet": (_date,),
}


class Kinds:
    def __init__(self, source_format: str, is_id: Callable[[str], bool]) -> None:
        self._all, self._is_id = _READERS.get(source_format, ()), is_id
        self._left: dict[str, tuple[Reader, ...]] = {}

    def see(self, line: Json) -> None:
        for name, value in line.items() if self._all else ():
            if value and isinstance(value, str) and (left := self._left.get(name, self._all)):
                fitting = (read for read in left if read(value) is not None)
                self._left[name] = () if self._is_id(name) else tuple(fitting)

    def restore(self, name: str, value: Any) -> Any:
        readers = self._left.get(name)
        return readers[0](value) if readers and value and isinstance(value, str) else value
