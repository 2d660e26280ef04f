"""People's marks, from the file that the page saves or from a sheet that they have edited.

A spreadsheet rewrites cells as it saves them, so a cell has changed only if it means another thing.
"""

import contextlib
import math
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from msgspec.structs import replace

from batchrun.core import jsontext
from batchrun.core.errors import UsageError
from batchrun.core.messages import Json
from batchrun.core.result import REVIEW_KEY, REVIEW_NOTE, Mark, Result, Status, timestamp
from batchrun.inputs import lines
from batchrun.inputs.readers import formats
from batchrun.inputs.readers.rows import Reading, Unreadable
from batchrun.settings.parsers import is_blank

# With what Excel writes in German, French, Spanish, Italian, Portuguese, Dutch and Russian.
_YES = "true yes y 1 x right pass passed ok wahr vrai verdadero vero verdadeiro waar истина"
_NO = "false no n 0 wrong fail failed falsch faux falso onwaar ложь"
_BOOLEANS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_COMPARED_CHARS = 8000  # a workbook cuts a long cell
_is_date = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:]+)?").fullmatch


class Line:
    """One row of the file. *theirs* names the columns that came from the run's input."""

    def __init__(self, number: int, cells: Json, theirs: Collection[str], id_field: str) -> None:
        self.number = number
        cells = {name.strip(): value for name, value in cells.items()}
        is_export = "status" in cells or "batchrun.status" in cells
        is_table = is_export and "fingerprint" not in cells
        self._cells = {
            name.lower().removeprefix("batchrun."): value
            for name, value in cells.items()
            if not (is_table and name.lower() in theirs)
        }
        self._data = {
            name.removeprefix("batchrun.").removeprefix("data."): value
            for name, value in cells.items()
            if name.removeprefix("batchrun.").startswith("data.") and name.lower() not in theirs
        }
        if isinstance(whole := self._cells.get("data"), dict):
            self._data = whole
        written = {name.lower(): value for name, value in cells.items()}.get(id_field.lower())
        named = self._cells.get("id", written)
        self.id = "" if named is None else _text(named)
        self.key, _, self._mark_seen = _text(self._cells.get(REVIEW_KEY)).partition("-")
        self.is_read_whole = bool(self.key) or not is_export  # or else only its changes count

    @property
    def has_marks(self) -> bool:
        return bool(self._data or self._cells.keys() & {"passed", "data", "note", REVIEW_NOTE})

    def mark_for(self, row: Result, schema: Json, confirms: bool) -> Mark | None:
        """None if it says nothing new. Raises ValueError if it cannot be applied."""
        self._check_answer(row)
        cells, earlier = self._cells, row.review.mark if row.review else Mark("", only_changes=True)
        was = _as_dict(row.review.data if row.review else row.data)
        said = Mark(
            timestamp(),
            None if is_blank(cell := cells.get("passed")) else _boolean(cell, "passed"),
            {
                name: _typed(cell, was.get(name), name, schema.get("properties", {}).get(name))
                for name, cell in self._data.items()
                if not _is_same(cell, was.get(name))
            },
            _text(cells.get(REVIEW_NOTE) or cells.get("note") or "") or None,
        )
        if confirms and "status" in cells:
            mark = self._of_a_sample(row, said, earlier)
        elif confirms and (said.data or said.passed is not None):
            mark = said
        else:
            mark = self._of_its_changes(row, said, earlier)
        return None if replace(mark, at=earlier.at) == earlier else mark

    def _of_a_sample(self, row: Result, said: Mark, earlier: Mark) -> Mark:
        """Each of its rows was read, so a cell that is untouched is confirmed."""
        passed, data, by_rules = said.passed, said.data, _by_rules(row)
        is_untouched = not data and passed == by_rules
        if is_untouched and not _is_same(self._cells.get("output", row.output), row.output):
            raise ValueError("its output was edited. Write the right label in a data.* cell")
        if is_untouched and row.review and self._mark_seen != earlier.stamp:
            passed, data = earlier.passed, earlier.data  # a copy from before that mark
        elif data and passed in (by_rules, None):
            passed = False
        elif passed is None and row.status is Status.OK:
            passed = True
        return Mark(said.at, passed, data, said.note or earlier.note)

    def _of_its_changes(self, row: Result, said: Mark, earlier: Mark) -> Mark:
        """A cell that has what the row had may be older than another person's mark."""
        now = _as_dict(row.data)
        data = {n: v for n, v in said.data.items() if not _is_same(self._data[n], now.get(n))}
        if (passed := said.passed) in (_by_rules(row), row.passed, None):
            passed = False if data and row.passed else earlier.passed
        elif not _is_same(self._cells.get("score", row.score), row.score):
            raise ValueError("the run has been scored again since. Export it anew")
        note = said.note or earlier.note
        return Mark(said.at, passed, earlier.data | data, note, earlier.only_changes)

    def _check_answer(self, row: Result) -> None:
        if row.status is Status.PENDING:
            raise ValueError("the job has no answer yet")
        is_same = self._cells.get("request_key", row.request_key) in (row.request_key, "")
        if self.key:
            is_same = self.key == row.review_key
        elif "output" in self._cells:
            is_same = is_same and _is_same(self._cells["output"], row.output)
        if not is_same:
            raise ValueError(
                "its answer has changed since, or its prompt has, or its output cell was edited"
            )


