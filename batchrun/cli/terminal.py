"""Text for people and programs to read. Whoever wrote it, it stays text."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum

from batchrun.cli import streams
from batchrun.core import jsontext
from batchrun.core.errors import BatchrunError, LockedError, RunStopped, UsageError
from batchrun.core.escaping import escape, escape_json

_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "blue": "34"}
_STYLE_CODE = re.compile("(\x1b\\[[0-9;]*m)")


def take_over() -> None:
    """Hold typer, which prints help and repeats a wrong argument, to the same rules."""
    streams.occupy()
    sys.stdout = streams.as_file(1, streams.write_output)
    sys.stderr = streams.as_file(2, _write_styled_error)


def _write_styled_error(data: bytes) -> None:
    parts = _STYLE_CODE.split(data.decode(errors="replace"))
    parts[::2] = map(escape, parts[::2])
    streams.write_error("".join(parts).encode())


def say(text: str) -> None:
    streams.write_error(escape(text).encode(errors="replace") + b"\n")


def out(text: str, style: str = "") -> bool:
    """Returns whether the reader is still there."""
    text = escape(text)
    if style and os.isatty(1) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return streams.write_output(text.encode(errors="replace") + b"\n")


def out_json(value: object) -> None:
    streams.write_output(escape_json(jsontext.as_text(value)).encode() + b"\n")


def out_path(path: os.PathLike[str]) -> None:
    """A program gets the very bytes, so that it can open the file."""
    if os.isatty(1):
        out(os.fspath(path))
    else:
        streams.write_output(os.fsencode(path) + b"\n")


def table(rows: Iterable[Sequence[object]], left: int = 1, widest: int = 60) -> str:
    """Aligned columns: the first *left* to the left, and the rest to the right."""
    cells = [[escape(jsontext.shorten(str(cell), widest)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  "
        + "  ".join(
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


class Exit(IntEnum):
    OK = 0
    OUTSIDE_LIMITS = 1
    BAD_USAGE = 2
    STOPPED = 3
    LOCKED = 4
    BUG = 70


def exit_for(error: BatchrunError) -> int:
    if isinstance(error, RunStopped):
        return 128 + error.signal if error.signal else Exit.STOPPED
    if isinstance(error, LockedError):
        return Exit.LOCKED
    return Exit.BAD_USAGE if isinstance(error, UsageError) else Exit.BUG
