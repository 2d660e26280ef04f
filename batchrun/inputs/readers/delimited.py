"""CSV and TSV. Every cell is text, exactly as written."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterator
from typing import IO, NamedTuple, TextIO

from batchrun.inputs.lines import MAX_LINE_BYTES
from batchrun.inputs.readers import grid
from batchrun.inputs.readers.rows import Reading, Row, Unreadable, decoded

_DELIMITERS = ",;\t|"
_declared = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE).fullmatch  # a first line that Excel obeys
_undecoded = re.compile("[\udc80-\udcff]").search


class _Dialect(NamedTuple):
    delimiter: str
    is_padded: bool = False
    has_quoting: bool = True


def rows(file: IO[bytes], usual: str, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    with decoded(file) as text:
        dialect = _choose(text, usual, grid.wanted_names(reading.settings))
        yield from grid.rows(grid.filled(_records(text, dialect)), reading, dialect.delimiter)


def _choose(text: TextIO, usual: str, wanted: frozenset[str]) -> _Dialect:
    declared = _declared(text.readline(20))
    delimiters = declared[1] if declared else dict.fromkeys(usual + _DELIMITERS)
    dialects = [_Dialect(each, is_padded) for is_padded in (False, True) for each in delimiters]
    best = max(dialects, key=functools.partial(_fit, text, wanted))
    # Databases and data sets write TSV with no quoting, in which a quote is just a character.
    if best.delimiter == "\t" and not _widths(text, best):
        bare = best._replace(has_quoting=False)
        if len(_widths(text, bare)) == 1:
            return bare
    return best


def _fit(text: TextIO, wanted: frozenset[str], dialect: _Dialect) -> tuple[float, ...]:
    """How much the first rows look like a table in this dialect."""
    sample = []
    with contextlib.suppress(Unreadable):
        for _, cells in itertools.islice(grid.filled(_records(text, dialect)), grid.SAMPLE_ROWS):
            sample.append(cells)
    if not sample:
        return (-1,)
    at, matches = grid.find_header(sample, wanted)
    titles, body = sample[at], sample[at + 1 :]
    fitting = sum(all(map(grid.is_blank, cells[len(titles) :])) for cells in body)
    is_trim = not all(title.startswith(" ") for title in titles[1:] or [""])
    if dialect.is_padded and _fit(text, wanted, dialect._replace(is_padded=False))[-1:] == (True,):
        return (-1,)  # the header is not padded, so a cell's own spaces stay
    return matches, len(titles) > 1, fitting, len(titles), is_trim


def _widths(text: TextIO, dialect: _Dialect) -> set[int]:
    """The lengths of the whole file's rows, or none if it cannot be read so."""
    try:
        return {len(cells) for _, cells in grid.filled(_records(text, dialect))}
    except Unreadable:
        return set()


def _records(text: TextIO, dialect: _Dialect) -> Iterator[list[str]]:
    number = 1

    def lines() -> Iterator[str]:
        while line := text.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES:
                raise Unreadable("the row is over 32 MiB. Move large content to `inputs`.", number)
            if not line.isascii() and _undecoded(line):
                raise Unreadable(
                    'this is not UTF-8. Save the file again as "CSV UTF-8", or pass --encoding.',
                    number,
                )
            yield line

    text.seek(0)
    if not _declared(text.readline(20)):
        text.seek(0)
    try:
        for cells in csv.reader(
            lines(),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.is_padded,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            strict=True,
        ):
            yield cells
            number += 1
    except csv.Error as exc:
        cause = "has text after its closing quote" if "after" in str(exc) else "never closes"
        raise Unreadable(
            f'a cell that opens with a double quote {cause}. Within such a cell, write " as "".',
            number,
        ) from exc
