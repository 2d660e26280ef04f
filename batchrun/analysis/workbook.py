"""A run's table as an Excel workbook."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterable
from datetime import date, datetime
from decimal import Decimal
from typing import Any, BinaryIO

from batchrun.analysis.table import table_of
from batchrun.core import jsontext
from batchrun.core.errors import UsageError, needing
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


class _Column:
    """Its width, and what all of its texts can be read as."""

    def __init__(self, readers: tuple[Reader, ...]) -> None:
        self.width, self._readers = 0, readers

    def see(self, value: Any) -> None:
        if self.width < _MAX_WIDTH and value is not None:
            self.width = max(self.width, len(str(value)))
        if self._readers and value and isinstance(value, str):
            self._readers = tuple(read for read in self._readers if read(value) is not None)

    def restore(self, value: Any) -> Any:
        is_text = value and isinstance(value, str)
        return self._readers[0](value) if self._readers and is_text else value


MAX_ROWS = 2**20 - 1
MAX_CELL_UNITS = 32_767  # of UTF-16
_CUT = "… [cut: the whole text has {:,} characters]"
_MAX_WIDTH = 60


def write_xlsx(run: StoredRun, target: BinaryIO) -> None:
    with needing("xlsx"):
        import xlsxwriter
    with table_of(run) as table, tempfile.TemporaryDirectory() as scratch:
        if len(table.rows) > MAX_ROWS:
            raise UsageError(f"A sheet holds {MAX_ROWS:,} rows. Export this run as CSV or Parquet.")
        readers = _READERS.get(run.manifest.source_format, ())
        columns = [_Column(() if table.rows.is_id(name) else readers) for name in table.inputs]
        columns += [_Column(()) for _ in table.titles[len(columns) :]]
        for values in table:
            for column, value in zip(columns, values, strict=True):
                column.see(value)
        options = {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        book = xlsxwriter.Workbook(target, options)
        sheet = _Sheet(book, table.titles, [column.width for column in columns])
        for number, values in enumerate(table, 1):
            sheet.write_row(number, map(_Column.restore, columns, values))
        sheet.filter(len(table.rows), len(columns))
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as exc:
            raise exc.args[0] from None  # the OSError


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