def read_lines(
    file: IO[bytes], name: str, reading: Reading, theirs: Collection[str], id_field: str
) -> Iterator[Line]:
    number = None
    try:
        with formats.opened(file, name, reading) as (_, rows):
            for number, line, fault in rows:
                if fault:
                    raise ValueError(fault)
                yield Line(number, lines.decode(line)[0], theirs, id_field)
    except ValueError as exc:
        number = exc.number if isinstance(exc, Unreadable) else number
        where = f"{name}:{number}" if number else name
        raise UsageError(jsontext.repair_text(f"{where}: {exc} No mark was applied.")) from exc


def _by_rules(row: Result) -> bool | None:
    return row.review.passed if row.review else row.passed


def _as_dict(data: Any) -> Json:
    return data if isinstance(data, dict) else {}


def _text(cell: Any) -> str:
    """Without the apostrophe that kept it from being a formula."""
    text = cell if isinstance(cell, str) else "" if cell is None else jsontext.as_text(cell)
    return re.sub(r"^'(?=\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r])", "", text).strip()


def _boolean(cell: Any, name: str) -> bool:
    if (parsed := _BOOLEANS.get(_text(cell).lower())) is None:
        raise ValueError(f"{name} must be true or false, not {jsontext.shorten(_text(cell), 40)!r}")
    return parsed


def number_in(cell: Any) -> float:
    with contextlib.suppress(ValueError):
        return float(_text(cell).replace(",", "."))
    return math.nan


def _is_same(cell: Any, value: Any) -> bool:
    ours, theirs = ("".join(_text(each).split())[:_COMPARED_CHARS] for each in (value, cell))
    if ours == theirs or math.isclose(number_in(cell), number_in(value), rel_tol=1e-8):
        return True
    if ours.lower() in ("true", "false"):
        return _BOOLEANS.get(theirs.lower()) == _BOOLEANS[ours.lower()]
    if _is_date(_text(value)):  # in whatever order the spreadsheet's country writes one
        parts = [
            sorted(int(n) % 100 for n in re.findall(r"\d+", _text(t))[:3]) for t in (value, cell)
        ]
        return parts[0] == parts[1] and not _is_date(_text(cell))
    # A code page has a question mark for each character that it lacks.
    pairs = zip(ours, theirs, strict=True)
    return len(ours) == len(theirs) and all(
        a == b or (b == "?" and not a.isascii()) for a, b in pairs
    )


def _typed(cell: Any, was: Any, name: str, schema: Any) -> Any:
    """A corrected cell, as the kind of value that it replaces."""
    schema, text = _as_dict(schema), _text(cell)
    if labels := schema.get("enum"):
        for label in labels:
            if _text(label).casefold() == text.casefold():
                return label
        known = jsontext.shorten(", ".join(map(_text, labels)), 200)
        raise ValueError(f"data.{name} must be one of {known}, not {jsontext.shorten(text, 40)!r}")
    if not text:
        return None
    if isinstance(was, bool) or schema.get("type") == "boolean":
        return _boolean(cell, f"data.{name}")
    if isinstance(was, str) or (was is None and schema.get("type") in (None, "string")):
        return text if isinstance(was, str) or isinstance(cell, str) else cell
    with contextlib.suppress(ValueError):
        value = jsontext.parse(text if isinstance(was, list | dict) else text.replace(",", "."))
        if isinstance(value, list | dict) == isinstance(was, list | dict) or was is None:
            return value
    kind = "JSON, as it was" if isinstance(was, list | dict) else "a number"
    raise ValueError(f"data.{name} must be {kind}, not {jsontext.shorten(text, 40)!r}")
