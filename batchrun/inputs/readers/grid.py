"""From a grid of cells, as CSV and workbooks hold, to rows with names. An empty cell is ""."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from batchrun.core import jsontext
from batchrun.inputs.readers.rows import Reading, Row, Unreadable, line_of
from batchrun.settings.declarations import EXPRESSIONS, JOB_FIELDS, OPTIONS, Settings

SAMPLE_ROWS = 50
_USUAL = frozenset(("id", "prompt", "messages", "row"))
_NO_TITLE = re.compile(r"\W*\d[\d\W]*|(\S+\s+){4}.*", re.DOTALL)
Cells = Sequence[Any]

_TAG = re.compile(r"\{[{%](.*?)[}%]\}", re.DOTALL)
# A key of `row`, or a variable. Quoted text, filters and attributes are matched to pass over them.
_NAME = re.compile(r"""row\[\s*(["'])(.*?)\1|row\.(\w+)|"[^"]*"|'[^']*'|[|.]\s*\w+|([^\W\d]\w*)""")


class Header(NamedTuple):
    at: int  # in the sample
    matches: int


def wanted_names(settings: Settings) -> frozenset[str]:
    names = {settings.id_field}
    if not settings.template:
        names |= {"prompt", "messages"}
    given = [getattr(settings, n) for n in ("template", "answer", "fill", "vary", *JOB_FIELDS)]
    tags = [f"{{{{{getattr(settings, name) or ''}}}}}" for name in EXPRESSIONS]
    for text in texts_in([given if settings.rows_are_data else (), tags]):
        for tag in _TAG.findall(text):
            names.update(name for found in _NAME.findall(tag) for name in found[1:])
    return frozenset(map(key_of, names)) - {""}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def name_of(cell: Any) -> str:
    return str(cell).lstrip("\ufeff").strip()


def key_of(cell: Any) -> str:
    return name_of(cell).lower()


def is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def find_header(sample: Sequence[Cells], wanted: frozenset[str]) -> Header:
    """*sample* has the first rows that are not empty, and at least one."""
    matches = [len(wanted.intersection(map(key_of, cells))) for cells in sample]
    if most := max(matches):
        return Header(matches.index(most), most)
    # With no name to go by, a title is a lone first cell above rows that are mostly wider.
    is_wide = [not all(map(is_blank, cells[1:])) for cells in sample]
    return Header(is_wide.index(True) if 2 * sum(is_wide) > len(sample) else 0, 0)


Grid = Iterator[tuple[int, Cells]]
_LISTS = frozenset(name for name in JOB_FIELDS if OPTIONS[name].repeats)


def filled(grid: Iterable[Cells]) -> Grid:
    """The rows that are not empty, each with its number."""
    return (row for row in enumerate(grid, 1) if not all(map(is_blank, row[1])))


def rows(grid: Grid, reading: Reading, delimiter: str | None = None) -> Iterator[Row]:
    """With a *delimiter*, a row of another length than the header may have been split wrongly."""
    if not (sample := list(itertools.islice(grid, SAMPLE_ROWS))):
        return
    wanted = wanted_names(reading.settings)
    if named := reading.settings.columns:
        sample.insert(0, (0, named))
    at, matches = (0, 1) if named else find_header([cells for _, cells in sample], wanted)
    (number, titles), body = sample[at], sample[at + 1 :]
    uses_names = wanted - _USUAL or not reading.settings.rows_are_data
    if not matches and (uses_names or _is_like_data(titles, body)):
        reading.warn(
            f"Row {number} is taken as the header, though it has no name that the run uses. "
            "If the table has no header, name its columns with --columns A,B,C."
        )
    elif at:
        reading.warn(f"Row {number} is taken as the header, and what is above it is left out.")
    columns = _Columns(titles, number, [cells for _, cells in body], reading)
    has_been_short = False
    never_empty = [name for name in columns.fields(()) if key_of(name) in wanted]
    for number, cells in itertools.chain(body, grid):
        if columns.is_header(cells):
            reading.warn("A row that repeats the header is left out.")
        elif delimiter and not all(map(is_blank, cells[len(titles) :])):
            fault = (
                f"the row has {len(cells)} cells, and the header has {len(titles)}. "
                f"Put double quotes round a cell that holds {delimiter!r}."
            )
            yield Row(number, line_of(cells), fault)
        else:
            if delimiter and len(cells) < columns.named and not has_been_short:
                has_been_short = True
                reading.warn(
                    f"Row {number} has fewer cells than the header, so its last are taken as "
                    "empty. A cell with a line break needs double quotes."
                )
            fields = columns.fields(cells)
            for name in [name for name in never_empty if fields[name] == ""]:
                never_empty.remove(name)
                reading.warn(f"The column {name!r} has empty cells, the first in row {number}.")
            yield Row(number, line_of(fields))


def _is_like_data(titles: Cells, body: Sequence[tuple[int, Cells]]) -> bool:
    """Whether one is a number, a date or a sentence, or stands again in its own column."""
    return any(
        _NO_TITLE.fullmatch(name)
        or any(name == name_of(cells[place]) for _, cells in body if place < len(cells))
        for place, name in enumerate(map(name_of, titles))
        if name
    )


class _Columns:
    def __init__(self, titles: Cells, number: int, sample: Sequence[Cells], reading: Reading):
        self._warn = reading.warn
        self._titles = [name_of(title) for title in titles]
        self._places: dict[str, int] = {}
        for place, name in enumerate(self._titles):
            if name in self._places:
                raise Unreadable(
                    f"columns {self._places[name] + 1} and {place + 1} are both named "
                    f"{name[:60]!r}. Rename one.",
                    number,
                )
            if name or not all(is_blank(c[place]) for c in sample if place < len(c)):
                self._places[name or self._name_for(place)] = place
        self._taken = frozenset(self._places.values())
        self.named = max(place + 1 for place, name in enumerate(self._titles) if name or not place)
        fields = {key_of(reading.settings.id_field), "messages"}
        if not reading.settings.rows_are_data:
            fields |= {"prompt", *JOB_FIELDS}
        self._job_fields = [(n, key_of(n) in _LISTS) for n in self._places if key_of(n) in fields]

    def _name_for(self, place: int) -> str:
        name = f"column_{place + 1}"
        while name in self._titles:
            name += "_"
        self._warn(f"Column {place + 1} has no name in the header, so it goes by {name}.")
        return name

    def is_header(self, cells: Cells) -> bool:
        """As where files were joined with cat."""
        is_alike = self.named > 1 and name_of(cells[0]) == self._titles[0]
        return is_alike and list(map(name_of, cells)) == self._titles

    def fields(self, cells: Cells) -> dict[str, Any]:
        count = len(cells)
        fields = {name: cells[at] if at < count else "" for name, at in self._places.items()}
        if count > len(self._taken):
            for place, cell in enumerate(cells):
                if place not in self._taken and not is_blank(cell):
                    fields[self._name_for(place)] = cell
        for name, is_list in self._job_fields:
            if is_blank(cell := fields[name]):
                fields[name] = None
            elif is_list and isinstance(cell, str) and cell.startswith("["):
                with contextlib.suppress(ValueError):
                    fields[name] = jsontext.parse(cell)
        return fields
