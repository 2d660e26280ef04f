"""A run as a spreadsheet: the input's columns, and then what came of each row."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterable
from datetime import date, datetime
from decimal import Decimal
from typing import Any, BinaryIO

from batchrun.core import jsontext
from batchrun.core.errors import UsageError, needing
from batchrun.core.messages import Json
from batchrun.core.result import Result
from batchrun.store.joined import Joined, joined
from batchrun.store.reader import StoredRun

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


MAX_ROWS = 2**20 - 1
MAX_INPUT_COLUMNS = 15_000
MAX_FIELD_COLUMNS = 200
MAX_CELL_UNITS = 32_767  # of UTF-16
_CUT = "… [cut: the whole text has {:,} characters]"
_MAX_WIDTH = 60


def write_xlsx(run: StoredRun, target: BinaryIO) -> None:
    with needing("xlsx"):
        import xlsxwriter
    with joined(run, names_earlier_answers=True) as rows, tempfile.TemporaryDirectory() as scratch:
        if len(rows) > MAX_ROWS:
            raise UsageError(f"A sheet holds {MAX_ROWS:,} rows. Export this run as CSV or Parquet.")
        columns = _Columns(rows, run.manifest.source_format)
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        book = xlsxwriter.Workbook(target, options)
        sheet = _Sheet(book, columns.titles, columns.widths)
        for number, (line, row) in enumerate(rows, 1):
            sheet.write_row(number, columns.values(line, row))
        sheet.filter(len(rows), len(columns.titles))
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as exc:
            raise exc.args[0] from None  # the OSError


def _outcome(row: Result) -> Json:
    fields = row.data if isinstance(row.data, dict) else {}
    cells = {f"data.{name}": value for name, value in fields.items()}
    if row.data is not None and not isinstance(row.data, dict):
        cells["data"] = row.data
    for verdict in row.scores:
        if len(row.scores) > 1:
            cells[f"scores.{verdict.name}.passed"] = verdict.passed
        if verdict.note:
            cells[f"scores.{verdict.name}.note"] = verdict.note
    return cells


class _Columns:
    def __init__(self, rows: Joined, source_format: str) -> None:
        inputs: dict[str, int] = {}  # each with its width, as is the next
        found: dict[str, int] = {}
        self._kinds = Kinds(source_format, rows.is_id)
        is_scored = needs_id = False
        for line, row in rows:
            _measure(inputs, line, MAX_INPUT_COLUMNS)
            _measure(found, {"output": row.output, **_outcome(row)}, MAX_FIELD_COLUMNS)
            self._kinds.see(line)
            is_scored = is_scored or row.passed is not None or row.score is not None
            needs_id = needs_id or row.id != row.source_id or rows.written_id(line) is None
        self._inputs = list(inputs)
        self._own = [
            "output",
            *(name for name in found if name.startswith("data")),
            *(("passed", "score") if is_scored else ()),
            *(name for name in found if name.startswith("scores")),
            *("status", "reason", "error"),
            *(("variant", "sample") if rows.jobs_a_line > 1 else ()),
            *(("id",) if needs_id else ()),
        ]
        self.titles = list(inputs)
        taken = {name.strip().lower() for name in inputs}
        for name in self._own:
            while name.lower() in taken:  # tickets have a status of their own
                name = f"batchrun.{name}"
            self.titles.append(name)
        self.widths = [*inputs.values(), *(found.get(name, 0) for name in self._own)]

    def values(self, line: Json, row: Result) -> list[Any]:
        outcome = _outcome(row)
        return [
            *(self._kinds.restore(name, line.get(name)) for name in self._inputs),
            *(
                outcome.get(n) if n.startswith(("data", "scores")) else getattr(row, n)
                for n in self._own
            ),
        ]


def _measure(widths: dict[str, int], fields: Json, most: int) -> None:
    for name, value in fields.items():
        if (width := widths.get(name, 0)) < _MAX_WIDTH and (name in widths or len(widths) < most):
            widths[name] = max(width, len(str(value)))


class _Sheet:
    def __init__(self, book: Any, titles: list[str], widths: list[int]) -> None:
        self._sheet = book.add_worksheet("Results")
        self._style: Callable[..., Any] = functools.cache(lambda **style: book.add_format(style))
        self._sheet.freeze_panes(1, 0)
        for at, (title, width) in enumerate(zip(titles, widths, strict=True)):
            self._sheet.set_column(at, at, min(_MAX_WIDTH, max(width + 2, len(title) + 4, 10)))
            self._text(0, at, title, self._style(bold=True))

    def filter(self, rows: int, columns: int) -> None:
        self._sheet.autofilter(0, 0, rows, columns - 1)

    def write_row(self, number: int, values: Iterable[Any]) -> None:
        for at, value in enumerate(values):
            match value:
                case None | "":
                    pass
                case str():
                    # Without the mark, editing such a cell would make a formula of it.
                    style = self._style(quote_prefix=True) if value[0] in "=+-@" else None
                    self._text(number, at, value, style)
                case bool():
                    self._sheet.write_boolean(number, at, value)
                case int() if abs(value) >= 10**15:  # a spreadsheet would round it
                    self._text(number, at, str(value))
                case int() if abs(value) >= 10**11:  # or show it with an exponent
                    self._sheet.write_number(number, at, value, self._style(num_format="0"))
                case int() | float():
                    self._sheet.write_number(number, at, value)
                case Decimal():
                    shape = re.sub(r"\d", "0", re.sub(r"^-?\d+", "0", f"{value:f}"))
                    self._sheet.write_number(number, at, value, self._style(num_format=shape))
                case date():
                    shape = "yyyy-mm-dd" + " hh:mm:ss" * isinstance(value, datetime)
                    self._sheet.write_datetime(number, at, value, self._style(num_format=shape))
                case _:
                    self._text(number, at, jsontext.as_text(value))

    def _text(self, number: int, at: int, text: str, style: Any = None) -> None:
        if len(text) * 2 > MAX_CELL_UNITS:
            units = text[: MAX_CELL_UNITS + 1].encode("utf-16-le")
            if len(units) > MAX_CELL_UNITS * 2:
                mark = _CUT.format(len(text))
                text = (
                    units[: (MAX_CELL_UNITS - len(mark)) * 2].decode("utf-16-le", "ignore") + mark
                )
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter takes this for markup of its own, unless it comes in pieces.
            self._sheet.write_rich_string(number, at, text[0], text[1:-1], text[-1])
        else:
            self._sheet.write_string(number, at, text, style)
