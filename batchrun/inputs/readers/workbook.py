"""One sheet of an Excel workbook, with the values that its cells show."""

import contextlib
import datetime
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from batchrun.core import jsontext
from batchrun.core.errors import UsageError, needing
from batchrun.inputs.readers import grid, packing
from batchrun.inputs.readers.rows import Reading, Row, Unreadable

with needing("xlsx"):
    import openpyxl
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.styles.numbers import is_datetime

_MAX_ROWS = 2**20
_MOST_IN_A_ROW = 2**20  # of elements. What follows the last row counts too.
_ELEMENT_BYTES = 100  # what each counts for
_GAP_BYTES = 50
_CONTROL = re.compile("_x(00[01][0-9A-Fa-f]|005F)_")  # how the format writes what XML cannot hold


def rows(file: IO[bytes], reading: Reading) -> Iterator[Row]:
    size = packing.size_of(file)
    # They are about parts that would be lost on saving, such as drop-down lists.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")
    with _naming_damage():
        with zipfile.ZipFile(file) as archive:
            packing.check_size(sum(part.file_size for part in archive.infolist()), size)
            _check_elements(archive, size)
            if "[Content_Types].xml" not in archive.namelist():
                raise Unreadable("this zip archive is no Excel workbook. Save it as .xlsx or .csv.")
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    sheet = _choose(sheets, size, reading)
    cells = grid.filled(_values(sheet, size, _Formulas(file, sheet.title)))
    yield from packing.bounded(grid.rows(cells, reading), size)


def _check_elements(archive: zipfile.ZipFile, size: int) -> None:
    """openpyxl makes an object of each, and holds a whole row."""
    elements = 0
    for part in archive.infolist():
        if not part.filename.endswith(".xml"):
            continue
        in_row = 0
        with archive.open(part) as file:
            while block := file.read(2**20):
                elements += (count := block.count(b"<"))
                packing.check_size(elements * _ELEMENT_BYTES, size)
                in_row = 0 if b"row" in block else in_row + count
                if in_row > _MOST_IN_A_ROW and "worksheets/" in part.filename:
                    raise ValueError("a row has more cells than a sheet can")


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (Unreadable, UsageError, MemoryError):
        raise
    except Exception as exc:  # openpyxl has no error of its own for a bad file
        cause = jsontext.shorten(str(exc), 100)
        raise Unreadable(f"the workbook is damaged ({cause}). Save it again as .xlsx.") from exc


def _choose(sheets: list[Any], size: int, reading: Reading) -> Any:
    def listed(some: list[Any]) -> str:
        return jsontext.shorten(", ".join(repr(sheet.title) for sheet in some))

    if name := reading.settings.sheet:
        for sheet in sheets:
            if grid.key_of(sheet.title) == grid.key_of(name):
                return sheet
        raise Unreadable(f"no sheet is named {name!r}. Give --sheet one of {listed(sheets)}.")
    wanted, matches = grid.wanted_names(reading.settings), {}
    for sheet in sheets:
        first = itertools.islice(grid.filled(_values(sheet, size)), grid.SAMPLE_ROWS)
        if sheet.sheet_state == "visible" and (sample := [cells for _, cells in first]):
            matches[sheet] = grid.find_header(sample, wanted).matches
    best = [sheet for sheet in matches if matches[sheet] == max(matches.values())] or sheets
    if len(best) != 1 and (matches or not sheets):
        raise Unreadable(f"the workbook has the sheets {listed(best)}. Choose one with --sheet.")
    if len(matches) > 1:
        reading.warn(f"Only the sheet {listed(best)} is read. Choose another with --sheet.")
    return best[0]


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # which some programs state wrongly
    return enumerate(sheet.iter_rows(), 1)


class _Formulas:
    """A second pass over the sheet, begun only if a cell with no value might be a formula."""

    def __init__(self, file: IO[bytes], title: str) -> None:
        self._file, self._title, self._number, self._row = file, title, 0, ()

    @functools.cached_property
    def _rows(self) -> Iterator[tuple[int, Any]]:
        return _cells(openpyxl.load_workbook(self._file, read_only=True)[self._title])

    def refuse(self, cell: Any) -> None:
        while self._number < cell.row:
            self._number, self._row = next(self._rows)
        if self._row[cell.column - 1].data_type == "f":
            raise Unreadable(
                f"the formula in {cell.coordinate} has never been calculated. "
                "Open the workbook in a spreadsheet program, and save it.",
                cell.row,
            )


def _values(sheet: Any, size: int, formulas: _Formulas | None = None) -> Iterator[list[Any]]:
    cells = 0  # with the gaps before a cell that is far to the right
    with _naming_damage():
        for number, row in _cells(sheet):
            packing.check_size((cells := cells + len(row)) * _GAP_BYTES, size)
            if number > _MAX_ROWS:
                raise ValueError("it has more rows than a sheet can")
            for cell in row if formulas else ():
                if cell.value is None and cell.data_type == "n" and isinstance(cell, ReadOnlyCell):
                    formulas.refuse(cell)  # type: ignore[union-attr]
            yield list(map(_value, row))


def _value(cell: Any) -> Any:
    match value := cell.value:
        case None:
            return ""
        case str():
            text = _CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
            return text.replace("\r\n", "\n")
        case bool():
            return value
        case float() if not (value.is_integer() and abs(value) < 1e15):
            return float(f"{value:.15g}")  # the digits that a spreadsheet works to
        case int() | float():
            shape = cell.number_format or ""
            return f"{int(value):0{len(shape)}}" if re.fullmatch("00+", shape) else int(value)
        case datetime.datetime() if value.time() == datetime.time.min:
            return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value
